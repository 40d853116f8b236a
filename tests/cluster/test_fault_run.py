"""The real command on Ray and SeaweedFS, with one fault of each kind at the worst moment of a save."""

import json
import random
import re
import threading
import time
from collections import Counter

import pytest

from orchestrator.checkpoints.catalog import checkpoint_folder, list_steps
from orchestrator.steps.step import Result, StoredRun
from orchestrator.store.folder import Folder
from orchestrator.training.metrics import read_metrics
from tests.support.command import Started
from tests.support.proxy import FaultyProxy
from tests.support.seaweed import BUCKET

pytestmark = [pytest.mark.cluster, pytest.mark.ray]

EVERY = 3
NETWORK = ["slow_down", "cut_request", "cut_response"]
# Damage is followed by a kill, since only a restart reads a checkpoint.
FAULTS = ["kill worker in upload", "truncate, kill driver in upload", "flip, kill worker", "outage", *NETWORK]


class Saboteur:
    """Meets every second checkpoint with the next fault, and notes where each start of the ranks resumed."""

    def __init__(self, proxy, faults, run):
        self.proxy, self.run, self.random = proxy, run, random.Random(0)
        self.random.shuffle(faults)
        self.due = {EVERY * (4 + 2 * index): fault for index, fault in enumerate(faults)}
        self.steps = max(self.due) + 4 * EVERY
        self.driver, self.injected, self.damaged = None, Counter(), []
        self.committed, self.resumed, self.reads_cut = {}, {}, set()
        self.cut_off = []
        self._guard = threading.Lock()
        proxy.on_request, proxy.on_success = self.on_request, self.on_success

    def on_request(self, method, path, body):
        match = re.search(r"step-(\d+)/(\w+)", path)
        with self._guard:
            if method == "PUT" and any(attempt in path for attempt in self.cut_off):
                return "cut_request"
            if match and method == "GET" and match[2] == "weights" and match[1] not in self.reads_cut:
                self.reads_cut.add(match[1])
                self.injected["cut while resuming"] += 1
                return "cut_response"
            fault = self.due.get(int(match[1]), "") if match and method == "PUT" else ""
            # Half of the network's faults hit the commit itself.
            target = "manifest" if fault in NETWORK and int(match[1]) // EVERY % 4 else "optimizer"
            if not fault or match[2] != target:
                return None
            # Another rank may begin this upload while the first is still committing the checkpoint before.
            if fault not in NETWORK and not re.search(r"optimizer-\w+-0000-", path):
                return None
            del self.due[int(match[1])]
            self.injected.update(fault.split(", "))
            return fault if fault in NETWORK else self.strike(fault, path)

    def strike(self, fault, path):
        if fault == "outage":
            self.proxy.outage(self.random.uniform(4, 8))
            return "cut_request"
        if fault.startswith(("truncate", "flip")):
            training = StoredRun.open(self.run).training
            step = list_steps(training)[-1]
            folder = checkpoint_folder(training, step)
            name = self.random.choice([name for name in folder.names() if name.endswith(".safetensors")])
            content = bytearray(folder.read(name))
            content[-9] ^= 4
            folder.write(name, folder.read(name)[:-100] if fault.startswith("truncate") else content)
            self.damaged.append(folder.url_of(name))
            del self.committed[step]
        victim = (
            self.driver.process if "driver" in fault else self.random.choice(self.driver.processes("RayTrainWorker"))
        )
        victim.kill()
        # The ranks outlive their driver by a moment, in which they would finish this save and hide the damage.
        self.cut_off.append(re.search(r"optimizer(-\w+-)", path)[1])
        return "cut_request"

    def on_success(self, method, path, body):
        if method == "PUT" and re.search(r"step-\d+/manifest", path):
            self.committed[json.loads(body)["state"]["step"]] = body.decode()
        if method == "PUT" and path.endswith("status.json"):
            status = json.loads(body)
            by_others = [step for step, manifest in dict(self.committed).items() if status["attempt"] not in manifest]
            self.resumed.setdefault(status["attempt"], (status["first_step"], max(by_others, default=0)))


def test_no_series_of_faults_changes_a_bit_or_repeats_more_than_it_must(workshop, real_s3, tmp_path):
    store, messages = f"{BUCKET}/faulty", ""
    with FaultyProxy(real_s3) as proxy:
        saboteur = Saboteur(proxy, list(FAULTS), f"{store}/runs/small")
        settings = [
            f"train={{steps: {saboteur.steps}, workers: 2, zero_stage: 2, max_restarts: 3}}",
            "model.dropout=0.1",
            "checkpoint.keep_best=false",  # The faults are timed by the checkpoints.
        ]
        arguments = ["run", workshop.file, *settings, f"checkpoint.every_steps={EVERY}", "--json"]
        # One thread for each rank on any machine, as in the unbroken run.
        environment, status = {"AWS_ENDPOINT_URL": proxy.url, "RAY_OVERRIDE_RESOURCES": '{"CPU": 2}'}, None
        while status != 0:
            with Started(*arguments, f"store={store}", cwd=tmp_path, env=environment) as driver:
                saboteur.driver = driver
                status = driver.wait(1200)
                assert status in (0, -9), driver.stderr
                deadline = time.monotonic() + 60
                while driver.processes():
                    assert time.monotonic() < deadline, "a killed driver left its cluster behind"
                    time.sleep(0.2)
            messages += driver.stderr
    print(saboteur.injected)

    assert saboteur.due == {}
    assert saboteur.injected.total() >= 10
    # Only a kill may cost a restart.
    assert len(saboteur.resumed) == 1 + sum(count for fault, count in saboteur.injected.items() if "kill" in fault)
    assert all(started == last_good for started, last_good in saboteur.resumed.values()), saboteur.resumed
    assert len(saboteur.damaged) == 2
    assert all(url in messages for url in saboteur.damaged)

    unbroken = workshop.train(*settings, until="export")
    (ours, our_lines), (theirs, their_lines) = (
        (Result.open(stages["export"]["url"]), read_metrics(Folder(stages["train"]["url"])))
        for stages in (driver.json["stages"], unbroken.stages)
    )
    assert ours.files["model.safetensors"].read() == theirs.files["model.safetensors"].read()
    assert [(line["step"], line["loss"]) for line in our_lines] == [
        (line["step"], line["loss"]) for line in their_lines
    ]
    training = StoredRun.open(f"{store}/runs/small").training
    assert len((training / "checkpoints").subfolders()) == len(list_steps(training)) == 3
