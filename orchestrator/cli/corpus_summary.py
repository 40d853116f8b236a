"""What cleaning did to the corpus, as a run prints it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from orchestrator.cli.words import printable, size


def describe_corpus(corpus: dict[str, Any]) -> Iterator[str]:
    by_rule: Counter[str] = Counter()
    for reason, count in corpus["dropped"].items():
        by_rule[reason if reason.startswith("duplicate") else reason.partition(".")[0]] += count
    yield "\nCorpus"
    yield f"  {corpus['documents_in']:>12,}  documents read"
    yield from (f"  {-count:>12,}  {printable(rule)}" for rule, count in by_rule.items() if count)
    yield f"  {corpus['documents_out']:>12,}  kept"
    # Corpora that were stored without figures for their sources can still be summarised.
    if sources := corpus.get("sources"):
        yield from _table([("source", "documents in", "out", "text in", "out", "kept"), *map(_row, sources)])


def _row(source: dict[str, Any]) -> tuple[str, ...]:
    # Rounded down, so that 100% means that nothing was lost.
    kept = 1000 * source["bytes_out"] // max(source["bytes_in"], 1) / 10
    documents = (f"{source[key]:,}" for key in ("documents_in", "documents_out"))
    return printable(source["name"]), *documents, size(source["bytes_in"]), size(source["bytes_out"]), f"{kept:.1f}%"


def _table(rows: list[tuple[str, ...]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield ""
    for name, *figures in rows:
        yield "  ".join(["", name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])])
