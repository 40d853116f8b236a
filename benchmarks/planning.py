"""The time that `plan` gives for a training on this machine's CPUs, beside the time that it then takes.

python -m benchmarks.planning [--sizes SIZE ...] [--set KEY=VALUE ...]
"""

import argparse
import math
import tempfile
import time

from benchmarks.common import print_table
from tests.support.command import orchestrator

# Steps for about half a minute on two cores. All else is the quickstart's, on its two workers.
STEPS = {"tiny": 400, "mini": 120, "small": 40}


def measure(folder, size, overrides):
    def command(name, *arguments):
        settings = (f"name={size}", f"model.size={size}", f"train.steps={STEPS[size]}", *overrides)
        return orchestrator(name, "quickstart", *settings, *arguments, "--json", cwd=folder).json

    command("run", "--until", "tokens")
    planned = command("plan")
    low, high = planned["seconds"].values()
    started = time.monotonic()
    command("run", "--until", "train")
    real, middle = time.monotonic() - started, math.sqrt(low * high)
    times = (f"{low:.0f} to {high:.0f}", f"{middle:.0f}", f"{real:.0f}", f"{middle / real - 1:+.0%}")
    return [f"`{size}`", f"{planned['parameters']:,}", planned["steps"], *times]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--sizes", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    header = ["Size", "Parameters", "Steps", "`plan`", "Its middle", "`run`", "Error"]
    with tempfile.TemporaryDirectory() as folder:
        rows = (measure(folder, size, arguments.set) for size in arguments.sizes)
        print_table("Seconds of the whole command, with the earlier stages cached", header, rows)


if __name__ == "__main__":
    main()
