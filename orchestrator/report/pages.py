"""A report as its files. The page has no script and loads nothing, and all text in it is escaped."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jinja2

from orchestrator.export.card import config_text, model_card
from orchestrator.export.tables import show, tables_of, title_of
from orchestrator.report import charts, words
from orchestrator.store.filesystem import redacted
from orchestrator.store.folder import to_json

FORMAT = 1
PAGE = "report.html"
MODEL_CARD = "model-card.md"
"""The export's card with the scores. Not README.md, which `report --output .` would overwrite."""


def report_files(report: Mapping[str, Any]) -> dict[str, bytes]:
    report = redacted({"format": FORMAT, **report})
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("orchestrator.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["show"] = show
    environment.globals.update(
        charts=charts, words=words, tables_of=tables_of, title_of=title_of, config_text=config_text
    )
    page = environment.get_template(f"{report['kind']}.html").render(report=report)
    card = {MODEL_CARD: model_card(report).encode()} if report.get("export") else {}
    return {"report.json": to_json(report), PAGE: page.replace("\0", "\ufffd").encode(errors="replace"), **card}
