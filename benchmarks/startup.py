"""How long the command keeps a user waiting.

python -m benchmarks.startup
"""

import tempfile
import time
from pathlib import Path

from benchmarks.common import print_table
from orchestrator.store.folder import Folder
from orchestrator.training.metrics import read_metrics
from tests.support.command import orchestrator


def main():
    with tempfile.TemporaryDirectory() as folder:

        def timed(*arguments, status=0):
            started = time.time()
            result = orchestrator(*arguments, cwd=folder)
            assert result.returncode == status, result.stderr
            return result, started, time.time() - started

        rows = [
            ["`--help`", timed("--help")[2]],
            ["A config error", timed("run", "quickstart", "train.stpes=1", status=2)[2]],
            ["The quickstart, from an empty store", timed("run", "quickstart")[2]],
            ["The same again", timed("run", "quickstart")[2]],
        ]
        (training,) = Path(folder).glob("store/train/*")
        last = read_metrics(Folder(str(training)))[-1]
        result, started, _ = timed("run", "quickstart", "train={steps: 2, log_every: 1}", "--until", "train", "--json")
        first = read_metrics(Folder(result.json["stages"]["train"]["url"]))[0]
        rows.append(["To the end of the first step, with the earlier stages cached", first["time"] - started])
        rows.append(
            [
                "`plan` for 175B parameters",
                timed("plan", "quickstart", "model={architecture: gpt2, size: 175b, config: null}")[2],
            ]
        )
    print_table("Seconds of wall clock", ["Command", "Seconds"], [[name, f"{value:.1f}"] for name, value in rows])
    print(f"\nQuickstart: validation loss {last['validation_loss']:.2f}, unigram loss {last['unigram_loss']:.2f}")


if __name__ == "__main__":
    main()
