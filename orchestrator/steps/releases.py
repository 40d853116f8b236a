"""The versions of libraries, for the record."""

from __future__ import annotations

from importlib import metadata


def release_of(distribution: str) -> str:
    """Never fails: a Ray job may run this package from its working directory, where nothing has installed it."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"
