"""Writes docs/config-keys.md from the schema: `python -m orchestrator.config.reference`."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from orchestrator.config.schema import Config
from orchestrator.config.section import How, Section
from orchestrator.config.sources import SOURCE_CONFIGS, SourceConfig

_INTRODUCTION = """# Config keys

This page is generated from the schema by `make reference`. [config.md](config.md) explains the file as a whole.
A key marked † is in no fingerprint: changing it builds nothing again, unless it names a file with other content.
"""


def _parts(annotation: Any) -> Iterator[Any]:
    yield annotation
    if get_origin(annotation) is not Literal:
        for argument in get_args(annotation):
            yield from _parts(argument)


def _sections(field: FieldInfo) -> list[type[Section]]:
    return [part for part in _parts(field.annotation) if isinstance(part, type) and issubclass(part, Section)]


def _row(name: str, field: FieldInfo) -> str:
    choices = [
        str(choice) for part in _parts(field.annotation) if get_origin(part) is Literal for choice in get_args(part)
    ]
    meaning = " ".join((field.description or "").split()).replace("|", "\\|")
    if len(choices) > 1:
        meaning += f" One of `{'`, `'.join(choices)}`."
    default = "required" if field.is_required() else field.get_default(call_default_factory=True)
    if default is None or isinstance(default, Section):
        default = ""
    elif not field.is_required():
        default = f"`{json.dumps(default, default=str, ensure_ascii=False).replace(chr(34), '')}`"
    return f"| `{field.alias or name}`{' †' * (How in field.metadata)} | {default} | {meaning} |"


def _keys_of_sections() -> dict[type[Section], str]:
    """Each section once, under the shortest key that leads to it."""
    keys: dict[type[Section], str] = {Config: ""}
    waiting: list[type[Section]] = [Config]
    for section in waiting:
        for name, field in section.model_fields.items():
            key = f"{keys[section]}.{field.alias or name}".lstrip(".")
            found = dict.fromkeys(_sections(field), key)
            if key == "corpus.sources":
                found |= {kind: f"{key} with `{marker}`" for marker, kind in SOURCE_CONFIGS.items()}
            waiting += [inner for inner in found if inner not in keys]
            keys = found | keys
    return keys


def reference() -> str:
    order = ["", *Config.model_fields]
    tables = [_INTRODUCTION]
    for section, key in sorted(
        _keys_of_sections().items(), key=lambda pair: (order.index(pair[1].split(".")[0]), pair[1])
    ):
        shared = SourceConfig.model_fields if section in SOURCE_CONFIGS.values() else {}
        rows = [
            _row(name, field)
            for name, field in section.model_fields.items()
            if field.description and name not in shared
        ]
        if rows:
            tables.append(
                "\n".join([f"## {key or 'Top level'}\n", "| Key | Default | Meaning |", "|---|---|---|", *rows, ""])
            )
    return "\n".join(tables)


if __name__ == "__main__":
    print(reference(), end="")
