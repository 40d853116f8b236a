"""The time that `plan` gives for a training on this machine's CPUs, beside the time that it then takes.

python -m benchmarks.planning [--sizes SIZE ...] [--set KEY=VALUE ...]
"""

import argparse
import math
import tempfile
import time

from benchmarks.common import print_table
from tests.support.command import orchestrator

# Steps for about a minute on two cores. All else is the quickstart's, on its two workers.
STEPS = {"tiny": 600, "mini": 200, "small": 50}


def main(sizes, overrides):
    rows = []
    with tempfile.TemporaryDirectory() as folder:

        def command(name, *arguments):
            return orchestrator(name, "quickstart", *arguments, "--json", cwd=folder).json

        for size in sizes:
            settings = (f"name={size}", f"model.size={size}", f"train.steps={STEPS[size]}", *overrides)
            command("run", *settings, "--until", "tokens")
            planned = command("plan", *settings)
            low, high = planned["seconds"].values()
            started = time.monotonic()
            command("run", *settings, "--until", "train")
            real, middle = time.monotonic() - started, math.sqrt(low * high)
            times = (f"{low:.0f} to {high:.0f}", f"{middle:.0f}", f"{real:.0f}", f"{middle / real - 1:+.0%}")
            rows.append([f"`{size}`", f"{planned['parameters']:,}", planned["steps"], *times])
    header = ["Size", "Parameters", "Steps", "`plan`", "Its middle", "`run`", "Error"]
    print_table("Seconds of the whole command, with the earlier stages cached", header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--sizes", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    main(arguments.sizes, arguments.set)
