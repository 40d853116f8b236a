"""Peak resident memory of a rank at each ZeRO stage, beside what `plan` predicts.

    python -m benchmarks.memory [--size SIZE] [STAGE ...]

GPT-2 with 354M parameters on 2 ranks in fp32. One training passes through all the stages: each resumes from the
checkpoint that the stage before it saved, takes two steps, saves, and is then cut off. It needs 20 GB of memory.
"""

import argparse
import resource
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

from benchmarks.common import print_table, workshop_in
from orchestrator.errors import StoppedError
from orchestrator.pipeline.planning import forecast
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


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("stages", nargs="*", type=int, default=[0, 1, 2, 3])
    parser.add_argument("--size", default="350m")
    arguments, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        workshop = workshop_in(folder)
        store, model = (
            workshop.new_store(),
            f"model={{architecture: gpt2, size: {arguments.size}, config: {{vocab_size: 50257}}}}",
        )
        for stage in arguments.stages:
            settings = f"train={{steps: 100, batch_size: 2, sequence_length: 32, workers: 2, zero_stage: {stage}}}"
            config = workshop.config(
                model, settings, f"checkpoint={{every_steps: {STEPS_PER_STAGE}, keep: 2}}", store=store
            )
            plan = forecast(config)
            with suppress(StoppedError):
                execute(config, compute=InProcess(wrap=partial(wrap, folder)))
            peak, step = max(tuple(map(int, path.read_text().split())) for path in Path(folder).glob("peak-*"))
            predicted = plan["memory"][str(stage)]["bytes"]
            rows.append([stage, step, f"{peak / 1e9:.2f}", f"{predicted / 1e9:.2f}", f"{predicted / peak - 1:+.0%}"])
    header = ["ZeRO", "Reached step", "Measured GB", "`plan` GB", "Error"]
    print_table(f"Peak memory per rank, {plan['parameters']:,} parameters, 2 ranks, fp32", header, rows)


if __name__ == "__main__":
    main()
