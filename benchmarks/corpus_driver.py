"""What many files and many shards cost the driver, and what a resume reads. It runs the real command, on Ray.

    python -m benchmarks.corpus_driver files [1000 10000 100000]
    python -m benchmarks.corpus_driver shards [1000 4000]
    python -m benchmarks.corpus_driver resume [10000]

`files` reads so many files of one document each. `shards` makes each such file a shard of its own, which is then
cleaned and deduplicated by itself. `resume` stops the command when 90% of the files are read, and starts it again.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.corpus.junk import articles

SMALL_SHARDS = "import orchestrator.corpus.sources.extract as extract; extract.task_bytes = lambda total: 1500; "
HOOK = """
import os, sys
log = os.open("{folder}/opened", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
def hook(event, given):
    if event == "open" and str(given[0]).startswith("{folder}/text/"):
        os.write(log, f"{{given[0]}}\\n".encode())
sys.addaudithook(hook)
"""
COMMAND = "from orchestrator.cli.main import main; main()"


def write_files(folder, count):
    texts = articles("en-news-abc")
    for number in range(count):
        (path := folder / f"text/{number // 1000:03d}/{number:06d}.jsonl").parent.mkdir(parents=True, exist_ok=True)
        halves = texts[number % len(texts)][:800], texts[number * 7 // len(texts) % len(texts)][:800]
        path.write_text(json.dumps({"text": f" {number // 2}\n".join(halves)}))
    (folder / "corpus.yaml").write_text(json.dumps({"store": "store", "corpus": {"sources": ["text"], "workers": 2}}))
    time.sleep(2)  # Until the files' times can key the cache of hashes.


def run(folder, prelude="", until=lambda: False, path=""):
    """The result, the seconds, and the driver's peak memory in MB and its CPU seconds."""
    command = [sys.executable, "-c", prelude + COMMAND, "run", folder / "corpus.yaml", "--json"]
    environment = os.environ | {"XDG_CACHE_HOME": str(folder / "cache"), "PYTHONPATH": f"{path}:{os.getcwd()}"}
    began, peak, busy = time.monotonic(), 0, 0
    process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment)
    while process.poll() is None:
        with suppress(OSError, IndexError, psutil.Error):
            peak = int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1000
            busy = sum(process.cpu_times()[:2])
        if until():
            process.send_signal(signal.SIGTERM)
            process.wait()
        time.sleep(0.05)
    return json.loads(process.stdout.read() or "null"), time.monotonic() - began, peak, busy


def measure(kind, count):
    with tempfile.TemporaryDirectory() as scratch:
        write_files(folder := Path(scratch), count)
        result, seconds, peak, busy = run(folder, SMALL_SHARDS if kind == "shards" else "")
        stage = result["stages"]["corpus"]
        shards = len(list(Path(stage["url"]).glob("index/ledgers/*")))
        print(f"{count:,} files, {shards:,} shards: {peak:.0f} MB, {stage['seconds']:.1f} s of {seconds:.1f} in all")
        print(f"The driver was busy for {busy:.1f} s.", flush=True)


def resume(count):
    """Every Python process of the resume logs the input files that it opens, through an audit hook."""
    with tempfile.TemporaryDirectory() as scratch:
        write_files(folder := Path(scratch), count)

        def is_nearly_read():
            phase = next(folder.glob("store/extract/*/work/receipts/reading-[0-9]*"), None)
            return phase and len(os.listdir(phase)) >= 0.9 * int(phase.name.rpartition("-")[2])

        assert run(folder, until=is_nearly_read)[0] is None
        (folder / "sitecustomize.py").write_text(HOOK.format(folder=folder))
        assert run(folder, path=folder)[0]
        opened = (folder / "opened").read_text().split()
        print(f"Stopped at 90% of {count:,} files, the resume read {len(set(opened)) / count:.1%} of them.")
        print(f"It opened a file {len(opened):,} times.")


if __name__ == "__main__":
    kind, *counts = sys.argv[1:] or ["files"]
    for count in map(
        int, counts or {"files": [1000, 10_000, 100_000], "shards": [1000, 4000], "resume": [10_000]}[kind]
    ):
        resume(count) if kind == "resume" else measure(kind, count)
