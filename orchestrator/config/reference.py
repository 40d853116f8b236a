"""Generates docs/config-keys.md and the JSON Schema for editors: `make reference`.

It takes whatever the loader does, and so is looser than a finished `Config`: any key may be inherited, or be `null`.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from orchestrator import registry
from orchestrator.config.corpus import Source
from orchestrator.config.schema import Config
from orchestrator.config.section import Choice, How, Section

SOURCE_CONFIGS = {name: registry.find("source", name) for name in registry.BUILT_IN["source"]}

# Editors read YAML's core schema, in which `1_000` is text.
_SPELT_NUMBER = {"type": "string", "pattern": r"^[-+]?[0-9][0-9_.]*([eE][-+]?[0-9]+)?$"}
_SCALAR = {"type": ["string", "number", "boolean"]}


class _ForEditors(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def int_schema(self, schema: Any) -> dict[str, Any]:
        return {"anyOf": [super().int_schema(schema), _SPELT_NUMBER]}

    def float_schema(self, schema: Any) -> dict[str, Any]:
        return {"anyOf": [super().float_schema(schema), _SPELT_NUMBER]}

    def str_schema(self, schema: Any) -> dict[str, Any]:
        return {"type": ["string", "number"]}

    def function_before_schema(self, schema: Any) -> dict[str, Any]:
        """These validators spell out short forms, such as one path for a list of them."""
        inner = super().function_before_schema(schema)
        is_for_every_field = getattr(schema["function"]["function"], "__name__", "") == "_read_scalar"
        return inner if is_for_every_field or "properties" in inner else {"anyOf": [inner, _SCALAR]}

    def model_schema(self, schema: Any) -> dict[str, Any]:
        if schema["cls"] is Source:  # A validator chooses among its subclasses.
            kinds = (TypeAdapter(kind).core_schema for kind in SOURCE_CONFIGS.values())
            return {"anyOf": [self.generate_inner(kind) for kind in kinds]}
        section, found = schema["cls"], super().model_schema(schema)
        found.pop("required", None)
        for name, field in found["properties"].items():
            notes = {key: field.pop(key) for key in ("description", "default") if key in field}
            found["properties"][name] = {"anyOf": [field, {"type": "null"}], **notes}
        if issubclass(section, Choice):
            return {"anyOf": [found, {"enum": list(section.model_fields)}]}
        validators = section.__pydantic_decorators__.model_validators.values()
        return {"anyOf": [found, _SCALAR]} if any(one.info.mode == "before" for one in validators) else found


def json_schema() -> dict[str, Any]:
    schema = Config.model_json_schema(schema_generator=_ForEditors)
    schema["properties"]["extends"] = {"type": "string", "description": "A file or a shipped config to start from."}
    return {"$schema": _ForEditors.schema_dialect, **schema}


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
        shared = Source.model_fields if section in SOURCE_CONFIGS.values() else {}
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
    Path(sys.argv[1], "config-keys.md").write_text(reference(), "utf-8")
    schema = json.dumps(json_schema(), ensure_ascii=False, separators=(",", ":"))
    Path(sys.argv[1], "config.schema.json").write_text(f"{schema}\n", "utf-8")
