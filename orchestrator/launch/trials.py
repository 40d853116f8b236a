"""Short trainings on made-up tokens, with the real engine and loop, and with transformers' Trainer as a yardstick."""

from __future__ import annotations

import gc
import os
import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from orchestrator.checkpoints.catalog import checkpoint_folder
from orchestrator.config.schema import Config, train_settings
from orchestrator.objectives.base import Batch, Objective, objective_of
from orchestrator.store.folder import Folder
from orchestrator.tokenization.text import Vocabulary
from orchestrator.training.checkpointing import CheckpointSaver, TrainState, restore, start_fresh
from orchestrator.training.devices import ProcessGroup
from orchestrator.training.loop import Item, TrainingLoop
from orchestrator.training.random_text import random_batch
from orchestrator.training.schedule import Schedule
from orchestrator.training.setup import RankSetup
from orchestrator.training.single_device import NoCheckpoints
from orchestrator.training.status import Request

FASTEST_TRAINER = {
    "per_device_train_batch_size": 1,
    "remove_unused_columns": False,
    "optim": "adamw_torch_fused",
    "logging_strategy": "no",
    "logging_nan_inf_filter": False,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
"""Arguments for a Trainer whose examples are whole batches from `for_transformers`, and that only trains."""


@dataclass
class RandomText:
    """A data loader of tokens with Zipf's frequencies."""

    objective: Objective
    group: ProcessGroup
    most_rows: int

    def micro_batches(self, tokens_before: int, batch_size: int, length: int) -> list[Batch]:
        numbers = tokens_before // length + np.arange(self.group.rank, batch_size, self.group.size)
        parts = np.array_split(numbers, -(-len(numbers) // self.most_rows))
        return [random_batch(self.objective, some, length) for some in parts]


@dataclass
class Outcome:
    """The loop's metrics logger."""

    log_every: int
    losses_and_norms: dict[int, tuple[float, float]] = field(default_factory=dict)
    times: list[float] = field(default_factory=list)
    request = Request.NONE

    def record(self, state: TrainState, segment: Any, loss: float, norm: float | None, *others: Any) -> None:
        self.losses_and_norms[state.step] = loss, norm or np.nan
        self.times += [time.perf_counter()] * (state.step % self.log_every == 0)

    def error_against(self, other: Outcome) -> float:
        """The largest relative one."""
        ratios = [np.divide(pair, other.losses_and_norms[step]) for step, pair in self.losses_and_norms.items()]
        return float(np.abs(np.array(ratios) - 1).max())

    def timed(self, batches: Iterable[Item]) -> Iterator[Item]:
        return iter(batches)

    def began(self, step: int) -> None:
        pass

    def note(self, message: str) -> None:
        pass

    def flush(self) -> None:
        pass


class Trial:
    """Every rank makes the same calls."""

    def __init__(self, group: ProcessGroup, vocabulary_size: int, sections: dict[str, Any]) -> None:
        self.config, self.group = Config.model_validate(sections), group
        self.train, self.objective = train_settings(self.config), objective_of(self.config, Vocabulary(vocabulary_size))
        self.setup = RankSetup(self.objective, self.train, group)
        self.estimates, self.device = self.setup.estimates, self.setup.layout.device
        self.rows = self.setup.memory_plan.micro_batch_tokens // self.train.sequence_length

    def run(self, saves: Folder | None = None, resumes: tuple[Folder, int] | None = None) -> Outcome:
        _free_memory()
        train, engine = self.train, self.setup.build_engine()
        state, outcome = TrainState(train.optimizer, tokenizer=""), Outcome(train.log_every)
        if resumes:
            state = restore(engine, self.group, checkpoint_folder(*resumes), state)
        else:
            start_fresh(engine, self.objective.spec.initial_weights(outcome.note), state)
        saver = saves and CheckpointSaver(engine, ProcessGroup(600), saves, self.config.checkpoint, {}, "trial")
        TrainingLoop(
            train=train,
            checkpoint=self.config.checkpoint,
            seed=0,
            schedule=Schedule.of(train, 0),
            objective=self.objective,
            loader=RandomText(self.objective, self.group, self.rows),
            engine=engine,
            group=self.group,
            saver=saver or NoCheckpoints(),
            metrics_logger=outcome,
            validate=lambda length: {},
            validate_every=train.log_every,
            state=state,
        ).run()
        self.group.gather(None)  # The first rank commits a checkpoint after the others have finished their part.
        engine.close()
        return outcome

    def tokens_per_second(self, outcome: Outcome) -> float:
        """Between one logged step and the next. What comes before the first is the warm-up."""
        seconds = statistics.median(later - earlier for earlier, later in pairwise(outcome.times))
        return outcome.log_every * self.train.batch_size * self.train.sequence_length / seconds

    def run_trainer(self) -> Outcome:
        """With its best settings: fused AdamW, the same compiling, ready-made batches and no logging."""
        import transformers

        from orchestrator.models.forward import layers_of

        _free_memory()
        # It holds all logits, and activations in fp32.
        train, rows = self.train, max(1, self.rows // 2) if self.device.type == "cuda" else self.rows
        text, shape = RandomText(self.objective, self.group, rows), (train.batch_size, train.sequence_length)
        steps = [text.micro_batches(step * shape[0] * shape[1], *shape) for step in range(train.steps or 1)]
        causal = self.objective.spec.architecture.causal
        batches = [for_transformers(batch, causal) for step in steps for batch in step for _ in range(self.group.size)]
        config = objective_of(self.config, self.objective.vocabulary).spec.model_config
        config.update({"sparse_prediction": True, "use_cache": False})
        model = getattr(transformers, config.architectures[0])(config)
        if self.setup.compiles:
            model.loss_function = torch.compile(model.loss_function)
            for layer in layers_of(model):
                layer.compile()
        outcome, device = Outcome(train.log_every), self.device

        class Clock(transformers.TrainerCallback):
            def on_step_end(self, arguments: Any, state: Any, *others: Any, **named: Any) -> None:
                if state.global_step % outcome.log_every == 0:
                    torch.zeros(1, device=device).item()  # Reading a value waits for the device.
                    outcome.times.append(time.perf_counter())

        own_rank = os.environ["LOCAL_RANK"]
        with tempfile.TemporaryDirectory() as scratch:
            if self.group.size == 1:  # Or it would pay for DistributedDataParallel.
                os.environ["LOCAL_RANK"] = "-1"
            arguments = transformers.TrainingArguments(
                scratch,
                use_cpu=device.type == "cpu",
                bf16=train.precision == "bf16",
                max_steps=len(steps),
                gradient_accumulation_steps=len(steps[0]),
                train_sampling_strategy="sequential",
                learning_rate=train.learning_rate,
                ddp_find_unused_parameters=False,
                **FASTEST_TRAINER,
            )
            trainer = transformers.Trainer(model, arguments, lambda given: given[0], batches, callbacks=[Clock()])
            trainer.remove_callback(transformers.PrinterCallback)
            try:
                trainer.train()
            finally:
                os.environ["LOCAL_RANK"] = own_rank
        return outcome


def for_transformers(batch: Batch, causal: bool) -> dict[str, torch.Tensor]:
    """One of our batches, as transformers' own forward pass and loss take it."""
    tensors = {name: torch.from_numpy(values) for name, values in batch.items() if name not in ("documents", "present")}
    labels = torch.full((tensors["input_ids"].numel(),), -100)
    labels[tensors.pop("positions", slice(None))] = tensors["labels"]
    tensors["labels"] = labels.view_as(tensors["input_ids"])
    return tensors | ({"shift_labels": tensors["labels"]} if causal else {})


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
