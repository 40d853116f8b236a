"""A run's facts as they may be published: without the user's paths, hosts and text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from orchestrator.config.json_schema import json_schema
from orchestrator.config.pretrained import is_hub_name
from orchestrator.store.filesystem import is_local

WITHHELD = "(withheld)"
_MODELS = ("pretrained", "teacher", "baseline", "augment_with")
_PUBLIC = ("name", "languages", "commoncrawl")


def for_publishing(facts: Mapping[str, Any]) -> dict[str, Any]:
    public = _without_places(dict(facts))
    for index, source in enumerate((public["corpus"] or {}).get("sources", ())):
        source["name"] = source["name"] or f"source-{index}"
        source["origin"] = source["origin"] if source["kind"] == "commoncrawl" else None
    config = _without_text(public["config"], "")
    if shape := public["config"].get("model", {}).get("config"):
        config["model"]["config"] = shape
    return public | {"config": config}


def _without_places(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_places(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_without_places(inner) for inner in value]
    return WITHHELD if isinstance(value, str) and (value.startswith("/") or not is_local(value)) else value


def _without_text(value: Any, key: str) -> Any:
    """Only text that is known to be public stays, so a setting that is added later leaks nothing."""
    if isinstance(value, dict):
        return {name: _without_text(inner, name) for name, inner in value.items()}
    if isinstance(value, list):
        return [_without_text(inner, key) for inner in value]
    if not isinstance(value, str) or key in _PUBLIC or value in _choices() or (key in _MODELS and is_hub_name(value)):
        return value
    return WITHHELD


@cache
def _choices() -> frozenset[Any]:
    """The values that the config's own schema offers, such as `unigram`."""

    def offered(schema: Any) -> Iterator[Any]:
        if isinstance(schema, dict):
            yield from schema.get("enum", [schema["const"]] if "const" in schema else ())
        for inner in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
            yield from offered(inner)

    return frozenset(offered(json_schema()))
