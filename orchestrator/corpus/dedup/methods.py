"""The kinds of deduplication: by address, by text, by passage and by MinHash."""

from __future__ import annotations

import re
import unicodedata
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple
from urllib.parse import urlsplit

import numpy as np
import pyarrow as pa
from numba import njit
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from orchestrator.corpus.context import Context
from orchestrator.corpus.document import Document, to_documents, to_table
from orchestrator.corpus.words import (
    HASH_FACTOR,
    code_points,
    folded_words,
    loose_folding,
    mix,
    sentence_starts,
    shingle,
    shingles,
)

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


_TRACKING = ("utm_", "fbclid=", "gclid=")


class Exact(Method):
    def hashes(self, text: str, url: str | None) -> tuple[bytes, list[int]]:
        return xxh3_128_digest(text.encode()), [0]


class Url(Method):
    def hashes(self, text: str, url: str | None) -> tuple[bytes, list[int]]:
        return (xxh3_128_digest(_page_of(url).encode()), [0]) if url else (b"", [])


def _page_of(url: str) -> str:
    """An address without what seldom changes the page: scheme, `www.`, final slash, fragment and tracking."""
    try:
        parts = urlsplit(url.strip())
    except ValueError:
        return url
    host = parts.netloc.lower().removeprefix("www.").removesuffix(":80").removesuffix(":443")
    query = sorted(item for item in parts.query.split("&") if item and not item.startswith(_TRACKING))
    return f"{host}{parts.path.rstrip('/')}?{'&'.join(query)}"


_BLANK_LINES = re.compile(r"\n\s*\n")


class Lines(Method):
    separator = "\n"

    def split(self, text: str) -> list[str]:
        return text.split("\n")

    def hashes(self, text: str, url: str | None) -> tuple[bytes, list[int]]:
        pieces = [piece.strip() for piece in self.split(text)]
        numbers = [number for number, piece in enumerate(pieces) if piece]
        return b"".join([xxh3_128_digest(pieces[number].encode()) for number in numbers]), numbers

    def cut(self, document: Document, parts: list[int]) -> str:
        gone = set(parts)
        left = (piece for number, piece in enumerate(self.split(document.text)) if number not in gone)
        return self.separator.join(left).strip("\n")


class Paragraphs(Lines):
    separator = "\n\n"

    def split(self, text: str) -> list[str]:
        return _BLANK_LINES.split(text)


class Spans(Method):
    def hashes(self, text: str, url: str | None) -> tuple[bytes, range]:
        sentences = [" ".join(sentence.lower().split()) for line in text.split("\n") for sentence in _sentences(line)]
        width = self.settings.sentences
        starts = range(len(sentences) - width + 1)
        keys = [xxh3_128_digest(" ".join(sentences[start : start + width]).encode()) for start in starts]
        return b"".join(keys), starts

    def cut(self, document: Document, parts: list[int]) -> str:
        gone = {start + offset for start in parts for offset in range(self.settings.sentences)}
        lines, first = [], 0
        for line in document.text.split("\n"):
            sentences = _sentences(line)
            left = [sentence for number, sentence in enumerate(sentences, first) if number not in gone]
            first += len(sentences)
            if len(left) == len(sentences):
                lines.append(line)
            elif left:
                lines.append("".join(left).rstrip())
        return "\n".join(lines).strip("\n")


def _sentences(line: str) -> list[str]:
    return [line[start:end] for start, end in pairwise([*sentence_starts(line), len(line)])] if line.strip() else []


class MinHash(Method):
    def hashes(self, text: str, url: str | None) -> tuple[bytes, Sequence[int]]:
        words, _, _, checks = folded_words(code_points(unicodedata.normalize("NFC", text)), loose_folding())
        if not len(words):
            return b"", []
        # A text shorter than one run is compared as a whole.
        keys = _band_keys(words, checks, min(self.settings.words, len(words)), *self._permutations, self.settings.bands)
        return keys.tobytes(), [0] * len(keys)

    @cached_property
    def _permutations(self) -> tuple[np.ndarray, np.ndarray]:
        # Not from NumPy's generators, whose streams may change between its releases.
        count = self.settings.bands * self.settings.hashes_per_band
        drawn = np.array([xxh3_64_intdigest(b"%d" % index, self.context.seed) for index in range(count)], np.uint64)
        return drawn.astype(np.uint32) | np.uint32(1), (drawn >> np.uint64(32)).astype(np.uint32)


@njit(cache=True)
def _band_keys(
    words: np.ndarray, checks: np.ndarray, n: int, factors: np.ndarray, offsets: np.ndarray, bands: int
) -> np.ndarray:
    """A band's key hashes the runs that won it in full. Their 32-bit ranks alone would confuse short texts."""
    runs = shingles(words, n)
    winners = _winners(runs, factors, offsets)
    keys, width = np.empty((bands, 2), np.uint64), len(factors) // bands
    for band in range(bands):
        key = check = np.uint64(band + 1) * HASH_FACTOR
        for start in winners[band * width : (band + 1) * width]:
            key, check = mix(key, runs[start]), mix(check, shingle(checks, np.int64(start), n))
        keys[band, 0], keys[band, 1] = key, check
    return keys


@njit(cache=True)
def _winners(runs: np.ndarray, factors: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """For each permutation, the index of the run that it ranks first."""
    # In 32 bits, so that the inner loop takes eight permutations at a time.
    lowest, winners = np.full(len(factors), 0xFFFFFFFF, np.uint32), np.zeros(len(factors), np.uint32)
    for number in range(len(runs)):
        value = np.uint32(runs[number])
        for index in range(len(factors)):
            rank = np.uint32(value * factors[index] + offsets[index])
            winners[index] = np.uint32(number) if rank < lowest[index] else winners[index]
            lowest[index] = min(lowest[index], rank)
    return winners
