"""The table of scores that a run with `evaluate` ends with."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


def describe_scores(details: dict[str, Any], store: str) -> Iterator[str]:
    model, baseline, difference = details["model"], details["baseline"], details["difference"]
    rows = [["", "", "model", "baseline", "difference"]] if baseline else []
    for task, entry in model["tasks"].items():
        for number, (name, value) in enumerate(entry["metrics"].items()):
            row = ["" if number else task, name + " *" * (name in entry["counted"]), _with_interval(value)]
            if baseline and name in (changes := difference["tasks"][task]["metrics"]):
                row += [_with_interval(baseline["tasks"][task]["metrics"][name]), _figure(changes[name], "+")]
            rows.append(row)
    if model["average"] is not None:
        rows.append(["average", "of *", _figure(model["average"])])
        if baseline and difference["average"] is not None:
            rows[-1] += [_figure(baseline["average"]), _figure(difference["average"], "+")]
    widths = [max(len(row[at]) for row in rows if at < len(row)) for at in range(max(map(len, rows)))]
    yield "\nScores"
    for row in rows:
        yield f"  {'  '.join(cell.ljust(width) for cell, width in zip(row, widths, strict=False))}".rstrip()
    tasks = {task: entry for task, entry in model["tasks"].items() if "kind" in entry}
    for task, entry in tasks.items():
        if entry["cut"]:
            yield f"  {task}: {entry['cut']:,} of {entry['examples']:,} test examples were cut to fit `max_length`"
        if constant := entry.get("constant_trials"):
            seeds = f", with {constant} of {len(entry['trials'])} seeds" * (len(entry["trials"]) > 1)
            yield f"  {task}: the model gave one and the same answer throughout{seeds}, so it has not learnt the task"
    if tuned := {task: entry["fine_tuned"] for task, entry in tasks.items() if entry["fine_tuned"]}:
        yield "\nFine-tuned models"
        for task, path in tuned.items():
            limit = " (transformers has no class for its head: use `predict`)" * (tasks[task].get("checked") == "ids")
            yield f"  {task}: {store.rstrip('/')}/{path}{limit}"


def _figure(value: float, sign: str = "") -> str:
    return format(value, f"{sign}.4f" if abs(value) < 10 else f"{sign}.2f" if abs(value) < 1e6 else f"{sign}.3g")


def _with_interval(value: dict[str, Any]) -> str:
    margin = f" ± {_figure(value['interval'][1] - value['mean'])}" if value["interval"] else ""
    return _figure(value["mean"]) + margin
