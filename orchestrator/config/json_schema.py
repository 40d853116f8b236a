"""Writes the JSON Schema by which editors complete and check a config: `python -m orchestrator.config.json_schema`.

It takes whatever the loader does, and so is looser than a finished `Config`: any key may be inherited, or be `null`.
"""

from __future__ import annotations

import json
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from orchestrator.config.choice import Choice
from orchestrator.config.schema import Config
from orchestrator.config.sources import SOURCE_CONFIGS, SourceConfig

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
        if schema["cls"] is SourceConfig:  # A validator chooses among its subclasses.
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


if __name__ == "__main__":
    print(json.dumps(json_schema(), ensure_ascii=False, separators=(",", ":")))
