"""How the corpus stage scales, on Ray and through the real command: ten times the input, and two workers.

    python -m benchmarks.corpus_scaling [MEGABYTES]

The input is the English Wikipedia sample. Each further copy of it has other words swapped, so that
most of it passes deduplication. Times are those of the stage, by the wall clock, so the machine should be idle.
"""

import gzip
import json
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import psutil

from orchestrator.config.schema import Config
from orchestrator.corpus.steps import corpus_step
from tests.support.jobs import build
from tests.support.shared import SHARED


def varied_copies():
    with gzip.open(SHARED / "data/corpus/en-wikipedia-1.jsonl.gz") as file:
        texts = [json.loads(line)["text"] for line in file]
    draw = random.Random(0)
    for text in cycle(texts):
        words = text.split(" ")
        for start in range(draw.randrange(8), len(words) - 3, 8):
            other = start + 1 + int(3 * draw.random())
            words[start], words[other] = words[other], words[start]
        yield json.dumps({"text": " ".join(words)}) + "\n"


def write_input(path, size):
    lines = varied_copies()
    with path.open("w") as file:
        while size > 0:
            size -= file.write(next(lines))
    return path


def build_without_ray(source):
    began = time.monotonic()
    config = Config.model_validate({"corpus": {"sources": [str(source)], "filters": ["fineweb"]}})
    build(corpus_step(config), config, tempfile.mkdtemp(dir=source.parent))
    return time.monotonic() - began


def run_on_two_workers(source):
    """The stage's seconds, and the peak resident memory of any worker in MB."""
    config = Path(tempfile.mkdtemp(dir=source.parent), "corpus.yaml")
    config.write_text(
        json.dumps({"store": "store", "corpus": {"sources": [str(source)], "filters": ["fineweb"], "workers": 2}})
    )
    command = [sys.executable, "-m", "orchestrator", "run", config, "--json"]
    run, peak = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL), 0
    while run.poll() is None:
        time.sleep(0.5)
        with suppress(psutil.Error, OSError, IndexError):
            workers = [child for child in psutil.Process(run.pid).children(True) if "ray::_Worker" in child.name()]
            peak = max([peak, *map(peak_memory, workers)])
    if run.returncode:
        sys.exit(f"the run failed with status {run.returncode}")
    return json.load(run.stdout)["stages"]["corpus"]["seconds"], peak


def peak_memory(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1000


def main(megabytes="50"):
    size = int(megabytes) * 10**6
    with tempfile.TemporaryDirectory() as scratch:
        small, half, large = (write_input(Path(scratch, f"{n}.jsonl"), n * size) for n in (1, 5, 10))
        with ProcessPoolExecutor(2) as pool:  # The first build compiles the kernels, if that is still needed.
            pool.submit(build_without_ray, write_input(Path(scratch, "warm-up.jsonl"), 10**6)).result()
        (one, one_memory), (ten, ten_memory) = run_on_two_workers(small), run_on_two_workers(large)
        with ProcessPoolExecutor(2) as pool:
            independent = max(pool.map(build_without_ray, [half, half]))
    print(f"{size / 1e6:.0f} MB on two workers: {one:.1f} s, at most {one_memory:.0f} MB in a worker")
    print(f"Ten times that: {ten:.1f} s ({ten / one:.1f} times as long), at most {ten_memory:.0f} MB in a worker")
    print(f"Half each in two independent processes without Ray: {independent:.1f} s")
    print(f"Two workers reach {independent / ten:.0%} of their speed.")


if __name__ == "__main__":
    main(*sys.argv[1:])
