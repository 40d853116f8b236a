"""A fine-tuning's checkpoint, in its trial's `work/`. Every rank has all weights, so it is one file for any number."""

from __future__ import annotations

import logging
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

import safetensors.torch
from pydantic import TypeAdapter
from torch import Tensor

from orchestrator.errors import DamagedError
from orchestrator.steps.step import check_format, describe_files, locate_files
from orchestrator.store.folder import Folder, disk_of, downloaded
from orchestrator.training.checkpointing import TrainState
from orchestrator.training.loop import Group
from orchestrator.training.single_device import NoCheckpoints

_STATE, _FORMAT = "state.json", 1

logger = logging.getLogger(__name__)


class Stateful(Protocol):
    def state(self) -> tuple[dict[str, Tensor], Any]:
        """Its tensors, and the rest as JSON."""

    def load(self, tensors: dict[str, Tensor], rest: Any) -> None: ...


class TrialCheckpoints(NoCheckpoints):
    """The loop's saver. It keeps the latest checkpoint."""

    def __init__(self, folder: Folder, parts: dict[str, Stateful], group: Group, steps: int) -> None:
        self._folder, self._parts, self._group, self._steps = folder, parts, group, steps
        self._latest: list[str] = []

    def restore(self, fresh: TrainState) -> TrainState:
        """Starts again if any rank finds the checkpoint damaged."""
        try:
            stored, tensors = self._read()
        except DamagedError as error:
            logger.warning("%s; the fine-tuning starts again", error)
            stored, tensors = None, {}
        if self._group.sum([stored is None])[0]:
            return fresh
        for prefix, part in self._parts.items():
            own = {
                name.removeprefix(f"{prefix}/"): one for name, one in tensors.items() if name.startswith(f"{prefix}/")
            }
            part.load(own, stored["parts"][prefix])
        self._latest = list(stored["files"])
        return TypeAdapter(TrainState).validate_python(stored["state"])

    def _read(self) -> tuple[Any, dict[str, Tensor]]:
        if (stored := self._folder.read_json(_STATE)) is None:
            return None, {}
        check_format(self._folder.url_of(_STATE), stored["format"], _FORMAT)
        with downloaded(locate_files(self._folder, stored["files"])) as scratch:
            return stored, safetensors.torch.load_file(Path(scratch, *stored["files"]))

    def save(self, state: TrainState, good_step: int, before_commit: Callable[[], None]) -> None:
        # A training that has ended before its first checkpoint is cheaper to repeat than to save.
        if self._group.rank or (state.step == self._steps and not self._latest):
            return
        states, name = {prefix: part.state() for prefix, part in self._parts.items()}, f"step-{state.step}.safetensors"
        tensors = {
            f"{prefix}/{key}": one.detach().cpu().contiguous()
            for prefix, (own, _) in states.items()
            for key, one in own.items()
        }
        with tempfile.TemporaryDirectory(prefix="orchestrator-checkpoint-") as scratch, disk_of(scratch):
            safetensors.torch.save_file(tensors, Path(scratch, name))
            with Path(scratch, name).open("rb") as saved, self._folder.writing(name) as copy:
                shutil.copyfileobj(saved, copy, 1 << 20)
        files, parts = (
            describe_files({name: self._folder.written[name]}),
            {key: rest for key, (_, rest) in states.items()},
        )
        self._folder.write_json(_STATE, {"format": _FORMAT, "state": asdict(state), "parts": parts, "files": files})
        for earlier in self._latest:
            self._folder.remove(earlier)
        self._latest = [name]
