"""Generates the reference of config keys and the JSON Schema for editors, from the schema and the registry."""

from __future__ import annotations

import inspect
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from orchestrator import registry
from orchestrator.config import scaling
from orchestrator.config.schema import Config
from orchestrator.config.section import Choice, Component, How, Section

_INTRODUCTION = f"""# Config keys

`orchestrator reference` generates this page. [config.md](config.md) explains the file as a whole, and
[clusters.md](clusters.md) the profile that `--cluster` names, whose keys come last.
A key marked † is in no fingerprint: changing it builds nothing again, unless it names a file with other content.
These also take [`auto`](efficiency.md#what-auto-stands-for): `{"`, `".join(scaling.KEYS)}`.
"""
_KEY_OF_GROUP = {
    "source": "corpus.sources",
    "filter": "corpus.filters",
    "tokenizer": "tokenizer",
    "architecture": "model.architecture",
    "objective": "objective",
    "optimizer": "train.optimizer",
    "task": "evaluate.tasks",
    "launcher": "profile",
}

# Editors read YAML's core schema, in which `1_000` is text.
_SPELT_NUMBER = {"type": "string", "pattern": r"^[-+]?[0-9][0-9_.]*([eE][-+]?[0-9]+)?$"}
_SCALAR = {"type": ["string", "number", "boolean"]}
_ADDRESS = {"type": "string", "pattern": ":"}


def reference() -> str:
    """Markdown. It has the components of installed plugins too, and those that this process has loaded by address."""
    parts, shown = [_INTRODUCTION, *_table("## Top level", Config.fields_by_key())], set[type]()
    for name, field in Config.model_fields.items():
        parts += _describe_sections(field, name, shown)
        for group in (group for group, key in _KEY_OF_GROUP.items() if key.partition(".")[0] == name):
            parts += _describe_group(group, shown)
    return "\n".join([*parts, *_describe_group("launcher", shown)])


def json_schema() -> dict[str, Any]:
    """It takes whatever the loader does, so any key may be inherited, or be `null`."""
    schema = Config.model_json_schema(schema_generator=_ForEditors)
    schema["properties"]["extends"] = {"type": "string", "description": "A file or a shipped config to start from."}
    return {"$schema": _ForEditors.schema_dialect, **schema}


def sections_in(field: FieldInfo) -> list[type[Section]]:
    return [part for part in _parts(field.annotation) if isinstance(part, type) and issubclass(part, Section)]


def _describe_sections(field: FieldInfo, key: str, shown: set[type], kinds: str = "") -> Iterator[str]:
    """Each section once, under the first key that leads to it. `kinds` ends its title."""
    for section in sections_in(field):
        if section not in shown and not issubclass(section, Component):
            shown.add(section)
            yield from _table(f"## {key}{kinds}", section.fields_by_key())
            for name, inner in section.fields_by_key().items():
                yield from _describe_sections(inner, f"{key}.{name}", shown, kinds)


def _describe_group(group: str, shown: set[type]) -> Iterator[str]:
    """The kinds, and then each key once, under the kinds that have it."""
    key, components = _KEY_OF_GROUP[group], registry.components(group)
    rows = [f"| `{name}` | {_one_line(inspect.getdoc(component))} |" for name, component in components.items()]
    yield "\n".join([f"## {key}\n", "| Name | Is |", "|---|---|", *rows, ""])
    users: dict[tuple[Any, ...], list[str]] = defaultdict(list)
    for kind, component in components.items():
        for name, field in component.fields_by_key().items():
            users[name, _row(name, field), *sections_in(field)].append(kind)
    tables: dict[tuple[str, ...], dict[str, FieldInfo]] = defaultdict(dict)
    for (name, *_), kinds in users.items():
        if name != "kind":
            tables[tuple(kinds)][name] = components[kinds[0]].fields_by_key()[name]
    for having, fields in sorted(tables.items(), key=lambda table: len(table[0]) < len(components)):
        title = "every kind" if len(having) == len(components) else ", ".join(f"`{kind}`" for kind in having)
        yield from _table(f"### {key}: {title}", fields)
        for name, field in fields.items():
            yield from _describe_sections(field, f"{key}.{name}", shown, f": {title}" * (group == "launcher"))


def _table(title: str, fields: dict[str, FieldInfo]) -> list[str]:
    rows = [_row(name, field) for name, field in fields.items() if field.description]
    return ["\n".join([f"{title}\n", "| Key | Default | Meaning |", "|---|---|---|", *rows, ""])] if rows else []


def _row(name: str, field: FieldInfo) -> str:
    choices = [
        str(choice) for part in _parts(field.annotation) if get_origin(part) is Literal for choice in get_args(part)
    ]
    meaning = _one_line(field.description) + (f" One of `{'`, `'.join(choices)}`." if len(choices) > 1 else "")
    default = "required" if field.is_required() else field.get_default(call_default_factory=True)
    if default is None or isinstance(default, Section):
        default = ""
    elif not field.is_required():
        default = f"`{json.dumps(default, default=str, ensure_ascii=False).replace(chr(34), '')}`"
    return f"| `{name}`{' †' * (How in field.metadata)} | {default} | {meaning} |"


def _one_line(text: str | None) -> str:
    return " ".join((text or "").partition("\n\n")[0].split()).replace("|", "\\|")


def _parts(annotation: Any) -> Iterator[Any]:
    yield annotation
    if get_origin(annotation) is not Literal:
        for argument in get_args(annotation):
            yield from _parts(argument)


def _takes_auto(section: type[Section], name: str) -> bool:
    holders = [key.partition(".")[0] for key in scaling.KEYS if key.partition(".")[2] == name]
    return any(issubclass(section, tuple(sections_in(Config.model_fields[holder]))) for holder in holders)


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
        """These validators expand short forms, such as one path for a list of them."""
        inner = super().function_before_schema(schema)
        takes_no_scalar = getattr(schema["function"]["function"], "__name__", "") in ("_read_scalar", "_choose_filter")
        return inner if takes_no_scalar or "properties" in inner else {"anyOf": [inner, _SCALAR]}

    def model_schema(self, schema: Any) -> dict[str, Any]:
        section = schema["cls"]
        if "group" in vars(section):
            return self._any_component(section.group)
        found = super().model_schema(schema)
        found.pop("required", None)
        for name, field in found["properties"].items():
            notes = {key: field.pop(key) for key in ("description", "default") if key in field}
            auto = [{"const": scaling.AUTO}] * _takes_auto(section, name)
            found["properties"][name] = {"anyOf": [field, *auto, {"type": "null"}], **notes}
        if issubclass(section, Choice):
            return {"anyOf": [found, {"enum": list(section.model_fields)}]}
        validators = section.__pydantic_decorators__.model_validators.values()
        return {"anyOf": [found, _SCALAR]} if any(one.info.mode == "before" for one in validators) else found

    def _any_component(self, group: str) -> dict[str, Any]:
        kinds = {
            name: self.generate_inner(TypeAdapter(component).core_schema)
            for name, component in registry.components(group).items()
        }
        if group != "filter":
            return {"anyOf": [*kinds.values(), {"properties": {"kind": _ADDRESS}, "required": ["kind"]}]}
        settings = {name: {"anyOf": [kind, {"type": "null"}]} for name, kind in kinds.items()}
        named = {
            "type": "object",
            "properties": settings,
            "patternProperties": {":": {}},
            "additionalProperties": False,
        }
        return {"anyOf": [{"enum": list(kinds)}, _ADDRESS, named]}
