"""The kinds of deduplication (by URL, text, passage and MinHash), and decontamination."""

from __future__ import annotations

import csv
import io
import json
import re
import unicodedata
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple
from urllib.parse import urlsplit

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numba import njit
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from orchestrator.config.corpus import CorpusConfig, Decontaminate
from orchestrator.corpus.document import Document, to_documents, to_table
from orchestrator.corpus.filtering import Context
from orchestrator.corpus.inputs import Input, opened, read_text
from orchestrator.corpus.words import (
    HASH_FACTOR,
    SKIP,
    are_among,
    case_folding,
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


def match_table(keys: Keys, originals: np.ndarray) -> pa.Table:
    return pa.table({"position": keys.position, "part": keys.part, "original": originals})


def no_matches() -> pa.Table:
    return match_table(
        Keys(*(np.empty(0, kind) for kind in (np.uint64, np.uint64, np.int64, np.uint32))), np.empty(0, np.int64)
    )


@dataclass
class DedupMethod:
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
        """Removes the matched documents or parts from a shard."""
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

    def match_locally(self, keys: Keys) -> tuple[Keys, pa.Table]:
        """The keys that other shards must see, and the matches within this one.

        So a line that is on every page of the web travels once for each shard, not once for each page.
        """
        keys, firsts = keys.grouped()
        is_copy = firsts != np.arange(len(firsts))
        return keys.take(~is_copy), match_table(keys.take(is_copy), keys.position[firsts[is_copy]])

    def find_matches(self, keys: Keys) -> pa.Table:
        """What must go, given all that the shards sent of these keys."""
        return self.match_locally(keys)[1]


def _texts(table: pa.Table) -> Iterator[tuple[str, str | None]]:
    for batch in table.select(["text", "url"]).to_batches(max_chunksize=256):
        yield from zip(batch["text"].to_pylist(), batch["url"].to_pylist(), strict=True)


_TRACKING = ("utm_", "fbclid=", "gclid=")


class ExactDedup(DedupMethod):
    def hashes(self, text: str, url: str | None) -> tuple[bytes, list[int]]:
        return xxh3_128_digest(text.encode()), [0]


class UrlDedup(DedupMethod):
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


class LineDedup(DedupMethod):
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


class ParagraphDedup(LineDedup):
    separator = "\n\n"

    def split(self, text: str) -> list[str]:
        return _BLANK_LINES.split(text)


class SpanDedup(DedupMethod):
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


class MinHashDedup(DedupMethod):
    def hashes(self, text: str, url: str | None) -> tuple[bytes, Sequence[int]]:
        words, _, _, checks = folded_words(unicodedata.normalize("NFC", text), loose_folding())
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


class Contamination(DedupMethod):
    """Cuts out what overlaps with evaluation sets, as GPT-3 did (Brown et al. 2020, appendix C)."""

    settings: Decontaminate
    reason = "contaminated"
    finds_copies = False

    def hashes(self, text: str, url: str | None) -> tuple[bytes, list[int]]:
        known, known_halves = self.context.once(_load, self.settings)
        words, _, _, checks = folded_words(text, case_folding(SKIP))
        runs = shingles(words, self.settings.words)
        matches = np.flatnonzero(are_among(runs, known_halves))
        if not len(matches):
            return b"", []
        # Only the few runs whose first half is known are looked up in full.
        keys = _whole(runs[matches], shingles(checks, self.settings.words)[matches])
        confirmed = are_among(keys, known)
        return keys[confirmed].tobytes(), matches[confirmed].tolist()

    def match_locally(self, keys: Keys) -> tuple[Keys, pa.Table]:
        # One document more than the limit proves a stock phrase, so the rest need not travel.
        keys, ranks, _ = _rank_documents(keys)
        return keys.take(ranks <= self.settings.max_documents + 1), no_matches()

    def find_matches(self, keys: Keys) -> pa.Table:
        keys, ranks, firsts = _rank_documents(keys)
        rare = keys.take(~np.isin(firsts, firsts[ranks > self.settings.max_documents]))
        return match_table(rare, np.full(len(rare.key), NOWHERE))

    def cut(self, document: Document, parts: list[int]) -> str:
        text, margin = document.text, self.settings.margin
        _, starts, ends, _ = folded_words(text, case_folding(SKIP))
        resumes = [0, *(int(ends[part + self.settings.words - 1]) + margin for part in parts)]
        stops = [*(int(starts[part]) - margin for part in parts), len(text)]
        pieces = [text[start:stop].strip() for start, stop in zip(resumes, stops, strict=True) if start < stop]
        if len(pieces) > self.settings.max_pieces:
            return ""
        return "\n\n".join(piece for piece in pieces if piece and len(piece) >= margin)


def _rank_documents(keys: Keys) -> tuple[Keys, np.ndarray, np.ndarray]:
    """The sorted keys, the rank of each entry's document among those with its key, and where that key starts."""
    keys, firsts = keys.grouped()
    changes = np.cumsum(np.diff(keys.position, prepend=NOWHERE) != 0)
    return keys, changes - changes[firsts] + 1, firsts


def _whole(keys: np.ndarray, checks: np.ndarray) -> np.ndarray:
    """Keys of 16 bytes, which can be sorted and searched."""
    return np.column_stack([keys, checks]).view("S16").ravel()


def _runs(text: str, settings: Decontaminate) -> np.ndarray:
    words, _, _, checks = folded_words(text, case_folding(SKIP))
    return _whole(shingles(words, settings.words), shingles(checks, settings.words))


def _load(settings: Decontaminate, context: Context) -> tuple[np.ndarray, np.ndarray]:
    """The sorted keys of the evaluation files, and their sorted first halves."""
    files = context.files(settings.against)
    runs = [found for given in files for text in _texts_of(given) if len(found := _runs(text, settings))]
    if not runs:
        raise files[0].error(f"no text in the evaluation files has {settings.words} words, so nothing could match")
    known = np.unique(np.concatenate(runs))
    return known, np.sort(known.view(np.uint64)[0::2])


def _texts_of(given: Input) -> Iterator[str]:
    with opened(given) as stream:
        if stream.read(4) == b"PAR1":
            try:
                yield from _strings_in(pq.ParquetFile(stream).read().to_pylist())
            except (pa.ArrowException, OSError) as error:
                raise given.error(f"its Parquet data is damaged: {error}") from None
            return
    text = read_text(given)
    if (strings := _json_strings(text)) is not None:
        yield from strings
        return
    plain = []
    for line in text.split("\n"):
        strings = _json_strings(line)
        yield from strings or ()
        plain += [line] if strings is None else []
    yield (text := "\n".join(plain))
    # Read as plain text, a table would have the words on both sides of a delimiter joined.
    for delimiter in ",;":
        with suppress(csv.Error):
            yield from (field for row in csv.reader(io.StringIO(text), delimiter=delimiter) for field in row)


def _json_strings(text: str) -> list[str] | None:
    if text.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return list(_strings_in(json.loads(text)))
    return None


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        items = list(value.values()) if isinstance(value, dict) else value
        if isinstance(value, list) and all(isinstance(item, str) for item in items):
            items = [" ".join(items)]  # The words of a tagged sentence.
        for item in items:
            yield from _strings_in(item)


METHODS: dict[str, type[DedupMethod]] = {
    "url": UrlDedup,
    "exact": ExactDedup,
    "minhash": MinHashDedup,
    "line": LineDedup,
    "paragraph": ParagraphDedup,
    "span": SpanDedup,
}


def methods_of(corpus: CorpusConfig, context: Context) -> list[DedupMethod]:
    found = [METHODS[entry.name](entry.name, entry.settings, context) for entry in corpus.dedup]
    if corpus.decontaminate:
        found.append(Contamination("contamination", corpus.decontaminate, context))
    return found
