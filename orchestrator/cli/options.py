"""Arguments that several commands share, and how they print a result."""

from __future__ import annotations

import json
from typing import Annotated, Any

import typer

from orchestrator.store.filesystem import redacted, without_secrets

ConfigArgument = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file, a URL or a shipped config's name.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Sets a dotted key, such as train.steps=100.")
]
RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="The run's address: <store>/runs/<name>.")]
Until = Annotated[str | None, typer.Option(metavar="STAGE", help="Stop after this stage.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON value, and nothing else, to standard output.")]


def show(result: Any, text: str, as_json: bool) -> None:
    print(json.dumps(redacted(result), indent=1) if as_json else without_secrets(text))
