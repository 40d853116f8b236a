"""What each rank does from start to end: set up, load, run the loop, and leave what the export needs."""

from __future__ import annotations

import faulthandler
import gc
import math
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from orchestrator.checkpoints.catalog import MODEL_FILES, PROBE
from orchestrator.errors import InputError
from orchestrator.models.building import empty_model
from orchestrator.models.cpu import speed_up_dropout
from orchestrator.models.predictor import has_segments
from orchestrator.models.recomputing import layers_of, models_in, recompute_activations
from orchestrator.store.cache import FileCache
from orchestrator.store.folder import Folder
from orchestrator.tokenization.conversion import files_for_model
from orchestrator.tokenization.encoding import STATISTICS
from orchestrator.training import devices
from orchestrator.training.assignment import Assignment
from orchestrator.training.engine import Engine, Layout
from orchestrator.training.estimates import Estimates
from orchestrator.training.feed import Feed
from orchestrator.training.group import Group
from orchestrator.training.journal import Journal, expect_progress
from orchestrator.training.loop import Loop
from orchestrator.training.mailbox import Status
from orchestrator.training.planned import planned_objective
from orchestrator.training.state import Saver, State, restore, resume, start_fresh
from orchestrator.training.steps import settings_of
from orchestrator.training.timeline import Timeline
from orchestrator.training.validation import Validation, probe

# Loading libraries and a large checkpoint may take longer than any step is allowed to.
_LEAST_MINUTES_TO_START = 10


