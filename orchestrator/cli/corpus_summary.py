"""What cleaning did to the corpus, as a run prints it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from orchestrator.cli.words import printable


def describe_corpus(corpus: dict[str, Any]) -> Iterator[str]:
    by_rule: Counter[str] = Counter()
    for reason, count in corpus["dropped"].items():
        by_rule[reason if reason.startswith("duplicate") else reason.partition(".")[0]] += count
    yield "\nCorpus"
    yield f"  {corpus['documents_in']:>12,}  documents read"
    yield from (f"  {-count:>12,}  {printable(rule)}" for rule, count in by_rule.items() if count)
    yield f"  {corpus['documents_out']:>12,}  kept"
