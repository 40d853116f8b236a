"""How the corpus stage scales, on Ray and through the real command: ten times the input, and two workers.

    python -m benchmarks.corpus_scaling [MEGABYTES]

The input is the English Wikipedia sample. Each further copy of it has other words in each sentence swapped, so that
most of it passes deduplication. Times are those of the stage, by the wall clock, so the machine should be idle.
"""

import gzip
import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import psutil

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


def start(source, workers):
    config = Path(tempfile.mkdtemp(dir=source.parent), "corpus.yaml")
    config.write_text(json.dumps({"store": "store", "corpus": {"sources": [str(source)], "workers": workers}}))
    command = [sys.executable, "-m", "orchestrator", "run", config, "--json"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def measure(*runs):
    """The seconds of the slowest run, and the peak resident memory of any worker in MB."""
    peak = 0
    while any(run.poll() is None for run in runs):
        time.sleep(0.5)
        for run in runs:
            with suppress(psutil.Error, OSError, IndexError):
                workers = [child for child in psutil.Process(run.pid).children(True) if "ray::_Worker" in child.name()]
                peak = max([peak, *map(peak_memory, workers)])
    if any(run.returncode for run in runs):
        sys.exit("a run failed")
    return max(json.load(run.stdout)["stages"]["corpus"]["seconds"] for run in runs), peak


def peak_memory(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1000


def main(megabytes="40"):
    size = int(megabytes) * 10**6
    with tempfile.TemporaryDirectory() as scratch:
        small, half, large = (write_input(Path(scratch, f"{n}.jsonl"), n * size) for n in (1, 5, 10))
        measure(start(write_input(Path(scratch, "warm-up.jsonl"), 10**6), 1))
        results = {
            "1x, 2 workers": measure(start(small, 2)),
            "10x, 2 workers": measure(start(large, 2)),
            "5x twice, in independent runs of 1 worker": measure(start(half, 1), start(half, 1)),
        }
    for name, (seconds, memory) in results.items():
        print(f"{name:<42} {seconds:>6.1f} s {memory:>5.0f} MB in a worker")
    one, ten, independent = (seconds for seconds, _ in results.values())
    print(f"Ten times the input ({10 * size / 1e6:.0f} MB) takes {ten / one:.1f} times as long.")
    print(f"Two workers reach {independent / ten:.0%} of the speed of two independent runs.")


if __name__ == "__main__":
    main(*sys.argv[1:])
