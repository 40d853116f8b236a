"""Finds a named field in a record, as users name it: in any letter case, and with dots for nesting."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any

MISSING: Any = object()


def match_name(wanted: str, names: Collection[str]) -> str | None:
    """The name that is spelt as `wanted`, or else the only one that differs from it just in case and outer spaces."""
    if wanted in names:
        return wanted
    alike = {name for name in names if name.strip().casefold() == wanted.casefold()}
    return alike.pop() if len(alike) == 1 else None


def find_field(value: Any, path: str) -> Any:
    """The value at `path`, or MISSING. `a.b` reaches into a mapping, or into each mapping of a list."""
    if value is None:
        return None
    if isinstance(value, list):
        found = [find_field(entry, path) for entry in value]
        return MISSING if any(entry is MISSING for entry in found) else found
    if not isinstance(value, Mapping):
        return MISSING
    if (name := match_name(path, value)) is not None:
        return value[name]
    for dot in (at for at, character in enumerate(path) if character == "."):
        if (name := match_name(path[:dot], value)) is not None:
            return find_field(value[name], path[dot + 1 :])
    return MISSING


def pick(record: Mapping[str, Any], paths: Iterable[str]) -> dict[str, str | None]:
    """Those of `paths` that the record has, as strings."""
    values = ((path, find_field(record, path)) for path in paths)
    return {path: as_string(value) for path, value in values if value is not MISSING}


def as_string(value: Any) -> str | None:
    """Numbers, lists and mappings are written as JSON."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, bool | int | float | list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=as_string)
    return str(value)  # Dates and decimals, from Parquet.
