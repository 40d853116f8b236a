"""Where a model goes wrong on a test set: by class, which classes it confuses, and its most confident errors."""

from __future__ import annotations

import heapq
import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from orchestrator.evaluation.examples import Decision, Example
from orchestrator.steps.step import Result, check_format

BREAKDOWN, BREAKDOWN_FORMAT = "breakdown.json", 1
_ERRORS, _CHARACTERS = 10, 400


def break_down(examples: Sequence[Example], decisions: Sequence[Sequence[Decision]], by_class: bool) -> dict[str, Any]:
    flat = [(example, one) for example, own in zip(examples, decisions, strict=True) for one in own]
    pairs = Counter((one.gold, one.predicted) for _, one in flat if by_class)
    worst = heapq.nlargest(_ERRORS, (pair for pair in flat if pair[1].is_wrong), lambda pair: pair[1].confidence)
    return {
        "classes": _classes(pairs),
        "confusion": [[*pair, count] for pair, count in pairs.items()],
        "errors": [
            {name: value[:_CHARACTERS] if isinstance(value, str) else value for name, value in one._asdict().items()}
            | {"line": example.location.line, "text": " ".join(example.texts)[:_CHARACTERS]}
            for example, one in worst
        ],
    }


def _classes(pairs: Counter[tuple[str | None, str | None]]) -> list[dict[str, Any]]:
    """The commonest first."""
    gold, predicted = Counter[Any](), Counter[Any]()
    for (wanted, found), count in pairs.items():
        gold[wanted] += count
        predicted[found] += count
    return [
        {
            "class": name,
            "precision": pairs[name, name] / max(predicted[name], 1),
            "recall": pairs[name, name] / max(gold[name], 1),
            "f1": 2 * pairs[name, name] / (gold[name] + predicted[name]),
            "support": gold[name],
        }
        for name in sorted({*gold, *predicted} - {None}, key=lambda name: (-gold[name], name))
    ]


def read_breakdown(result: Result) -> dict[str, dict[str, Any]]:
    """A trial's by test set, or the `evaluate` stage's by task. It is empty for a step of an earlier version."""
    if BREAKDOWN not in result.files:
        return {}
    stored = json.loads(result.files[BREAKDOWN].read())
    check_format(result.files[BREAKDOWN].url, stored["format"], BREAKDOWN_FORMAT)
    return stored["tests"]