class Rank:
    def __init__(self, assignment: Assignment) -> None:
        self.assignment, self.config = assignment, assignment.config
        self.tokenizer, self.tokens = assignment.needs["tokenizer"], assignment.needs["tokens"]
        self.train = settings_of(self.config)
        expect_progress(max(self.train.timeout_minutes, _LEAST_MINUTES_TO_START))
        self.group = Group(60 * self.train.timeout_minutes)
        self.objective = planned_objective(self.config, assignment.needs)
        self.model_config = self.objective.model_config
        self.estimates = Estimates(self.objective, self.train)
        self.layout = self._agree_on_layout()
        devices.tune_allocator(self.layout.device, self.layout.zero_stage)
        self.engine = Engine(self._make_learner, self.train, self.layout)
        self.engine.learner.train()
        name = f"orchestrator-shards-{os.getuid()}-{assignment.output.url.rpartition('/')[2]}"
        self.cache = FileCache(Path(tempfile.gettempdir(), name), int(self.train.cache_gb * 1e9))
        self.feed = Feed(self.config, self.objective, self.tokens, self.cache, self.group.rank, self.group.size)
        self.timeline = Timeline.of(self.train, self.feed.epoch_tokens)
        self.status = Status(assignment.attempt, steps=self.timeline.steps)

    def run(self) -> None:
        config, output, first = self.config, self.assignment.output, self.group.rank == 0
        state, resumed_from = self._load()
        self.status.first_step = self.status.step = state.step
        if first:
            self._write_model_files()
        (peak,) = self.group.sum([devices.matmul_rate(self.layout.device, devices.DTYPES[self.layout.precision])])
        journal = Journal(
            config,
            output if first else None,
            self.status,
            lambda stretch: stretch.tokens_per_step * self.estimates.flops_per_token(stretch.sequence_length) / peak,
        )
        uploads = Group(60 * self.train.timeout_minutes)
        loop = Loop(
            train=self.train,
            checkpoint=config.checkpoint,
            seed=config.seed,
            timeline=self.timeline,
            objective=self.objective,
            feed=self.feed,
            engine=self.engine,
            group=self.group,
            saver=Saver(self.engine, uploads, output, config.checkpoint, self.assignment.attempt),
            journal=journal,
            validate=self._validation(self.feed),
            state=state,
            chance_loss=math.log(self.objective.vocabulary.size),
        )
        try:
            if loop.run():
                logits, comparable = probe(self.engine, self.objective), self._comparable_scores()
                if first:
                    output.write(PROBE, logits)
                    self.status.summary = self._summary(state, resumed_from, journal.last_line) | comparable
        finally:
            journal.close()
        self.group.gather(None)
        self.cache.clear()

    def _validation(self, feed: Feed) -> Callable[[int], dict[str, float]]:
        if not self.objective.predicted_share:
            return lambda length: {}
        statistics = self.tokens.files[STATISTICS]
        most = self.train.validation_sequences
        return Validation(self.engine, self.group, feed, statistics, most, self.objective.predicts_pieces)

    def _comparable_scores(self) -> dict[str, float | None]:
        """The held-out loss on a task that is the same however this run was masked, by which studies compare runs."""
        feed = Feed(self.config, self.objective.yardstick(), self.tokens, self.cache, self.group.rank, self.group.size)
        scores = self._validation(feed)(self.timeline.at(self.timeline.steps).sequence_length)
        return {
            "comparable_loss": scores.get("validation_loss"),
            "comparable_unigram_loss": scores.get("unigram_loss"),
            "validation_sequences": self.train.validation_sequences,
        }

    def _agree_on_layout(self) -> Layout:
        device = devices.own_device()
        devices.prepare(device)
        stated = self.train.device_memory_gb
        memory = stated * 1e9 if stated else devices.memory_bytes(device, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        fast_bf16, memories = zip(*self.group.gather((devices.has_fast_bf16(device), memory)), strict=True)
        precision: str = self.train.precision
        if precision == "auto":
            precision = "bf16" if all(fast_bf16) else "fp32"
        return Layout(
            device, self.estimates.choose_stage(self.group.size, precision, device.type, min(memories)), precision
        )

    def _make_learner(self) -> nn.Module:
        learner = self.objective.learner(empty_model(self.model_config))
        for model in models_in(learner):
            if self.train.activation_checkpointing:
                recompute_activations(model)
            if self.train.compile:
                # Layer by layer: they share one compilation, and ZeRO's hooks stay outside it.
                for layer in layers_of(model):
                    layer.forward = torch.compile(layer.forward)
            elif self.layout.device.type == "cpu":
                speed_up_dropout(model)
        return learner

    def _load(self) -> tuple[State, int | None]:
        """This training's own latest checkpoint, or else the one that it continues from, or else fresh weights."""
        fresh = State(self.train.optimizer, tokenizer=self.tokenizer.files["tokenizer.json"].checksum)
        if state := resume(self.engine, self.group, self.assignment.output, fresh, self.status.notes.append):
            return state, state.step
        if self.assignment.parent is None:
            start_fresh(self.engine, self.objective.initial_weights(self.status.notes.append))
            return fresh, None
        state = restore(self.engine, self.group, Folder(self.assignment.parent), fresh)
        if state.step >= self.timeline.steps:
            message = (
                f"is at step {state.step}, and the budget, which counts from step 1, ends at {self.timeline.steps}"
            )
            raise InputError(message, "train.continue_from")
        return state, state.step

    def _write_model_files(self) -> None:
        files = {name: file.read() for name, file in self.tokenizer.files.items()}
        architecture = self.objective.architecture
        longest = architecture.longest_input(self.model_config) or self.train.longest_sequence
        segments = self.objective.reads_pairs and has_segments(self.model_config)
        files = files_for_model(files, architecture.causal, longest, segments)
        self.model_config.dtype = "float32"
        files |= self.objective.model_files()
        for name, content in (files | {"config.json": self.model_config.to_json_string().encode()}).items():
            self.assignment.output.write(f"{MODEL_FILES}/{name}", content)

    def _summary(self, state: State, resumed_from: int | None, last_line: dict[str, Any]) -> dict[str, Any]:
        return {
            "steps": state.step,
            "tokens": state.tokens,
            "architecture": self.objective.architecture_name,
            "objective": self.objective.kind,
            "pretrained": bool(self.config.model.pretrained),
            "parameters": self.estimates.parameters,
            "flops": self.estimates.flops(self.timeline),
            "resumed_from": resumed_from,
            "non_finite_steps": state.non_finite_steps,
            "workers": self.group.size,
            "device": devices.name_of(self.layout.device),
            "zero_stage": self.layout.zero_stage,
            "precision": self.layout.precision,
            **{key: last_line.get(key) for key in ("loss", "validation_loss", "unigram_loss", "bits_per_byte")},
        }


def run_rank(assignment: Assignment) -> None:
    gc.freeze()  # DeepSpeed collects garbage a dozen times as it starts, and need not search the libraries for it.
    try:
        Rank(assignment).run()
    finally:
        faulthandler.cancel_dump_traceback_later()
