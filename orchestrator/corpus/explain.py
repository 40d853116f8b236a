"""Cleans one file in this process, and says what happens to each document."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from fnmatch import fnmatch
from functools import cache
from itertools import islice

from orchestrator.config.corpus import CorpusConfig, SourceContext
from orchestrator.config.schema import Config
from orchestrator.corpus.dedup import NOWHERE, methods_of
from orchestrator.corpus.document import Document, to_table
from orchestrator.corpus.filtering import Context, FilterChain
from orchestrator.corpus.inputs import find_inputs
from orchestrator.corpus.sources.extract import Converter, utf8
from orchestrator.corpus.sources.path import PathSource
from orchestrator.corpus.sources.records import Drop, Options, Unreadable
from orchestrator.corpus.words import UNSPACED_RANGES
from orchestrator.errors import InputError
from orchestrator.store.folder import StoredFile
from orchestrator.store.inputs import InputFile

_WORD = re.compile(rf"[^\s{UNSPACED_RANGES}]+|.", re.DOTALL)
_MOST_COMPARED = 2000
"""Comparing takes quadratic time, so longer stretches of lines or words are reported as one change."""


@dataclass
class Change:
    by: str
    before: str
    after: str


def changes(by: str, before: str, after: str) -> Iterator[Change]:
    """Lines that were removed or added come whole, and of a line that was rewritten only the words that differ."""
    for old_lines, new_lines in _differences(before.split("\n"), after.split("\n")):
        if len(old_lines) != len(new_lines):
            yield Change(by, *("".join(f"{line}\n" for line in lines) for lines in (old_lines, new_lines)))
            continue
        for old, new in zip(old_lines, new_lines, strict=True):
            for old_words, new_words in _differences(_WORD.findall(old), _WORD.findall(new)):
                yield Change(by, "".join(old_words), "".join(new_words))


def _differences(old: list[str], new: list[str]) -> Iterator[tuple[list[str], list[str]]]:
    start, end, shortest = 0, 0, min(len(old), len(new))
    while start < shortest and old[start] == new[start]:
        start += 1
    while start + end < shortest and old[-1 - end] == new[-1 - end]:
        end += 1
    old, new = old[start : len(old) - end], new[start : len(new) - end]
    if max(len(old), len(new)) > _MOST_COMPARED:
        yield old, new
        return
    for tag, old_start, old_stop, new_start, new_stop in SequenceMatcher(str.isspace, old, new).get_opcodes():
        if tag != "equal":
            yield old[old_start:old_stop], new[new_start:new_stop]


_SHOWN_CHARACTERS = 200


@dataclass
class DocumentOutcome:
    file: str
    place: str
    id: str | None = None
    """The document's own, if it has one."""
    url: str | None = None
    start: str = ""
    """Of the text as it is kept, or as it was when it was dropped."""
    language: str | None = None
    language_score: float | None = None
    kept: bool = False
    rule: str | None = None
    value: float | str | None = None
    threshold: float | str | None = None
    edited_by: list[str] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)

    def edit(self, name: str, before: str, after: str) -> None:
        self.edited_by.append(name)
        self.changes += changes(name, before, after)
        self.start = after[:_SHOWN_CHARACTERS]


def explain(
    config: Config, path: str, learnt: Mapping[str, StoredFile], limit: int | None = None
) -> list[DocumentOutcome]:
    """Copies are looked for within the file only."""
    corpus = config.corpus
    assert corpus
    context = Context.of(config, find_inputs(corpus)).knowing(learnt)
    chain_of = cache(lambda url: FilterChain.of(corpus, _source_of(corpus, url), context))
    reader, index = _reader(corpus, path)
    records = (record for file in reader.find_inputs(SourceContext(config, index)) for record in _read(config, file))
    outcomes, kept = [], []
    for row, (outcome, document) in enumerate(islice(records, limit)):
        outcomes.append(outcome)
        if document is None:
            continue
        document.row = row
        failure = chain_of(outcome.file).failure(document, outcome.edit)
        outcome.language, outcome.language_score = document.identified()
        outcome.kept = not failure
        if failure:
            outcome.rule, _, outcome.value, outcome.threshold = failure
        else:
            kept.append(document)
    _remove_copies(corpus, context, kept, outcomes)
    return outcomes


def _read(config: Config, file: InputFile) -> Iterator[tuple[DocumentOutcome, Document | None]]:
    """Each record, with the document that extraction would store for it."""
    assert config.corpus
    reader, _ = _reader(config.corpus, file.url)
    options = Options(**reader.read_options())
    convert = Converter(config.corpus.extractor, options)
    try:
        for record in reader.records(file, None):
            outcome = DocumentOutcome(file.url, record.place)
            try:
                if isinstance(record, Drop):
                    raise record
                found = convert(record)
            except Drop as drop:
                outcome.rule, outcome.value = drop.reason, drop.cause or None
                yield outcome, None
                continue
            given = (found.url, *map(found.fields.get, options.metadata))
            outcome.url, outcome.id, *values = (value and utf8(value).decode() for value in given)
            text, fields = utf8(found.text).decode(), dict(zip(options.keep_fields, values, strict=True))
            outcome.start = text[:_SHOWN_CHARACTERS]
            yield outcome, Document(outcome.id or outcome.place, text, outcome.url, fields=fields, web=found.web)
    except Unreadable as error:
        raise InputError(f"{file.url}: {error}") from None


def _remove_copies(
    corpus: CorpusConfig, context: Context, kept: list[Document], outcomes: list[DocumentOutcome]
) -> None:
    table, texts = to_table(kept), {document.row: document.text for document in kept}
    for method in methods_of(corpus, context):
        table, _, dropped, originals = method.remove(table, method.find_matches(method.keys(table, 0)))
        for document, original in zip(dropped, originals, strict=True):
            outcome = outcomes[document.row]
            outcome.kept, outcome.rule = False, method.reason
            if original != NOWHERE:
                first = outcomes[original]
                elsewhere = "" if first.file == outcome.file else f" in {first.file.rpartition('/')[2]}"
                outcome.value = f"a copy of {first.place}{elsewhere}"
        for row, text in zip(table["row"].to_pylist(), table["text"].to_pylist(), strict=True):
            if text != texts[row]:
                outcomes[row].edit(method.reason, texts[row], text)
                texts[row] = text


def _reader(corpus: CorpusConfig, path: str) -> tuple[PathSource, int]:
    """Reads as the source that holds this path does, or else as the first source of files. Also gives its index."""
    sources = _sources_of_files(corpus)
    holder = _source_of(corpus, path)
    index = next(iter(sources), 0) if holder is None else holder
    source = sources.get(index) or PathSource(path=path)
    return source.model_copy(update={"path": path}), index


def _source_of(corpus: CorpusConfig, path: str) -> int | None:
    """The index of the source that names this path most closely, if any does."""
    places = {index: source.path.rstrip("/") for index, source in _sources_of_files(corpus).items()}
    holders = [
        index for index, place in places.items() if path == place or fnmatch(path, place) or fnmatch(path, f"{place}/*")
    ]
    return max(holders, key=lambda index: len(places[index]), default=None)


def _sources_of_files(corpus: CorpusConfig) -> dict[int, PathSource]:
    return {index: source for index, source in enumerate(corpus.sources) if isinstance(source, PathSource)}
