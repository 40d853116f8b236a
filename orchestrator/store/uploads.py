"""Copies of users' files in the store, for clusters that cannot see the originals.

An object store would identify a copy by its ETag. An upload's manifest keeps the originals' digests, so that a run on a
cluster has the same fingerprints as one on the machine that the files came from.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from orchestrator.errors import InputError
from orchestrator.store.folder import Folder, checksum, to_json

FILES, MANIFEST = "files", "upload.json"
_FORMAT = 1
_UPLOADED = re.compile(rf"(.*?/uploads/[0-9a-f]{{32}})/{FILES}/(.+)", re.DOTALL)


def describe(store: str, files: Mapping[str, tuple[int, str]]) -> tuple[Folder, dict[str, Any]]:
    """The folder for files with these sizes and digests by name, and the manifest to write there last."""
    entries = {name: {"size": size, "digest": digest} for name, (size, digest) in sorted(files.items())}
    return Folder(store) / f"uploads/{checksum(to_json(entries))}", {"format": _FORMAT, "files": entries}


def is_upload(url: str) -> bool:
    return _UPLOADED.fullmatch(url) is not None


def original_digest(url: str, size: int | None) -> str | None:
    """None for a file that is no upload, or no longer has the size that was uploaded."""
    match = _UPLOADED.fullmatch(url)
    try:
        entry = _entries(match[1]).get(match[2]) if match else None
    except FileNotFoundError:
        return None
    return entry["digest"] if entry and entry["size"] == size else None


@lru_cache(maxsize=32)
def _entries(folder: str) -> dict[str, Any]:
    manifest = Folder(folder).read_json(MANIFEST)
    if manifest is None:
        raise FileNotFoundError(folder)  # Raised, so that it is not cached.
    if manifest["format"] > _FORMAT:
        raise InputError(f"{folder} was uploaded by a later release: upgrade orchestrator")
    return manifest["files"]
