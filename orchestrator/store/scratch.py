"""Stored files in a local folder, for libraries that take only a path."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from orchestrator.store.folder import StoredFile


@contextmanager
def downloaded(files: Mapping[str, StoredFile], with_weights: bool = True) -> Iterator[str]:
    """A temporary folder that holds a checked copy of each file under its name."""
    with tempfile.TemporaryDirectory(prefix="orchestrator-") as scratch:
        for name, file in files.items():
            if with_weights or not name.endswith(".safetensors"):
                file.download(Path(scratch, name))
        yield scratch
