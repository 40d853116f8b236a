"""One run of the real command, from files in SeaweedFS to the export, under a seeded storm of faults.

`make test-chaos` injects 1,000. The seed fixes their kinds and order, and timing decides where exactly each one lands.
"""

import gzip
import json
import os
import random
import re
import threading
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from orchestrator.checkpoints.catalog import checkpoint_folder, list_steps
from orchestrator.steps.step import Result, StoredRun
from orchestrator.store.folder import Folder
from orchestrator.training.metrics import read_metrics
from tests.support.command import Started
from tests.support.proxy import PASSING, FaultyProxy, Request
from tests.support.seaweed import BUCKET
from tests.support.shared import shared_data
from tests.support.training import SMALL, Workshop
from tests.support.waiting import until

pytestmark = [pytest.mark.cluster, pytest.mark.ray]

FAULTS, SEED = int(os.environ.get("CHAOS_FAULTS", 50)), int(os.environ.get("CHAOS_SEED", 0))
STORE = f"{BUCKET}/chaos"
EVERY = 2
# Of 1,000. The rest are the store's, since each of these costs from 2 to 40 seconds.
WITH_THE_DATA = {"kill actor": 40, "kill driver": 4}
IN_TRAINING = {"kill rank": 16, "damage checkpoint": 8, "change world size": 8, "kill driver": 2, "freeze rank": 1}
ALWAYS = ("kill actor", "kill rank", "damage checkpoint", "change world size")
OF_THE_DRIVER = ("kill driver", "change world size")
CHATTER = re.compile(r"/(status|request|downtime|state|cancel)\.json|/logs/|/leases/")


