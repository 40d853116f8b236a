"""Which checkpoints a training folder holds, and which of them stay."""

from __future__ import annotations

import re
from collections.abc import Collection

from orchestrator.steps.result import MANIFEST
from orchestrator.store.folder import Folder

MODEL_FILES = "model"
"""The folder, beside the checkpoints, with all that transformers needs apart from weights: config and tokenizer."""
PROBE = "probe.safetensors"
"""A short input and the logits that the engine gave for it after the last step."""

_NAME = re.compile(r"step-(\d+)")


def checkpoint_folder(training: Folder, step: int) -> Folder:
    return training / f"checkpoints/step-{step:08d}"


def _begun_steps(training: Folder) -> list[int]:
    return sorted(int(match[1]) for name in (training / "checkpoints").subfolders() if (match := _NAME.fullmatch(name)))


def list_steps(training: Folder) -> list[int]:
    """The steps whose checkpoints were committed, oldest first."""
    return [step for step in _begun_steps(training) if checkpoint_folder(training, step).exists(MANIFEST)]


def remove(training: Folder, step: int) -> None:
    folder = checkpoint_folder(training, step)
    folder.remove(MANIFEST)  # First, so that a crash leaves an uncommitted checkpoint and not a damaged one.
    folder.remove("")


def remove_uncommitted(training: Folder) -> None:
    """Clears away what a save that was cut off left behind. No save may be in flight."""
    training.abort_uploads()
    for step in set(_begun_steps(training)) - set(list_steps(training)):
        remove(training, step)


def retain(training: Folder, keep: int, milestones: Collection[int]) -> None:
    for step in list_steps(training)[:-keep]:
        if step not in milestones:
            remove(training, step)
