"""Fine-tuning on SST-2, beside transformers' Trainer: `python -m benchmarks.fine_tuning [--seeds N]`.

Each side is a whole command, from the start of Python to a saved model and a score for each seed, on the same examples.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import print_table
from tests.evaluation.helpers import config_for, dataset
from tests.support.hub import download
from tests.support.shared import SHARED

SST2 = SHARED / "data/tasks/sst2"
BATCH_SIZE, RATE = 32, 1e-4


def timed(*command, cwd=None):
    started = time.perf_counter()
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [sys.executable, *map(str, command)], capture_output=True, text=True, cwd=cwd, env=environment
    )
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - started, done.stdout


def ours(folder, model, settings, seeds):
    task = {"kind": "classification", "epochs": 1, "batch_size": BATCH_SIZE, "learning_rate": RATE, "precision": "fp32"}
    folder = Path(tempfile.mkdtemp(dir=folder))  # A store of its own, so that nothing is cached.
    config_for(folder, model, {"sst2": task | settings}, seeds=seeds)
    seconds, printed = timed("-m", "orchestrator", "run", "scored.yaml", "--json", cwd=folder)
    details = json.loads(Path(json.loads(printed)["stages"]["evaluate"]["url"], "details.json").read_text())
    return seconds, details["model"]["tasks"]["sst2"]["metrics"]["accuracy"]["values"]


def theirs(folder, model, seeds):
    script = Path(__file__).with_name("trainer_peer.py")
    seconds, printed = timed(script, folder, model, BATCH_SIZE, RATE, seeds)
    return seconds, json.loads(printed.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--examples", type=int, default=3200)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    download(options.model)
    files = {"train": SST2 / "train.tsv.gz", "test": SST2 / "dev.tsv.gz", "train_limit": options.examples}
    data = dataset("classification", epochs=1, **files)
    with tempfile.TemporaryDirectory() as folder:
        splits = [[(one.texts[0], int(one.label)) for one in part] for part in (data.train, data.tests[""])]
        Path(folder, "examples.json").write_text(json.dumps(splits))
        results = {
            "orchestrator": ours(folder, options.model, files, options.seeds),
            "orchestrator, one pass": ours(folder, options.model, files | {"group_by_length": False}, options.seeds),
            "Trainer, dynamic padding": theirs(folder, options.model, options.seeds),
        }
    print_table(
        f"{options.model}, one epoch of {options.examples:,} examples of SST-2, {os.cpu_count()} CPUs",
        ["", "Whole command, s", "Accuracy, by seed"],
        [
            [name, f"{whole:.0f}", ", ".join(f"{one:.3f}" for one in scores)]
            for name, (whole, scores) in results.items()
        ],
    )


if __name__ == "__main__":
    main()
