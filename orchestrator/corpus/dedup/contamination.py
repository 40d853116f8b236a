"""Cuts out what overlaps with evaluation sets, as GPT-3 did (Brown et al. 2020, appendix C)."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.config.dedup import Decontaminate
from orchestrator.corpus.context import Context
from orchestrator.corpus.dedup.methods import NOWHERE, Keys, Method, no_verdicts, verdicts
from orchestrator.corpus.document import Document
from orchestrator.corpus.inputs import Input, opened, read_text
from orchestrator.corpus.words import SKIP, are_among, case_folding, code_points, folded_words, shingles


class Contamination(Method):
    settings: Decontaminate
    reason = "contaminated"
    finds_copies = False

    def hashes(self, text: str, url: str | None) -> tuple[bytes, list[int]]:
        known, known_halves = self.context.once(_load, self.settings)
        words, _, _, checks = folded_words(code_points(text), case_folding(SKIP))
        runs = shingles(words, self.settings.words)
        matches = np.flatnonzero(are_among(runs, known_halves))
        if not len(matches):
            return b"", []
        # Only the few runs whose first half is known are looked up in full.
        keys = _whole(runs[matches], shingles(checks, self.settings.words)[matches])
        confirmed = are_among(keys, known)
        return keys[confirmed].tobytes(), matches[confirmed].tolist()

    def judge_shard(self, keys: Keys) -> tuple[Keys, pa.Table]:
        # One document more than the limit proves a stock phrase, so the rest need not travel.
        keys, ranks, _ = _rank_documents(keys)
        return keys.take(ranks <= self.settings.max_documents + 1), no_verdicts()

    def judge(self, keys: Keys) -> pa.Table:
        keys, ranks, firsts = _rank_documents(keys)
        rare = keys.take(~np.isin(firsts, firsts[ranks > self.settings.max_documents]))
        return verdicts(rare, np.full(len(rare.key), NOWHERE))

    def cut(self, document: Document, parts: list[int]) -> str:
        text, margin = document.text, self.settings.margin
        _, starts, ends, _ = folded_words(code_points(text), case_folding(SKIP))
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
    words, _, _, checks = folded_words(code_points(text), case_folding(SKIP))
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
