"""What workers do for a source: cut its large files into pieces, and turn pieces into shards."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import xxhash

from orchestrator.errors import InputError
from orchestrator.sources.convert import Converter
from orchestrator.sources.kinds.base import Kind
from orchestrator.sources.pieces import MAX_COPY_BYTES, Piece, dump_records, load_records
from orchestrator.sources.records import Drop, MissingField, Record, Unreadable
from orchestrator.sources.shards import ShardWriter
from orchestrator.sources.tally import Tally
from orchestrator.steps.job import WORK
from orchestrator.store.folder import Folder

# What a record takes in memory besides its body.
_RECORD_OVERHEAD_BYTES = 300


@dataclass(frozen=True)
class Worker:
    kind: Kind
    target: int
    """The size of a task, in stored bytes."""

    def cut(self, whole: Piece, output: Folder) -> dict[str, Any]:
        """Finds spans that can be read in place, or else copies the records, unconverted, into pieces."""
        tally = Tally()
        copies: list[str] = []
        with self._blaming(whole):
            spans = self.kind.spans(whole.file, self.target)
            if len(spans) > 1 and max(stop - start for start, stop in spans) <= 10 * self.target:
                return {"spans": spans, "copies": [], "tally": tally.to_json()}
            for batch in self._batches(self._selected(whole, tally)):
                copies.append(f"{WORK}/pieces/{whole.number}-{len(copies)}")
                output.write(copies[-1], dump_records(batch))
        return {"spans": [], "copies": copies, "tally": tally.to_json()}

    def extract(self, task: tuple[int, list[Piece]], output: Folder) -> dict[str, Any]:
        number, pieces = task
        writer = ShardWriter(output, number, self.kind.options())
        tallies = [self._extract_piece(piece, writer).to_json() for piece in pieces]
        return {"shards": writer.flush(), "tallies": tallies}

    def _extract_piece(self, piece: Piece, writer: ShardWriter) -> Tally:
        assert self.kind.config.corpus
        convert = Converter(self.kind.config.corpus.extractor, self.kind.options())
        tally, missing = Tally(), None
        with self._blaming(piece):
            for record in load_records(piece.copy) if piece.copy else self._selected(piece, tally):
                try:
                    writer.add(document := convert(record))
                    tally.fields.update(document.fields)
                    tally.kept += 1
                except Drop as drop:
                    where = _where(piece, record.place, record.url)
                    tally.drop(drop, where)
                    if isinstance(drop, MissingField):
                        missing = missing or f"{where}: {drop.cause}"
        if missing and piece.first and not tally.kept:
            raise InputError(missing, self.kind.key("text_field"))
        return tally

    def _selected(self, piece: Piece, tally: Tally) -> Iterator[Record]:
        """The records that are worth converting. The others are counted."""
        # The validation split hashes the same text. Under the same seed, a small sample would be held out whole.
        share, seed = self.kind.source.sample, xxhash.xxh3_64_intdigest(b"sample", self.kind.config.data_seed)
        for record in self.kind.records(piece.file, piece.span):
            if isinstance(record, Drop):
                tally.drop(record, _where(piece, record.place))
            elif share < 1 and xxhash.xxh3_64_intdigest(record.body, seed) >= share * 2**64:
                tally.dropped["not_sampled"] += 1
            else:
                yield record

    def _batches(self, records: Iterator[Record]) -> Iterator[list[Record]]:
        batch, size = [], 0
        for record in records:
            batch.append(record)
            size += len(record.body) + _RECORD_OVERHEAD_BYTES
            if size >= min(3 * self.target, MAX_COPY_BYTES):  # Text is stored in about a third of its size.
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    @contextmanager
    def _blaming(self, piece: Piece) -> Iterator[None]:
        try:
            yield
        except Unreadable as error:
            raise InputError(f"{piece.file.url}: {error}", self.kind.key(error.setting)) from None


def _where(piece: Piece, place: str, url: str | None = None) -> str:
    # Lines and records are counted as they are read, so a span cannot know how many came before it.
    origin = f" after byte {piece.span[0]}" if piece.span and not piece.first and place[:3] in ("lin", "rec") else ""
    return f"{piece.file.url}, {place}{origin}".removesuffix(", ") + (f" ({url:.200})" if url else "")
