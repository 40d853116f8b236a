"""Draws documents from a source within a time limit, and estimates how many records it has.

Cutting a file into records is cheap, so as much as the time allows is counted, and only a sample of that is extracted.
"""

from __future__ import annotations

import random
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from orchestrator.config.corpus import SourceContext
from orchestrator.corpus.document import Document
from orchestrator.corpus.sources import ARCHIVES, STREAMED
from orchestrator.corpus.sources.extract import Converter, utf8
from orchestrator.corpus.sources.records import Drop, Options, Record, Unreadable
from orchestrator.corpus.steps import source_names
from orchestrator.errors import InputError
from orchestrator.pipeline.planning import plan_alone
from orchestrator.store.inputs import InputFile

_FEWEST_FILES = 8
_MOST_RECORDS, _MOST_CHARACTERS = 2000, 12_000_000


@dataclass
class Sample:
    documents: list[Document] = field(default_factory=list)
    weight: float = 0
    """How many of the source's records each stands for."""
    dropped: Counter[str] = field(default_factory=Counter)
    """Before the filters, as expected of the whole source."""
    seconds: float = 0
    """To read and extract the whole source on one core."""
    note: str = ""


def draw(context: SourceContext, seconds: float, share: float) -> Sample:
    """Half of the time goes to reading, and half to extraction. It takes `share` of the largest sample."""
    reader, files = _files(context)
    if not files:
        return Sample(note="is left out: it has to be fetched first, with `run --until corpus`")
    counted = _Count(random.Random(context.config.data_seed), max(int(_MOST_RECORDS * share), 50))
    scale = counted.read(context, reader, files, seconds / 2)
    source, options = context.source, Options(**context.source.read_options())
    sample, convert = Sample(note=counted.note), Converter(context.corpus.extractor, options)
    name, failed, tried, characters = source_names(context.corpus)[context.index], Counter[str](), 0, 0
    counted.random.shuffle(counted.drawn)
    deadline = began = time.monotonic()
    for tried, record in enumerate(counted.drawn, 1):
        try:
            found = convert(record)
            text, fields = utf8(found.text).decode(), {key: found.fields.get(key) for key in options.keep_fields}
            sample.documents.append(Document(record.place, text, found.url, name, fields=fields, web=found.web))
            characters += len(text)
        except Drop as drop:
            failed[drop.reason] += 1
            sample.note = sample.note or (
                drop.cause and f"has {drop.reason} records, such as {record.place}: {drop.cause}"
            )
        if tried == 1:  # It has started the extractor.
            began = time.monotonic()
            deadline = began + seconds / 2
        if time.monotonic() > deadline or characters > _MOST_CHARACTERS * share:
            break
    sample.weight = scale * source.sample * counted.records / max(tried, 1)
    if source.max_bytes and (size := sample.weight * sum(len(one.text.encode()) for one in sample.documents)):
        scale, sample.weight = (value * min(source.max_bytes / size, 1) for value in (scale, sample.weight))
    sample.seconds = scale * counted.seconds + sample.weight * (time.monotonic() - began)
    sample.dropped.update({reason: round(count * scale) for reason, count in counted.dropped.items()})
    sample.dropped.update({reason: round(count * sample.weight) for reason, count in failed.items()})
    return sample


def _files(context: SourceContext) -> tuple[Any, list[InputFile]]:
    reader, files = context.source.preview(context)
    for step in context.source.needs(context) if not files else ():
        if fetched := plan_alone(context.config, step, []).result:
            files = [InputFile(file.url, file.size, "") for file in fetched.files_under(ARCHIVES)]
    return reader, files


@dataclass
class _Count:
    random: random.Random
    room: int
    drawn: list[Record] = field(default_factory=list)
    records: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    seconds: float = 0
    note: str = ""

    def read(self, context: SourceContext, reader: Any, files: list[InputFile], seconds: float) -> float:
        """Returns how many times larger the source is than what was read."""
        began, read, sizes = time.monotonic(), 0, []
        for file in self.random.sample(files, len(files)):
            try:
                with reader.open(file) if hasattr(reader, "open") else nullcontext() as stream:
                    records = reader.read(stream, file, None) if stream else reader.records(file, None)
                    is_whole = self._take(records, time.monotonic() + seconds / min(len(files), _FEWEST_FILES))
                    at = stream.tell() if stream else 0
                    sizes.append(
                        stream.seek(0, 2)
                        if stream and file.size == STREAMED and stream.seekable()
                        else max(file.size, at, 1)
                    )
            except Unreadable as error:
                raise InputError(f"{file.url}: {error}", context.key(error.setting)) from None
            read += sizes[-1] if is_whole or not at else at
            if not (is_whole or at):
                self.note = "could not be read to its end, so it is larger than estimated"
            if time.monotonic() > began + seconds:
                break
        self.seconds, mean = time.monotonic() - began, sum(sizes) / len(sizes)
        return sum(mean if file.size == STREAMED else max(file.size, 1) for file in files) / read

    def _take(self, records: Iterator[Record | Drop], deadline: float) -> bool:
        """Keeps a reservoir sample. Says whether the records came to an end."""
        for record in records:
            if isinstance(record, Drop):
                self.dropped[record.reason] += 1
            else:
                self.records += 1
                if len(self.drawn) < self.room:
                    self.drawn.append(record)
                elif (place := self.random.randrange(self.records)) < self.room:
                    self.drawn[place] = record
            if time.monotonic() > deadline:
                return False
        return True
