"""The `Trainer` of each rank: sets up, loads, runs the loop, validates and leaves what the export needs."""

from __future__ import annotations

import faulthandler
import gc
import math
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy
import torch

from orchestrator.checkpoints import catalog
from orchestrator.checkpoints.catalog import MODEL_FILES, PROBE
from orchestrator.config.schema import train_settings
from orchestrator.data.loader import DataLoader
from orchestrator.data.sampling import mix
from orchestrator.data.shards import STATISTICS
from orchestrator.errors import InputError
from orchestrator.models.building import set_rotary_positions
from orchestrator.objectives.base import Objective
from orchestrator.steps.job import RanksOutOfMemoryError
from orchestrator.steps.step import EXTENDED
from orchestrator.store.cache import FileCache, view_tensors
from orchestrator.store.folder import Folder, StoredFile
from orchestrator.training import devices, hangs, interconnect
from orchestrator.training.checkpointing import CheckpointSaver, TrainState, restore, resume, start_fresh
from orchestrator.training.deepspeed_engine import DeepSpeedEngine
from orchestrator.training.devices import ProcessGroup
from orchestrator.training.estimates import planned_objective
from orchestrator.training.loop import DivergedError, TrainingLoop
from orchestrator.training.metrics import Line, MetricsLogger, reset_watchdog
from orchestrator.training.schedule import Schedule
from orchestrator.training.setup import RankSetup
from orchestrator.training.spikes import next_rollback
from orchestrator.training.status import Status, write_ranks
from orchestrator.training.stragglers import StragglerDetector

if TYPE_CHECKING:
    from orchestrator.training.supervisor import RankTask

_PROBE_TOKENS = 8


@dataclass
class Validation:
    engine: DeepSpeedEngine
    group: ProcessGroup
    loader: DataLoader
    statistics: StoredFile
    most_sequences: int
    predicts_pieces: bool

    def __call__(self, sequence_length: int) -> dict[str, float]:
        """The loss, beside that of guessing pieces by their frequency, which a model without context reaches."""
        pieces = view_tensors(self.statistics.read())
        surprise = -np.log((pieces["counts"] + 1) / (pieces["counts"] + 1).sum())
        own = np.zeros(4)
        with _evaluating(self.engine):
            for batch in self.loader.validation_micro_batches(sequence_length, self.most_sequences):
                labels = batch["labels"]
                own += (
                    self.engine(batch)["tokens"].item(),
                    surprise[labels].sum(),
                    len(labels),
                    pieces["bytes"][labels].sum(),
                )
        loss, unigram_loss, labelled, size = self.group.sum(own.tolist())
        if not labelled:
            return {}
        if not (size and self.predicts_pieces):
            return {"validation_loss": loss / labelled}
        return {
            "validation_loss": loss / labelled,
            "unigram_loss": unigram_loss / labelled,
            "bits_per_byte": loss / size / math.log(2),
        }


def probe(engine: DeepSpeedEngine, objective: Objective) -> bytes:
    """A short input and the live engine's logits for it. Under ZeRO 3 all ranks must take part."""
    ordinary = np.setdiff1d(np.arange(objective.vocabulary.size), objective.vocabulary.special)
    inputs = objective.probe(ordinary[mix(np.arange(_PROBE_TOKENS)) % np.uint64(len(ordinary))][None])
    with _evaluating(engine):
        logits = engine(inputs)["logits"]
    return safetensors.numpy.save({**inputs, "logits": logits.float().cpu().numpy()})


@contextmanager
def _evaluating(engine: DeepSpeedEngine) -> Iterator[None]:
    engine.learner.eval()
    with torch.no_grad():
        yield
    engine.learner.train()


# Loading libraries and a large checkpoint may take longer than any step is allowed to.
_LEAST_MINUTES_TO_START = 10


