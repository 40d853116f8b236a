"""`orchestrator recipes`: the table of the published models' choices, one recipe, or where two differ."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from orchestrator.cli.options import Json, show
from orchestrator.cli.words import printable

if TYPE_CHECKING:
    from orchestrator.config.schema import Config

Names = Annotated[
    list[str] | None, typer.Argument(metavar="[NAME [NAME]]", help="Recipes, or config files of your own.")
]


def recipes(names: Names = None, as_json: Json = False) -> None:
    """List the recipes' choices. With one name, show that recipe; with two, where they differ."""
    from orchestrator.config import recipes as shipped
    from orchestrator.config.loading import load
    from orchestrator.errors import InputError

    if not names:
        rows = [{"name": name, **_summary(config)} for name, config in shipped.recipes().items()]
        show(rows, _table([list(rows[0]), *(list(row.values()) for row in rows)]), as_json)
    elif len(names) == 1:
        config = load(names[0])
        about, choices = config.published.model_dump() if config.published else {}, shipped.choices_of(config)
        notes = [f"{key}: {line}" for key, value in about.items() for line in _lines(value)]
        settings = _table([[key, value] for key, value in choices.items() if value not in (None, [], {})])
        show({"published": about, "choices": choices}, "\n".join([*map(printable, notes), "", settings]), as_json)
    elif len(names) == 2:
        found = shipped.differences(*map(load, names))
        text = _table([["", *names], *([key, *values] for key, values in found.items())])
        result = {key: dict(zip(names, values, strict=True)) for key, values in found.items()}
        show(result, text if found else "They make the same choices.", as_json)
    else:
        raise InputError(f"recipes compares two names, and was given {len(names)}")


def _summary(config: Config) -> dict[str, str]:
    model, tokenizer, objective = config.model, config.tokenizer, config.objective
    kind = config.objective_kind or "mlm"
    return {
        "language": ",".join(config.corpus.languages if config.corpus else []) or "any",
        "model": model.pretrained or f"{model.architecture} {model.size}",
        "tokenizer": f"{tokenizer.kind} {tokenizer.vocab_size}{' uncased' * tokenizer.lowercase}" if tokenizer else "-",
        "objective": kind,
        "masking": f"{objective.masking} {objective.unit}" if config.masks_tokens else "-",
        "sentence_task": objective.sentence_task if config.masks_tokens else "-",
        "input_format": objective.format,
    }


def _lines(value: Any) -> list[str]:
    if isinstance(value, dict):
        return [", ".join(f"{name} {score:g}" for name, score in value.items())] if value else []
    return value if isinstance(value, list) else [f"{value:,}" if isinstance(value, int) else value] if value else []


def _table(rows: Sequence[Sequence[Any]]) -> str:
    cells = [[printable(cell if isinstance(cell, str) else _spell(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _spell(value: Any) -> str:
    return "-" if value is None else json.dumps(value, ensure_ascii=False).replace('"', "")
