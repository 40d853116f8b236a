"""A run's facts as tables of text, for the model card and the report alike."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from orchestrator.config.pretrained import is_hub_name

_TITLES = {
    "dedup": "Deduplication",
    "documents_in": "Documents read",
    "documents_out": "Documents kept",
    "flops": "FLOPs",
    "loss": "Training loss",
    "non_finite_steps": "Skipped steps",
    "optimizer": "Optimiser",
    "pretrained": "Taken from",
    "seconds": "Seconds of training",
    "unigram_loss": "Unigram loss on the same tokens",
    "vocab_size": "Vocabulary size",
    "zero_stage": "ZeRO stage",
}
_SHOWN_APART = ("sources", "dropped", "languages")


class Table(NamedTuple):
    title: str
    header: tuple[str, ...]
    """Empty for a table of names and values."""
    rows: list[tuple[str, ...]]
    note: str = ""


def show(value: Any) -> str:
    match value:
        case None:
            return "–"
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"
        case list():
            return ", ".join(map(show, value)) or "none"
        case dict():
            return ", ".join(f"{key} {show(inner)}" for key, inner in value.items() if inner is not None)
    return str(value)


def tables_of(facts: Mapping[str, Any]) -> list[Table]:
    return [table for table in _tables(facts) if table.rows]


def _tables(facts: Mapping[str, Any]) -> Iterator[Table]:
    yield _scores(facts)
    for part in ("losses", "model", "objective", "optimiser", "compute", "tokenizer", "corpus"):
        rows: list[tuple[str, ...]] = [
            (_TITLES.get(key, key.replace("_", " ").capitalize()), show(value))
            for key, value in (facts.get(part) or {}).items()
            if value is not None and key not in _SHOWN_APART and (value != [] or part == "corpus")
        ]
        yield Table(part.capitalize(), (), rows)
    corpus, measured = facts["corpus"] or {}, (facts["tokenizer"] or {}).get("languages") or {}
    yield Table(
        "Sources",
        ("Source", "Documents read", "Kept", "Bytes read", "Kept", "Weight"),
        [
            (
                _source(source),
                *(show(source[key]) for key in ("documents_in", "documents", "bytes_in", "bytes", "weight")),
            )
            for source in corpus.get("sources", ())
        ],
    )
    yield Table(
        "Languages",
        ("Language", "Documents", "Pieces per word", "Unknown pieces"),
        [(name, show(count), *_fit(measured.get(name))) for name, count in (corpus.get("languages") or {}).items()],
    )
    yield Table("Reasons", ("Setting", "Why"), list(facts["reasons"].items()))
    yield Table("Versions", (), [(name, show(version)) for name, version in (facts["versions"] or {}).items()])


def _source(source: Mapping[str, Any]) -> str:
    origin = source["kind"] if source["origin"] in (True, None) else f"{source['kind']} {show(source['origin'])}"
    return f"{source['name']}: {origin}" if source["name"] else origin


def _fit(figures: Mapping[str, float] | None) -> tuple[str, str]:
    return (f"{figures['pieces_per_word']:.2f}", f"{figures['unknown_rate']:.2%}") if figures else ("–", "–")


def _scores(facts: Mapping[str, Any]) -> Table:
    scores = facts["scores"] or {"model": {"tasks": {}}, "baseline": None}
    baseline, rows = scores["baseline"], list[tuple[str, ...]]()
    for task, entry in scores["model"]["tasks"].items():
        for metric, ours in entry["metrics"].items():
            theirs = baseline and baseline["tasks"][task]["metrics"].get(metric)
            beside = (_score(theirs), f"{ours['mean'] - theirs['mean']:+.3f}") if theirs else ("–", "–")
            rows.append((task, metric, _score(ours), *(beside if baseline else ())))
    if not baseline:
        return Table("Scores", ("Task", "Metric", "This model"), rows)
    header = ("Task", "Metric", "This model", "Baseline", "Difference")
    return Table("Scores", header, rows, f"The baseline is {facts['baseline']}.")


def _score(score: Mapping[str, Any]) -> str:
    margin = f" ± {score['interval'][1] - score['mean']:.3f}" if score["interval"] else ""
    return f"{score['mean']:.3f}{margin}"


def title_of(facts: Mapping[str, Any]) -> str:
    model = facts["model"]
    if not model:
        return "A corpus"
    if model["pretrained"]:
        name = model["pretrained"]["source"]
        name = name if is_hub_name(name) else f"A pretrained {model['architecture'] or 'model'}"
        return f"{name}{', trained further' if 'train' in facts['stages'] else ''}"
    return f"{model['architecture']}, size {model['size']}"
