"""Which checkpoints a training folder holds, and which of them stay."""

from __future__ import annotations

import re
from collections.abc import Collection

from orchestrator.errors import InputError
from orchestrator.steps.step import MANIFEST
from orchestrator.store.folder import Folder

MODEL_FILES = "model"
"""The folder, beside the checkpoints, with all that transformers needs apart from weights: config and tokenizer."""
PROBE = "probe.safetensors"
"""A short input and the logits that the engine gave for it after the last step."""

_MILESTONE, _SET_ASIDE = "milestone", "damaged-manifest.json"
_NAME = re.compile(r"step-(\d+)")


def checkpoint_folder(training: Folder, step: int) -> Folder:
    return training / f"checkpoints/step-{step:08d}"


def _begun_steps(training: Folder) -> list[int]:
    return sorted(int(match[1]) for name in (training / "checkpoints").subfolders() if (match := _NAME.fullmatch(name)))


def training_of(checkpoint: Folder) -> Folder:
    return checkpoint.parent.parent


def list_steps(training: Folder) -> list[int]:
    """The steps whose checkpoints were committed, oldest first."""
    return [step for step in _begun_steps(training) if checkpoint_folder(training, step).exists(MANIFEST)]


def require_committed(checkpoint: Folder, key: str) -> None:
    """`key` is the setting that names its step."""
    if not checkpoint.exists(MANIFEST):
        raise InputError(f"is no checkpoint of that run, which has kept {list_steps(training_of(checkpoint))}", key)


def keep_for_good(training: Folder, step: int, reason: str) -> None:
    """Marked in the store, so that it also binds a later config that has no such reason."""
    checkpoint_folder(training, step).write(_MILESTONE, reason.encode())


def reason_to_keep(training: Folder, step: int) -> str | None:
    try:
        return checkpoint_folder(training, step).read(_MILESTONE).decode(errors="replace") or "milestone"
    except FileNotFoundError:
        return None


def set_aside(training: Folder, step: int) -> None:
    """Takes a damaged checkpoint off the list, so that its step can be saved anew. Its files are not deleted."""
    folder = checkpoint_folder(training, step)
    folder.write(_SET_ASIDE, folder.read(MANIFEST))
    folder.remove(MANIFEST)


def remove_uncommitted(training: Folder) -> None:
    """Clears away what a save that was cut off left behind. No save may be in flight."""
    training.abort_uploads()
    for step in set(_begun_steps(training)) - set(list_steps(training)):
        if not checkpoint_folder(training, step).exists(_SET_ASIDE):
            _remove(training, step)


def retain(training: Folder, keep: int, wanted: Collection[int | None]) -> None:
    for step in list_steps(training)[:-keep]:
        if step not in wanted and not checkpoint_folder(training, step).exists(_MILESTONE):
            _remove(training, step)


def remove_after(training: Folder, last: int) -> None:
    """The latest first, so that a crash leaves what an earlier moment of the training had."""
    for step in reversed(list_steps(training)):
        if step > last:
            _remove(training, step)


def _remove(training: Folder, step: int) -> None:
    folder = checkpoint_folder(training, step)
    folder.remove(MANIFEST)  # First, so that a crash leaves an uncommitted checkpoint and not a damaged one.
    folder.remove("")
