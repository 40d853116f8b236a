"""Saving a rank's share of the engine in the background, and filling the engine when training starts."""

from __future__ import annotations

import bisect
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from pydantic import TypeAdapter

from orchestrator.checkpoints import catalog
from orchestrator.checkpoints.reader import WEIGHTS, Checkpoint, faults_of, state_of
from orchestrator.checkpoints.upload import Slice, Snapshot, commit
from orchestrator.config.training import CheckpointConfig
from orchestrator.errors import DamagedError, InputError
from orchestrator.store.folder import Folder
from orchestrator.training.deepspeed_engine import DeepSpeedEngine
from orchestrator.training.devices import ProcessGroup
from orchestrator.training.metrics import read_metrics
from orchestrator.training.schedule import Origin, Rates, Rollback
from orchestrator.training.spikes import LossHistory

logger = logging.getLogger(__name__)


@dataclass
class TrainState:
    """All that a checkpoint holds besides tensors. Dropout and the data's order follow from the step and the seed."""

    optimizer: str
    tokenizer: str
    """A checksum of the tokenizer, without which the weights mean nothing."""
    step: int = 0
    tokens: int = 0
    """Tokens trained on so far. With `skipped_tokens`, the position in the data."""
    skipped_tokens: int = 0
    rates: Rates | None = None
    """Those of the last step."""
    updates: int = 0
    """Steps that were not skipped, which is the optimiser's own count."""
    non_finite_steps: int = 0
    non_finite_in_a_row: int = 0
    diverged_in_a_row: int = 0
    first_loss: float | None = None
    """What a later loss is compared with, to tell whether training has diverged."""
    loss_scale: dict[str, float] = field(default_factory=dict)
    origin: Origin | None = None
    history: LossHistory = field(default_factory=LossHistory)
    rollbacks: list[Rollback] = field(default_factory=list)
    spikes: list[str] = field(default_factory=list)
    """Those that were not rolled back."""
    best_step: int | None = None
    best_loss: float | None = None
    """The lowest validation loss."""
    rope_parameters: dict[str, Any] | None = None
    """Those that these weights were trained with, where a phase changes them."""

    def branched(self, training: Folder, keeps_rate: bool) -> TrainState:
        """For a training that goes on from this state of `training`, on a schedule and perhaps data of its own."""
        if (rates := self.rates) is None:  # A checkpoint of format 1.
            logged = [0.0, *(line["learning_rate"] for line in read_metrics(training) if line["step"] <= self.step)]
            rates = Rates(logged[-1], logged[-1])
        shares = [1.0, *(rollback.rate_share for rollback in self.rollbacks if rollback.step < self.step)]
        share = shares[-1] * (self.origin.rate_share if self.origin else 1) if keeps_rate else 1.0
        origin = Origin(self.step, self.tokens, self.skipped_tokens, rates, share)
        return replace(
            self, origin=origin, history=LossHistory(), rollbacks=[], spikes=[], best_step=None, best_loss=None
        )


def read_state(checkpoint: Checkpoint) -> TrainState:
    return TypeAdapter(TrainState).validate_python(checkpoint.state)


def start_fresh(engine: DeepSpeedEngine, initial_weight: Callable[[str], torch.Tensor], fresh: TrainState) -> None:
    def read(part: Slice) -> torch.Tensor | None:
        return initial_weight(part.name).view(-1)[part.start : part.stop] if part.group == WEIGHTS else None

    engine.load(read, updates=0, loss_scale=fresh.loss_scale)
    engine.publish()


def restore(engine: DeepSpeedEngine, group: ProcessGroup, folder: Folder, fresh: TrainState) -> TrainState:
    """Loads a checkpoint. If any rank finds its share damaged or unfit, all ranks raise."""
    fault: Exception | None = None
    try:
        checkpoint = Checkpoint(folder)
        state = read_state(checkpoint)
        for name in ("optimizer", "tokenizer"):
            if getattr(state, name) != getattr(fresh, name):
                raise InputError(f"{folder.url} was trained with another {name}", "train.continue_from")
        if (stored := checkpoint.shapes(WEIGHTS)) != engine.shapes:
            name, _ = min(stored.items() ^ engine.shapes.items())
            raise InputError(f"{folder.url} holds another model: {name} differs", "train.continue_from")
        engine.load(
            lambda part: torch.from_numpy(checkpoint.read(part.group, part.name, part.start, part.stop)),
            state.updates,
            state.loss_scale,
        )
    except (DamagedError, InputError) as error:
        fault = error
    for found in group.gather(fault):
        if found:
            raise found
    engine.publish()
    return state