class Storm:
    def __init__(self, proxy):
        self.random, self.proxy = random.Random(SEED), proxy
        self.with_the_data, self.in_training = self.draw(WITH_THE_DATA), self.draw(IN_TRAINING)
        self.planned = len(self.with_the_data) + len(self.in_training)
        # The ranks of a killed driver get through a few more saves.
        self.steps = EVERY * (4 + sum(8 if fault in OF_THE_DRIVER else 3 for fault in self.in_training))
        self.driver, self.layout, self.struck, self.damaged = None, (2, 2), Counter(), []
        self.saves, self.actor_kills, self.doomed, self.cut_off = Counter(), Counter(), set(), []
        self.store_faults, self.guard = 0, threading.Lock()
        proxy.on_request, proxy.stall_seconds = self.on_request, 1

    def draw(self, shares):
        counts = {kind: max(share * FAULTS // 1000, kind in ALWAYS) for kind, share in shares.items()}
        return self.random.sample(list(counts), sum(counts.values()), counts=counts.values())

    def on_request(self, method, path, body):
        with self.guard:
            if method == "PUT" and self.driver not in self.doomed:
                if "/receipts/" in path and self.with_the_data:
                    self.at_the_end_of_a_task(phase=path.rpartition("/")[0])
                if (save := re.search(r"/optimizer-(\w+)-0000-", path)) and self.in_training:
                    self.during_a_save(attempt=save[1], path=path)
            if method == "PUT" and any(attempt in path for attempt in self.cut_off):
                return "cut_request"  # The ranks outlive a kill by a moment, in which they could bury the damage.
            return self.store_fault(method, path)

    def store_fault(self, method, path):
        """They keep pace with the other faults, and fall mostly on requests that carry data."""
        due = (FAULTS - self.planned) * min(1, (self.struck.total() + 2) / self.planned)
        if self.store_faults < due and self.random.random() < (0.02 if CHATTER.search(path) else 0.25):
            self.store_faults += 1
            return self.random.choice(list(filter(Request(method, path, {}, 0).can_meet, PASSING)))
        return None

    def at_the_end_of_a_task(self, phase):
        if self.with_the_data[-1] == "kill driver":
            self.strike(self.with_the_data.pop())
        # A task that has lost its actor four times is given up.
        elif self.actor_kills[phase] < 3 and (actors := self.driver.processes("ray::_Worker.run")):
            self.actor_kills[phase] += 1
            with suppress(psutil.NoSuchProcess):
                self.random.choice(actors).kill()
                self.struck[self.with_the_data.pop()] += 1

    def during_a_save(self, attempt, path):
        self.saves[attempt, path] += 1
        saves = sum(other == attempt for other, _ in self.saves)
        if attempt not in self.doomed and saves >= self.random.choice([2, 3]) and len(self.saves) > 2:
            self.doomed.add(attempt)
            if self.in_training[-1] == "damage checkpoint":
                self.cut_off.append(attempt)
            self.strike(self.in_training.pop())

    def strike(self, fault):
        self.struck[fault] += 1
        if fault == "change world size":
            self.layout = self.random.choice([n for n in (1, 2, 3) if n != self.layout[0]]), self.random.randrange(4)
        if fault in OF_THE_DRIVER:
            self.doomed.add(self.driver)
            return self.soon(self.driver.process.kill)
        rank = self.random.choice(self.driver.processes("RayTrainWorker"))
        if fault == "damage checkpoint":
            self.damage()
        return self.soon(rank.suspend if fault == "freeze rank" else rank.kill)

    def soon(self, action):
        threading.Timer(self.random.uniform(0, 0.15), action).start()

    def damage(self):
        training = StoredRun.open(f"{STORE}/runs/small").training
        folder = checkpoint_folder(training, list_steps(training)[-1])
        name = self.random.choice([*folder.read_json("manifest.json")["files"], "manifest.json"])
        content, how = bytearray(folder.read(name)), self.random.choice(["flip", "truncate", "remove"])
        content[-9] ^= 4
        if how == "remove" and name != "manifest.json":
            folder.remove(name)
        else:
            folder.write(name, content if how == "flip" else content[: len(content) // 2])
        self.damaged.append(folder.url_of(name))


def upload_sources(count):
    """Real text in files that overlap, so that deduplication has work to do."""
    with gzip.open(shared_data("corpus/en-news-reuters.jsonl.gz"), "rb") as stream:
        lines = stream.readlines()
    for number in range(3 * count):
        Folder(BUCKET).write(f"in/{number // 3}/{number % 3}/a.jsonl", b"".join(lines[80 * number :][:100]))
    sources = [f"{BUCKET}/in/{number}/*/*.jsonl" for number in range(count)]
    if FAULTS >= 1000:
        Folder(BUCKET).write("in/pages.warc.gz", shared_data("web/pages-0003.warc.gz").read_bytes())
        sources.append(f"{BUCKET}/in/pages.warc.gz")
    return sources


def test_the_corpus_and_the_losses_are_those_of_an_unbroken_run(real_s3, tmp_path):
    sources = json.dumps(upload_sources(2 + min(FAULTS // 100, 20)))
    text = SMALL.replace("[{docstrings: [rich, pydantic]}]\n  filters: []\n  dedup: []", sources)
    workshop, messages = Workshop(tmp_path, text.replace("2e-3", "5e-4")), ""
    with FaultyProxy(real_s3) as proxy:
        storm, status = Storm(proxy), None
        settings = (f"train.steps={storm.steps}", "checkpoint.keep_best=false")
        while status != 0:
            workers, stage = storm.layout
            how = (
                f"train={{workers: {workers}, zero_stage: {stage}, max_restarts: 5}}",
                f"checkpoint.every_steps={EVERY}",
            )
            environment = {
                "AWS_ENDPOINT_URL": proxy.url,
                "RAY_OVERRIDE_RESOURCES": json.dumps({"CPU": max(workers, 2)}),
            }
            with Started(
                "run", workshop.file, *settings, *how, f"store={STORE}", "--json", cwd=tmp_path, env=environment
            ) as driver:
                storm.driver = driver
                status = driver.wait(1800)
                assert status == (-9 if driver in storm.doomed else 0), driver.stderr
                until(lambda: not driver.processes(), 60, lambda: "a killed driver left its cluster behind")
            messages += driver.stderr

    assert (storm.with_the_data, storm.in_training) == ([], [])
    assert storm.struck.total() + storm.store_faults == FAULTS
    assert len(proxy.injected) >= storm.store_faults
    assert [url for url in storm.damaged if url not in messages] == []
    # No fault of the store may cost a restart.
    lost_ranks = sum(storm.struck[kind] for kind in ("kill rank", "freeze rank", "damage checkpoint"))
    assert len(re.findall(r"train: rank \d on \S+ failed", messages)) == lost_ranks, messages

    unbroken = workshop.train(*settings)
    for stage in ("corpus", "tokenizer", "tokens"):
        ours, theirs = (Result.open(stages[stage]["url"]).files for stages in (driver.json["stages"], unbroken.stages))
        assert ours.keys() == theirs.keys()
        assert [name for name in ours if ours[name].read() != theirs[name].read()] == []
    assert unbroken.result("corpus").summary["dropped"]
    losses = [line["loss"] for line in read_metrics(Folder(driver.json["stages"]["train"]["url"]))]
    assert losses == pytest.approx(unbroken.column("loss"), rel=1e-4)
    largest = max(abs(ours / theirs - 1) for ours, theirs in zip(losses, unbroken.column("loss"), strict=True))
    print(f"\n{dict(storm.struck)}\n{dict(proxy.delivered)}\n{len(losses)} losses, off by at most {largest:.1e}")
