"""Peak resident memory of a rank at each ZeRO stage, beside what `plan` predicts.

    python -m benchmarks.memory [--size SIZE] [--logits] [STAGE ...]

GPT-2 with 354M parameters on 2 ranks in fp32. One training passes through all the stages: each resumes from the
checkpoint that the stage before it saved, takes two steps, saves, and is then cut off. It needs 20 GB of memory.
With `--logits`, a `tiny` GPT-2 with 250,000 pieces takes ever more tokens in one pass instead.
"""

import argparse
import resource
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

from benchmarks.common import LENGTH, print_table, workshop_in
from orchestrator.errors import StoppedError
from orchestrator.pipeline.forecast import forecast
from tests.support.jobs import InProcess
from tests.support.training import execute

STEPS_PER_STAGE = 2


def measured(folder, train):
    import torch

    from orchestrator.training.checkpointing import CheckpointSaver

    save = CheckpointSaver.save

    def save_and_leave(saver, state, **keywords):
        save(saver, state, **keywords)
        saver.wait()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        Path(folder, f"peak-{torch.distributed.get_rank()}").write_text(f"{peak} {state.step}")
        torch.distributed.barrier()
        raise StoppedError("measured")

    CheckpointSaver.save = save_and_leave
    train()


def wrap(folder, train):
    return partial(measured, folder, train)


def peak_beside_plan(config, folder):
    predicted = (plan := forecast(config))["memory"][str(plan["zero_stage"])]["bytes"]
    with suppress(StoppedError):
        execute(config, compute=InProcess(wrap=partial(wrap, folder)))
    peak, step = max(tuple(map(int, path.read_text().split())) for path in Path(folder).glob("peak-*"))
    return [step, f"{peak / 1e9:.2f}", f"{predicted / 1e9:.2f}", f"{predicted / peak - 1:+.0%}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("stages", nargs="*", type=int, default=[0, 1, 2, 3])
    parser.add_argument("--size", default="350m")
    parser.add_argument("--logits", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        workshop = workshop_in(folder)

        def config(size, vocabulary, train, store=None):
            model = f"model={{architecture: gpt2, size: {size}, config: {{vocab_size: {vocabulary}}}}}"
            saving = f"checkpoint={{every_steps: {STEPS_PER_STAGE}, keep: 2}}"
            return workshop.config(model, f"train={{steps: 100, {train}}}", saving, store=store)

        if arguments.logits:
            cases = {tokens: config("tiny", 250_000, f"batch_size: {tokens // LENGTH}") for tokens in (512, 2048, 4096)}
        else:
            store, shape = workshop.new_store(), "batch_size: 2, sequence_length: 32, workers: 2"
            cases = {
                one: config(arguments.size, 50257, f"{shape}, zero_stage: {one}", store) for one in arguments.stages
            }
        rows = [[name, *peak_beside_plan(case, folder)] for name, case in cases.items()]
    header = ["Tokens" if arguments.logits else "ZeRO", "Reached step", "Measured GB", "`plan` GB", "Error"]
    print_table("Peak memory per rank, in fp32", header, rows)


if __name__ == "__main__":
    main()
