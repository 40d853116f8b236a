"""Arguments that commands share, and how they print numbers, foreign text and their result."""

from __future__ import annotations

import json
from typing import Annotated, Any

import typer

from orchestrator.store.filesystem import redacted, without_secrets


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} PB"


def amount(count: float, unit: str) -> str:
    if unit == "bytes":
        return size(count)
    return f"{count:,.0f} {unit}" if count >= 10 or count == int(count) else f"{count:.2g} {unit}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes:02d} min" if hours else f"{minutes} min {rest:02d} s" if minutes else f"{rest} s"


def printable(text: str) -> str:
    """Text from a web page must not be able to send the terminal commands."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


ConfigArgument = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file, a URL or a shipped config's name.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Sets a dotted key, such as train.steps=100.")
]
RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="The run's address: <store>/runs/<name>.")]
Until = Annotated[str | None, typer.Option(metavar="STAGE", help="Stop after this stage.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON value, and nothing else, to standard output.")]


def show(result: Any, text: str, as_json: bool) -> None:
    print(json.dumps(redacted(result), indent=1) if as_json else without_secrets(text))
