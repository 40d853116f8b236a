"""What a kind of deduplication has to say, and the rule that all kinds share: the first copy survives."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from orchestrator.corpus.context import Context
from orchestrator.corpus.document import Document
from orchestrator.corpus.tables import to_documents, to_table

NOWHERE = -1
"""The original of something that is no copy. Other positions are `shard << 32 | row`, and so in corpus order."""
ROW_MASK = 0xFFFFFFFF


class Removal(NamedTuple):
    left: pa.Table
    edited: int
    dropped: list[Document]
    originals: list[int]
    """For each dropped document, the position of the earliest that it copies."""


class Keys(NamedTuple):
    """128-bit hashes of whole documents or of their parts. `key` and `check` are the two halves."""

    key: np.ndarray
    check: np.ndarray
    position: np.ndarray
    part: np.ndarray

    @classmethod
    def of(cls, table: pa.Table) -> Keys:
        return cls(*(table[name].to_numpy() for name in cls._fields))

    def take(self, which: np.ndarray) -> Keys:
        return Keys(*(column[which] for column in self))

    def grouped(self) -> tuple[Keys, np.ndarray]:
        """Sorted by key and then in corpus order, with the index at which each entry's key starts."""
        keys = self.take(np.argsort(self.key))
        is_first = np.ones(len(keys.key), bool)
        is_first[1:] = keys.key[1:] != keys.key[:-1]
        # Most keys are alone, and need not take part in the slower sort.
        shared = np.flatnonzero(~is_first | np.append(~is_first[1:], False)[: len(is_first)])
        order = shared[np.lexsort((keys.part[shared], keys.position[shared], keys.check[shared], keys.key[shared]))]
        for column in (keys.check, keys.position, keys.part):
            column[shared] = column[order]
        is_first[1:] |= keys.check[1:] != keys.check[:-1]
        return keys, np.maximum.accumulate(np.where(is_first, np.arange(len(is_first)), 0))


def verdicts(keys: Keys, originals: np.ndarray) -> pa.Table:
    return pa.table({"position": keys.position, "part": keys.part, "original": originals})


def no_verdicts() -> pa.Table:
    return verdicts(Keys(*np.empty((4, 0), np.int64)), np.empty(0, np.int64))


@dataclass
class Method:
    """By default it drops whole documents. One that cuts parts out of them overrides `cut`."""

    name: str
    settings: Any
    context: Context
    finds_copies: ClassVar[bool] = True

    @property
    def reason(self) -> str:
        return f"duplicate.{self.name}"

    def hashes(self, text: str, url: str | None) -> tuple[bytes, Sequence[int]]:
        """The keys of a document, 16 bytes each, and for each the number of the part that it stands for."""
        raise NotImplementedError

    def cut(self, document: Document, parts: list[int]) -> str:
        """What is left of the text without these parts, which are sorted."""
        return ""

    def remove(self, table: pa.Table, found: pa.Table) -> Removal:
        """Carries out the verdicts on a shard."""
        indices = np.searchsorted(table["row"].to_numpy(), found["position"].to_numpy() & ROW_MASK)
        order = np.argsort(indices)
        touched, starts = np.unique(indices[order], return_index=True)
        parts = np.split(found["part"].to_numpy()[order], starts[1:])
        earliest = np.minimum.reduceat(found["original"].to_numpy()[order], starts)
        edited, dropped, originals = [], [], []
        for index, document in enumerate(to_documents(table.take(touched))):
            left = self.cut(document, sorted(set(parts[index].tolist())))
            if left.strip():
                document.text = left
                edited.append(document)
            else:
                dropped.append(document)
                originals.append(int(earliest[index]))
        rest = table.take(np.setdiff1d(np.arange(len(table)), touched)) if len(touched) else table
        if edited:
            rest = pa.concat_tables([rest, to_table(edited).cast(rest.schema)]).sort_by("row")
        return Removal(rest, len(edited), dropped, originals)

    def keys(self, table: pa.Table, shard: int) -> Keys:
        keys, parts, counts = bytearray(), array("I"), []
        for text, url in _texts(table):
            hashes, numbers = self.hashes(text, url)
            keys += hashes
            parts.extend(numbers)
            counts.append(len(numbers))
        halves, positions = np.frombuffer(keys, np.uint64), table["row"].to_numpy().astype(np.int64) + (shard << 32)
        return Keys(halves[0::2], halves[1::2], np.repeat(positions, counts), np.asarray(parts, np.uint32))

    def judge_shard(self, keys: Keys) -> tuple[Keys, pa.Table]:
        """The keys that other shards must see, and the verdicts that this one can reach alone.

        So a line that is on every page of the web travels once for each shard, not once for each page.
        """
        keys, firsts = keys.grouped()
        is_copy = firsts != np.arange(len(firsts))
        return keys.take(~is_copy), verdicts(keys.take(is_copy), keys.position[firsts[is_copy]])

    def judge(self, keys: Keys) -> pa.Table:
        """What must go, given all that the shards sent of these keys."""
        return self.judge_shard(keys)[1]


def _texts(table: pa.Table) -> Iterator[tuple[str, str | None]]:
    for batch in table.select(["text", "url"]).to_batches(max_chunksize=256):
        yield from zip(batch["text"].to_pylist(), batch["url"].to_pylist(), strict=True)