def resume(
    engine: DeepSpeedEngine, group: ProcessGroup, training: Folder, fresh: TrainState, note: Callable[[str], None]
) -> TrainState | None:
    """Loads the latest checkpoint that is whole, if there is one."""
    steps = []
    if group.rank == 0:
        catalog.remove_uncommitted(training)
        steps = catalog.list_steps(training)
    steps = group.gather(steps)[0]
    for passed_over, step in enumerate(reversed(steps)):
        folder = catalog.checkpoint_folder(training, step)
        try:
            state = restore(engine, group, folder, fresh)
        except DamagedError as error:
            # To a node that lacks the mount, every file is missing. The first rank has just listed them.
            if not group.gather(group.rank == 0 and bool(faults_of(folder)))[0]:
                raise InputError(f"not every worker can read it: {error}", "store") from None
            note(f"{error}. Going back to before step {step}")
            continue
        for damaged in steps[len(steps) - passed_over :] if group.rank == 0 else ():
            catalog.set_aside(training, damaged)
        return state
    if steps:
        faults = "; ".join(faults_of(catalog.checkpoint_folder(training, steps[-1])))
        raise DamagedError(f"no checkpoint is whole: {faults}. To train from the start, remove {training.url}")
    return None


class CheckpointSaver:
    """Training pauses only to copy this rank's slices to host memory. At most one save is in flight."""

    def __init__(
        self,
        engine: DeepSpeedEngine,
        group: ProcessGroup,
        training: Folder,
        settings: CheckpointConfig,
        permanent: Mapping[int, str],
        label: str,
    ) -> None:
        """`permanent` has the steps that are saved and kept for good, each with the reason.

        `group` is the saver's alone, and `label` is unique to this start of the ranks.
        """
        self._engine, self._group, self._training, self._settings = engine, group, training, settings
        self._permanent, self._label = permanent, f"{label}-{group.rank:04d}"
        self._snapshot = Snapshot([part for part, _ in engine.owned()])
        self._uploader = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._in_flight: Future[None] | None = None

    def is_due(self, state: TrainState) -> bool:
        is_best = self._settings.keep_best and state.step == state.best_step
        return is_best or state.step % self._settings.every_steps == 0 or state.step in self._permanent

    def save(self, state: TrainState, good_step: int, before_commit: Callable[[], None]) -> None:
        """A checkpoint from which a rollback can reach `good_step` stays."""
        self.wait()
        views = [view for _, view in self._engine.owned()]
        in_doubt = state.non_finite_in_a_row and good_step < state.step
        if in_doubt and self._group.sum([not all(view.isfinite().all() for view in views)])[0]:
            return  # The loop is about to give these weights up.
        for index, offset, target in self._snapshot.targets():
            torch.from_numpy(target).copy_(views[index][offset : offset + len(target)])
        stored = replace(deepcopy(state), loss_scale=self._engine.loss_scale_state)
        self._in_flight = self._uploader.submit(self._upload, stored, good_step, before_commit)

    def wait(self) -> None:
        if self._in_flight:
            self._in_flight.result()

    def check(self) -> None:
        """Raises what the save in flight has failed with, so that training never runs on without checkpoints."""
        if self._in_flight and self._in_flight.done():
            self.wait()

    def _upload(self, state: TrainState, good_step: int, before_commit: Callable[[], None]) -> None:
        folder = catalog.checkpoint_folder(self._training, state.step)
        # With no second checkpoint to fall back on, the new one is proven before the old one goes.
        share = self._snapshot.upload(folder, self._label, read_back=self._settings.keep == 1)
        if shares := self._group.gather_on_first(share):
            before_commit()
            if reason := self._permanent.get(state.step):
                catalog.keep_for_good(self._training, state.step, reason)
            commit(folder, shares, asdict(state))
            logger.info("saved %s", folder.url)
            catalog.retain(self._training, self._settings.keep, {*self._permanent, *self._needed(state, good_step)})

    def _needed(self, state: TrainState, good_step: int) -> list[int | None]:
        """The checkpoint that a rollback would load, the one that will take over from it, and the best up to each."""
        steps = catalog.list_steps(self._training)
        at = bisect.bisect_right(steps, good_step)
        fallbacks = [step for step in steps[max(at - 1, 0) : at + 1] if step != state.step and good_step < state.step]
        if not self._settings.keep_best:
            return [*fallbacks]
        earlier = (state_of(catalog.checkpoint_folder(self._training, step)).get("best_step") for step in fallbacks)
        return [*fallbacks, *earlier, state.best_step]
