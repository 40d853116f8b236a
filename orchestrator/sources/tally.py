"""Counts what became of each record, and decides when there is too much damage to go on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from orchestrator.errors import InputError
from orchestrator.sources.records import DAMAGED, Drop

DEFAULT_SHARE = 0.05
FEW_DAMAGED = 5
"""Unless the user sets a share, this many pass in any source that is not mostly damage: 5% of a small file is none."""


@dataclass
class Tally:
    kept: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)
    """The file, place and cause of the first drop for each reason that has a cause."""
    fields: set[str] = field(default_factory=set)
    """The metadata that any document had."""

    @property
    def records(self) -> int:
        return self.kept + self.dropped.total()

    def drop(self, drop: Drop, where: str) -> None:
        self.dropped[drop.reason] += 1
        if drop.cause:
            self.examples.setdefault(drop.reason, f"{where}: {drop.cause}")

    def to_json(self) -> list[Any]:
        return [self.kept, dict(self.dropped), self.examples, sorted(self.fields)]

    @classmethod
    def from_json(cls, value: list[Any]) -> Tally:
        return cls(value[0], Counter(value[1]), value[2], set(*value[3:]))

    @classmethod
    def sum(cls, tallies: Iterable[Tally]) -> Tally:
        total = cls()
        for tally in tallies:
            total.kept += tally.kept
            total.dropped += tally.dropped
            total.examples = tally.examples | total.examples
            total.fields |= tally.fields
        return total


def check_damage(source: Tally, files: Iterable[Tally], share: float | None) -> None:
    damaged = source.dropped[DAMAGED]
    limit = DEFAULT_SHARE if share is None else share
    tolerated = min(FEW_DAMAGED, source.records / 2) if share is None else 0
    if damaged > tolerated and damaged / source.records > limit:
        raise _too_much(source, "this source", f"more than the {limit * 100:g}% allowed")
    for file in files if share is None else ():
        if file.dropped[DAMAGED] > max(FEW_DAMAGED, file.records / 2):
            raise _too_much(file, "this file", "which is most of it")


def _too_much(tally: Tally, whole: str, verdict: str) -> InputError:
    counts = f"{tally.dropped[DAMAGED]:,} of the {tally.records:,} records of {whole} are damaged"
    message = f"{tally.examples[DAMAGED]}. In all, {counts}, {verdict}. Mend them, or allow a larger share"
    return InputError(message, "corpus.max_damaged_share")
