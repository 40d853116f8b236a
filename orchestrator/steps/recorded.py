"""Finds what a manifest says of a model's folder, for readers that are given only the folder."""

from __future__ import annotations

from orchestrator.steps.result import MANIFEST, locate_files
from orchestrator.store.folder import Folder, StoredFile

_INNER = "model"
"""A trial and a training keep their model's files in this folder."""


def recorded_files(url: str) -> dict[str, StoredFile]:
    """The files of the folder by name, or none where it is neither a finished step nor the `model/` of one."""
    url = url.rstrip("/")
    parent, _, name = url.rpartition("/")
    folder, prefix = (Folder(parent), f"{_INNER}/") if name == _INNER and _is_step(parent) else (Folder(url), "")
    if not _is_step(folder.url):
        return {}
    files = locate_files(folder, folder.read_json(MANIFEST)["files"])
    return {name.removeprefix(prefix): file for name, file in files.items() if name.startswith(prefix)}


def _is_step(url: str) -> bool:
    manifest = Folder(url).read_json(MANIFEST)
    return isinstance(manifest, dict) and "fingerprint" in manifest
