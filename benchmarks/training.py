"""Tokens per second, beside transformers' Trainer with the same model, batch, precision, dropout and cores.

    python -m benchmarks.training [CASE ...]

Trainer gets its best settings: the fused optimiser, SDPA attention, no padding, no logging, and batches that were
masked before the clock starts. It runs once as it is, and once in a process with our tuning of malloc. Ours is the
whole `train` stage, with its data, metrics and DeepSpeed engine, on one rank for each core. On several cores, Trainer
takes the faster of so many threads and so many processes.
"""

import argparse
import os
import statistics
import tempfile
from functools import partial

from benchmarks.common import LENGTH, VOCABULARY, print_table, workshop_in
from tests.support.jobs import InProcess
from tests.support.ranks import run_on_ranks

WARM_UP = 2
CASES = {  # architecture, size, batch size, timed steps, cores
    "ranks": ("bert", "mini", 16, 6, 2),
    "mini": ("bert", "mini", 32, 5, 1),
    "base": ("bert", "base", 8, 3, 1),
    "gpt2": ("gpt2", "mini", 16, 4, 1),
}


def trainer_rate(sections, tuned_malloc):
    from orchestrator.launch.trials import Trial
    from orchestrator.training.devices import ProcessGroup, tune_allocator

    trial = Trial(ProcessGroup(600), VOCABULARY, sections)
    if tuned_malloc:
        tune_allocator(trial.device, zero_stage=0)
    outcome = trial.run_trainer()
    del outcome.times[: WARM_UP - 1]
    return trial.tokens_per_second(outcome)


def on_cores(cores, function):
    """So that background threads share the cores that they are timed on."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    return function()


def measure(workshop, case):
    architecture, size, batch_size, steps, cores = CASES[case]
    model = f"model={{architecture: {architecture}, size: {size}}}"
    train = f"train={{batch_size: {batch_size}, steps: {WARM_UP + steps}, workers: {cores}}}"
    ours = workshop.train(model, train, compute=InProcess(wrap=lambda task: partial(on_cores, cores, task)))
    rate, waiting = (statistics.median(ours.column(key)[WARM_UP:]) for key in ("tokens_per_second", "data_wait_share"))

    def peer_rate(tuned, ranks):
        peer = partial(trainer_rate, {"model": ours.config.model, "train": ours.config.train}, tuned)
        return run_on_ranks(partial(on_cores, cores, peer), ranks, threads=cores // ranks)[0]

    theirs = [max(peer_rate(tuned, ranks) for ranks in {1, cores}) for tuned in (False, True)]
    compared = [f"{other:,.0f} ({rate / other:.2f}×)" for other in theirs]
    return [f"{architecture} {size}", cores, batch_size, f"{rate:,.0f}", *compared, f"{waiting:.2%}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"any of {', '.join(CASES)}")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        workshop = workshop_in(folder)
        header = ["Model", "Cores", "Batch", "Ours", "Trainer", "Trainer, our malloc", "Waiting for data"]
        rows = (measure(workshop, case) for case in arguments.cases)
        print_table(f"Tokens per second in fp32, length {LENGTH}", header, rows)


if __name__ == "__main__":
    main()
