"""A report as its files. The page has no script and loads nothing, and all text in it is escaped."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jinja2
import numpy as np

from orchestrator.export.model_card import (
    class_table,
    config_text,
    model_card,
    profile_table,
    show,
    tables_of,
    title_of,
)
from orchestrator.store.filesystem import redacted
from orchestrator.store.folder import to_json

LEFT, RIGHT, TOP, BOTTOM = 46, 386, 10, 190

Points = Iterable[Sequence[float | None]]
Chart = dict[str, Any] | None


class Axis:
    def __init__(self, values: Iterable[float], start: float, end: float, logarithmic: bool = False) -> None:
        self._warp = math.log10 if logarithmic else float
        warped = [self._warp(value) for value in values]
        margin = 0.04 * (max(warped) - min(warped)) or 0.05 * abs(warped[0]) or 1
        self._low, self._high, self._start, self._end = min(warped) - margin, max(warped) + margin, start, end
        rough = (self._high - self._low) / 7
        step = next(step for size in (1, 2, 5, 10) if (step := size * 10 ** math.floor(math.log10(rough))) >= rough)
        marks = [step * count for count in range(math.ceil(self._low / step), math.floor(self._high / step) + 1)]
        marks = [float(f"{10**mark:.2g}") for mark in marks] if logarithmic else marks
        self.ticks = [(self(mark), _short(mark)) for mark in marks]

    def __call__(self, value: float) -> float:
        share = (self._warp(value) - self._low) / (self._high - self._low)
        return round(self._start + share * (self._end - self._start), 1)


def line_chart(
    series: Iterable[tuple[str, Points]], logarithmic: bool = False, marked: tuple[float, float] | None = None
) -> Chart:
    """Series of one name share a colour. None where there is nothing to draw."""
    known = [(name, [(x, y) for x, y in points if x is not None and y is not None]) for name, points in series]
    if not (known := [(name, points) for name, points in known if points]):
        return None
    across = Axis((x for _, points in known for x, _ in points), LEFT, RIGHT, logarithmic)
    up = Axis((y for _, points in known for _, y in points), BOTTOM, TOP)
    names = list(dict.fromkeys(name for name, _ in known))
    lines = [(names.index(name), [(across(x), up(y)) for x, y in points]) for name, points in known]
    return {
        "x": across.ticks,
        "y": up.ticks,
        "names": names,
        "lines": lines,
        "marked": marked and (across(marked[0]), up(marked[1])),
    }


def effect_axis(effects: Sequence[Mapping[str, Any]]) -> Axis:
    """In percent of the width, with zero on it."""
    ends = [effect[key] for effect in effects for key in ("low", "mean", "high") if effect[key] is not None]
    return Axis([0, *ends], 0, 100)


def columns(lines: Sequence[Mapping[str, Any]], across: str, names: Mapping[str, str]) -> Chart:
    return line_chart((name, [(line[across], line[key]) for line in lines]) for name, key in names.items())


def against_compute(report: Mapping[str, Any]) -> Iterator[tuple[str, Chart, Any]]:
    """Each chart with its title and its best checkpoint."""
    rows = report["checkpoint_scores"]

    def column(lines: Sequence[Mapping[str, Any]], key: str) -> Points:
        return [(line["flops"], line[key]) for line in lines]

    tasks: dict[str, Any] = {}
    for row in rows:
        for name, task in row["tasks"].items():
            if task["score"] is not None:
                tasks.setdefault(name, []).append((row["flops"], task["score"]))
    charts = {
        "score": [*[("all tasks", column(rows, "average"))] * (len(tasks) > 1), *tasks.items()],
        "bits_per_byte": [("tasks", column(rows, "bits_per_byte"))],
        "validation_loss": [("validation", column(report["curves"], "validation_loss"))],
    }
    for key, series in charts.items():
        best = report["best"][key]
        marked = (best["flops"], best["value"]) if best and best["flops"] else None
        yield f"{key.replace('_', ' ').capitalize()} against compute", line_chart(series, marked=marked), best


def training_losses(runs: Sequence[Mapping[str, Any]]) -> Chart:
    return line_chart((", ".join(run["levels"].values()), run["losses"]) for run in runs)


def fitted(curve: Mapping[str, Any]) -> Chart:
    span = max(size for size, _ in curve["points"]) / curve["smallest"]
    ratios = [span ** (step / 40) for step in range(41)]
    line = [
        (curve["smallest"] * ratio, curve["limit"] + curve["scale"] * ratio ** -curve["exponent"]) for ratio in ratios
    ]
    return line_chart([("fit", line), *(("runs", [point]) for point in curve["points"])], logarithmic=True)


_MOST_CONFUSED = 20


def confusion_matrix(breakdown: Mapping[str, Any]) -> dict[str, Any] | None:
    """Of the commonest classes, with a row for each right answer. None where no class was ever taken for another."""
    if not any(None not in pair and pair[0] != pair[1] for *pair, _ in breakdown["confusion"]):
        return None
    classes = [one["class"] for one in breakdown["classes"]]
    names = [*classes[:_MOST_CONFUSED], "(others)", "(none)"]
    place = {name: min(at, len(names) - 2) for at, name in enumerate(classes)} | {None: len(names) - 1}
    counts = np.zeros((len(names), len(names)), int)
    for gold, predicted, count in breakdown["confusion"]:
        counts[place[gold], place[predicted]] += count
    used = np.flatnonzero(counts.sum(0) + counts.sum(1))
    return {"names": [names[at] for at in used], "rows": counts[used][:, used].tolist()}


def _short(value: float) -> str:
    for unit, size in (("Z", 1e21), ("E", 1e18), ("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if abs(value) >= size:
            return f"{value / size:.4g}{unit}"
    return f"{value:.4g}"


def effect_name(effect: Mapping[str, Any]) -> str:
    changes = zip(effect["factors"], effect["levels"], effect["against"], strict=True)
    return " × ".join(f"{factor} {level} against {first}" for factor, level, first in changes)


def interval(estimate: Mapping[str, Any], signed: bool = False) -> str:
    """With enough digits to tell the ends apart."""
    width = 0 if estimate["low"] is None else estimate["high"] - estimate["low"]
    style = f"{'+' * signed}.{min(max(3, 1 - math.floor(math.log10(width))), 8) if width else 3}f"
    ends = "" if estimate["low"] is None else f" ({estimate['low']:{style}} to {estimate['high']:{style}})"
    return f"{estimate['mean']:{style}}{ends}"


FORMAT = 1
PAGE = "report.html"
MODEL_CARD = "model-card.md"
"""The export's card with the scores. Not README.md, which `report --output .` would overwrite."""


def report_files(report: Mapping[str, Any]) -> dict[str, bytes]:
    report = redacted({"format": FORMAT, **report})
    card = {MODEL_CARD: model_card(report).encode()} if report.get("export") else {}
    return {"report.json": to_json(report), PAGE: render(report["kind"], report=report), **card}


def render(template: str, **values: Any) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("orchestrator.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["show"] = show
    charts = (columns, effect_axis, fitted, training_losses, against_compute)
    helpers = (
        *charts,
        class_table,
        profile_table,
        confusion_matrix,
        effect_name,
        interval,
        tables_of,
        title_of,
        config_text,
    )
    environment.globals.update({helper.__name__: helper for helper in helpers}, LEFT=LEFT, RIGHT=RIGHT)
    page = environment.get_template(f"{template}.html").render(**values)
    return page.replace("\0", "\ufffd").encode(errors="replace")
