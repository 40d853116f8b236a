"""`orchestrator preview`: what cleaning would do to a sample, as a page and a few lines."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Any

import typer

import orchestrator
from orchestrator.cli.output import ConfigArgument, Json, Overrides, duration, printable, show, size, table
from orchestrator.errors import InputError
from orchestrator.store.filesystem import redacted
from orchestrator.store.folder import Folder

PAGE = "preview.html"
_SHOWN_RULES = 8

Output = Annotated[Path | None, typer.Option(metavar="DIR", help="Where to put the page. By default, beside the run.")]


def preview(config: ConfigArgument, overrides: Overrides = None, output: Output = None, as_json: Json = False) -> None:
    """Clean a sample, and write a page of what each rule drops and what the whole corpus will take."""
    settings = orchestrator.load(config, overrides)

    from orchestrator.pipeline.planning import blaming
    from orchestrator.preview import findings
    from orchestrator.report.pages import render

    with blaming(settings):
        found = redacted(findings.preview(settings))
    assert settings.corpus
    expected = _expected(found, settings.corpus.workers or os.cpu_count() or 1)
    target = Folder(str(output.absolute()) if output else settings.run_url)
    try:
        target.write(PAGE, render("preview", report=found, expected=expected))
    except OSError as error:
        raise InputError(f"{target.url} cannot be written: {error.strerror}. Name another with --output") from None
    rules = [(printable(rule["rule"]), f"{rule['dropped']:,}") for rule in found["rules"] if rule["dropped"]]
    lines = [
        f"Expected, from a sample of {found['sampled']:,} documents",
        *table(expected, "  "),
        *(["\nDropped most", *table(rules[:_SHOWN_RULES], "  ", figures=True)] if rules else []),
        *(f"Note: {printable(note)}" for note in found["notes"]),
        f"\nPage: {target.url_of(PAGE)}",
    ]
    show({"page": target.url_of(PAGE), **found}, "\n".join(lines), as_json)


def _expected(found: dict[str, Any], workers: int) -> list[tuple[str, str]]:
    seconds, storage = found["core_seconds"], found["storage"]
    parts = f"raw text {size(storage['text'])}, corpus {size(storage['corpus'])}, tokens {size(storage['tokens'])}"
    tokens = float(f"{found['tokens']:.2g}")
    return [
        ("Documents", f"{found['documents_out']:,} of {found['documents_in']:,}"),
        ("Text", size(found["bytes_out"])),
        ("Tokens", f"about {tokens:,.0f}"),
        ("Time", f"{duration(seconds)} for the corpus on one core, {duration(seconds / workers)} on {workers} cores"),
        ("Storage", f"{size(sum(storage.values()))}: {parts}"),
    ]
