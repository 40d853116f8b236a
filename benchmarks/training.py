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
import time
from functools import partial
from itertools import pairwise

from benchmarks.common import LENGTH, leave_process_group, print_table, workshop_in
from tests.support.jobs import InProcess
from tests.support.ranks import run_on_ranks

WARM_UP = 2
CASES = {  # architecture, size, batch size, timed steps, cores
    "ranks": ("bert", "mini", 16, 6, 2),
    "mini": ("bert", "mini", 32, 5, 1),
    "base": ("bert", "base", 8, 3, 1),
    "gpt2": ("gpt2", "mini", 16, 4, 1),
}


def trainer_seconds(config, tokens, tuned_malloc):
    """The duration of each of Trainer's steps."""
    import torch
    import transformers

    from orchestrator.store.cache import view_tensors
    from orchestrator.training.devices import tune_allocator
    from orchestrator.training.estimates import planned_objective

    if tuned_malloc:
        tune_allocator(torch.device("cpu"), zero_stage=0)
    if (ranks := torch.distributed.get_world_size()) == 1:
        leave_process_group()
    train, model_config = config.train, planned_objective(config, {}).spec.model_config
    stream = torch.tensor(view_tensors(tokens.files_under("train/")[0].read())["tokens"].astype("int64"))
    rows = stream[: train.steps * train.batch_size * LENGTH].view(-1, LENGTH)
    if config.objective_kind == "mlm":
        chosen = torch.rand(rows.shape) < config.objective.mask_rate
        shown, labels = rows.masked_fill(chosen, 4), rows.masked_fill(~chosen, -100)
    else:
        shown, labels = rows, rows
    stamps = [time.perf_counter()]

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *arguments, **keywords):
            stamps.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as scratch:
        arguments = transformers.TrainingArguments(
            scratch,
            use_cpu=True,
            max_steps=train.steps,
            per_device_train_batch_size=train.batch_size // ranks,
            learning_rate=train.learning_rate,
            weight_decay=train.weight_decay,
            optim="adamw_torch_fused",
            ddp_find_unused_parameters=False,
            logging_strategy="no",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            getattr(transformers, model_config.architectures[0])(model_config),
            arguments,
            train_dataset=[{"input_ids": row, "labels": label} for row, label in zip(shown, labels, strict=True)],
            callbacks=[Clock()],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return [later - earlier for earlier, later in pairwise(stamps)]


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
        peer = partial(trainer_seconds, ours.config, workshop.prepared.result("tokens"), tuned)
        seconds = run_on_ranks(partial(on_cores, cores, peer), ranks, threads=cores // ranks)[0][WARM_UP:]
        return batch_size * LENGTH / statistics.median(seconds)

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