class Trainer:
    def __init__(self, assignment: RankTask) -> None:
        self.assignment, self.config = assignment, assignment.config
        self.tokenizer, self.tokens = assignment.needs["tokenizer"], assignment.needs["tokens"]
        self.train = train_settings(self.config)
        reset_watchdog(max(self.train.timeout_minutes, _LEAST_MINUTES_TO_START))
        self.group = ProcessGroup(60 * self.train.timeout_minutes)
        ranks = self.group.gather(hangs.own_process(self.group.rank))
        if self.group.rank == 0:
            write_ranks(assignment.output, assignment.attempt, ranks)
        self.nodes = [rank.node for rank in ranks]
        self.objective = planned_objective(self.config, assignment.needs)
        self.model_config = self.objective.spec.model_config
        self.status = Status(assignment.attempt)
        self.setup = RankSetup(self.objective, self.train, self.group, assignment.out_of_memory)
        self.estimates, self.layout = self.setup.estimates, self.setup.layout
        self.status.notes += self.setup.notes
        if len(set(self.nodes)) > 1:
            self.status.findings += interconnect.report(self.group, self.layout.device)
        self.engine = self.setup.build_engine()
        name = f"orchestrator-shards-{os.getuid()}-{assignment.output.name}"
        self.cache = FileCache(Path(tempfile.gettempdir(), name), int(self.train.cache_gb * 1e9))
        self.loader = self._loader(self.objective)
        self._phases_begun, self._phase_config = self.train.phases, self.model_config
        tokenizer = self.tokenizer.files["tokenizer.json"].checksum
        self._fresh = TrainState(self.train.optimizer, tokenizer, loss_scale=self.engine.loss_scale_state)

    def run(self) -> None:
        config, output, first = self.config, self.assignment.output, self.group.rank == 0
        state = self._load(self.status.notes.append)
        resumed_from = state.step or None
        schedule = Schedule.of(self.train, self.loader.epoch_tokens, state.origin)
        if state.origin and state.origin.step >= schedule.steps:
            spent = f"is at step {state.step} and {state.tokens:,} tokens"
            raise InputError(f"{spent}, so the budget, which counts from step 1, is spent", "train.continue_from")
        self.status.first_step, self.status.step, self.status.steps = state.step, state.step, schedule.steps
        if first:
            self._write_model_files()
        peaks: list[Any] = self.group.gather(devices.peak_flops(devices.name_of(self.layout.device)))
        peak = sum(peaks) if all(peaks) else None
        flops, stragglers = self.estimates.flops_per_token, self._straggler_detector()
        logger = MetricsLogger(config, output if first else None, self.status, flops, peak, stragglers)
        uploads, permanent = ProcessGroup(60 * self.train.timeout_minutes), self._permanent_checkpoints(schedule)
        saver = CheckpointSaver(self.engine, uploads, output, config.checkpoint, permanent, self.assignment.attempt)
        try:
            while True:
                loop = self._loop(state, schedule.steps, saver, logger)
                try:
                    finished = loop.run()
                    break
                except DivergedError as finding:
                    state = self._roll_back(loop, str(finding))
                    logger.rewind(state.step)
            if finished:
                logits, comparable = probe(self.engine, self.objective), self._comparable_scores(schedule)
                if first:
                    output.write(PROBE, logits)
                    self.status.summary = self._summary(state, schedule, resumed_from, logger.last_line) | comparable
        finally:
            logger.close()
        self.group.gather(None)
        self.cache.clear()

    def _straggler_detector(self) -> StragglerDetector | None:
        """None where all ranks share one machine's CPUs, and so none has hardware of its own to blame."""
        if len(set(self.nodes)) == 1 and (self.group.size == 1 or self.layout.device.type == "cpu"):
            return None
        return StragglerDetector(self.engine.learner, self.layout.device, self.group, self.nodes)

    def _loop(self, state: TrainState, steps: int, saver: CheckpointSaver, logger: MetricsLogger) -> TrainingLoop:
        schedule = Schedule(self.train, steps, state.origin, state.rollbacks)
        return TrainingLoop(
            train=self.train,
            checkpoint=self.config.checkpoint,
            seed=self.config.seed,
            schedule=schedule,
            objective=self.objective,
            loader=self.loader,
            engine=self.engine,
            group=self.group,
            saver=saver,
            metrics_logger=logger,
            validate=self._validation(self.loader),
            validate_every=schedule.validation_interval(self._validation_tokens),
            state=state,
            chance_loss=math.log(self.objective.vocabulary.size),
            second_loader=self._loader(self.objective),
            before_step=partial(self._enter_phase, schedule),
        )

    def _enter_phase(self, schedule: Schedule, state: TrainState, step: int) -> None:
        if any(phase.rope_theta for phase in self.train.phases):
            if (begun := schedule.phases_begun(step)) != self._phases_begun:
                self._phases_begun, self._phase_config = begun, self.objective.spec.config_after(begun)
                set_rotary_positions(self.engine.learner, self._phase_config)
            state.rope_parameters = self._phase_config.rope_parameters

    def _roll_back(self, loop: TrainingLoop, finding: str) -> TrainState:
        rollback = next_rollback(loop.state.history, loop.schedule, loop.state.step, finding)
        if rollback.tries > (most := self.train.max_rollbacks):
            tried = f", after {most} rollback{'s' * (most > 1)}" if most else ""
            remedy = "Lower it and pass --restart, or branch off with train.continue_from at a lower rate"
            raise InputError(f"{finding}{tried}. {remedy} or with skip_steps", "train.learning_rate")
        self.status.notes.append(str(rollback))
        reset_watchdog(max(self.train.timeout_minutes, _LEAST_MINUTES_TO_START))
        if self.group.rank == 0:
            catalog.remove_after(self.assignment.output, rollback.step)
        self.loader = self._loader(self.objective)  # The last one may still be making a batch.
        return replace(self._load(lambda note: None), rollbacks=[*loop.state.rollbacks, rollback])

    def _loader(self, objective: Objective) -> DataLoader:
        group, most = self.group, self.setup.memory_plan.micro_batch_tokens
        return DataLoader(self.config, objective, self.tokens, self.cache, group.rank, group.size, most)

    def _permanent_checkpoints(self, schedule: Schedule) -> dict[int, str]:
        every = self.config.evaluate and self.config.evaluate.every_steps
        reasons = {
            "milestone": self.config.checkpoint.milestones,
            "evaluated": range(every, schedule.steps, every) if every else (),
            "decay starts": [schedule.decay_start] if schedule.decay_start else (),
        }
        steps = {step for some in reasons.values() for step in some}
        return {step: ", ".join(reason for reason, some in reasons.items() if step in some) for step in steps}

    @property
    def _validation_tokens(self) -> int:
        length = self.train.sequence_length
        held_out = self.loader.validation_size(length) if self.objective.predicted_share else 0
        return length * min(held_out, self.train.validation_sequences)

    def _validation(self, loader: DataLoader) -> Callable[[int], dict[str, float]]:
        if not self.objective.predicted_share:
            return lambda length: {}
        statistics = self.tokens.files[STATISTICS]
        most = self.train.validation_sequences
        return Validation(self.engine, self.group, loader, statistics, most, self.objective.predicts_pieces)

    def _comparable_scores(self, schedule: Schedule) -> dict[str, float | None]:
        """The held-out loss on a task that is the same however this run was masked, by which studies compare runs."""
        loader = self._loader(self.objective.reference_objective())
        scores = self._validation(loader)(schedule.at(schedule.steps).sequence_length)
        return {
            "comparable_loss": scores.get("validation_loss"),
            "comparable_unigram_loss": scores.get("unigram_loss"),
            "validation_sequences": self.train.validation_sequences,
        }

    def _load(self, note: Callable[[str], None]) -> TrainState:
        """This training's own latest checkpoint, or else the one that it continues from, or else fresh weights."""
        if state := resume(self.engine, self.group, self.assignment.output, self._fresh, self.status.notes.append):
            return state
        if self.assignment.parent is None:
            start_fresh(self.engine, self.objective.spec.initial_weights(note), self._fresh)
            return deepcopy(self._fresh)
        parent, is_same_run = Folder(self.assignment.parent.url), self.assignment.parent.name == EXTENDED
        state = restore(self.engine, self.group, parent, self._fresh)
        phases, spec = self.train.phases, self.objective.spec
        own = [getattr(spec.config_after(phases[:count]), "rope_parameters", None) for count in range(len(phases) + 1)]
        if state.rope_parameters and state.rope_parameters not in own:
            remedy = f"Set model.config.rope_parameters to {state.rope_parameters}"
            raise InputError(f"was trained with other rotary positions. {remedy}", "train.continue_from")
        return replace(state, rope_parameters=None).branched(catalog.training_of(parent), keeps_rate=is_same_run)

    def _write_model_files(self) -> None:
        self.model_config.dtype = "float32"
        files = self.objective.spec.tokenizer_files() | self.objective.model_files()
        for name, content in (files | {"config.json": self.model_config.to_json_string().encode()}).items():
            self.assignment.output.write(f"{MODEL_FILES}/{name}", content)

    def _summary(self, state: TrainState, schedule: Schedule, resumed_from: int | None, last_line: Line) -> Line:
        return {
            "steps": state.step,
            "tokens": state.tokens,
            "architecture": self.objective.spec.architecture.kind,
            "objective": self.objective.kind,
            "pretrained": bool(self.config.model.pretrained),
            "parameters": self.estimates.parameters,
            "flops": self.estimates.flops(schedule),
            "epoch_tokens": self.loader.epoch_tokens,
            "resumed_from": resumed_from,
            "branched_at": state.origin.step if state.origin else None,
            "decay_start": schedule.decay_start,
            "best_step": state.best_step,
            "non_finite_steps": state.non_finite_steps,
            "rollbacks": [asdict(rollback) for rollback in state.rollbacks],
            "spikes": state.spikes,
            "workers": self.group.size,
            "device": devices.name_of(self.layout.device),
            "zero_stage": self.layout.zero_stage,
            "micro_batch_size": self.setup.memory_plan.micro_batch_tokens // self.estimates.longest,
            "precision": self.layout.precision,
            "compiled": self.setup.compiles,
            **{key: last_line.get(key) for key in ("loss", "validation_loss", "unigram_loss", "bits_per_byte")},
        }


def run_rank(assignment: RankTask) -> None:
    gc.freeze()  # DeepSpeed collects garbage a dozen times as it starts, and need not search the libraries for it.
    try:
        Trainer(assignment).run()
    except (MemoryError, RuntimeError) as error:
        if not devices.is_out_of_memory(error):
            raise
        raise RanksOutOfMemoryError(f"{type(error).__name__}: {error}".splitlines()[0].rstrip(":. ")) from None
    finally:
        faulthandler.cancel_dump_traceback_later()
