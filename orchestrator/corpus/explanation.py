"""Cleans one file in this process, and says what happens to each of its documents."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from itertools import islice

from orchestrator.config.corpus import CorpusConfig
from orchestrator.config.filters import single_filters
from orchestrator.config.schema import Config
from orchestrator.config.sources import PathSource
from orchestrator.corpus.chain import Chain
from orchestrator.corpus.context import Context
from orchestrator.corpus.dedup.method import NOWHERE
from orchestrator.corpus.dedup.rounds import methods_of
from orchestrator.corpus.document import Document
from orchestrator.corpus.inputs import Input, find_inputs
from orchestrator.corpus.reading import read_documents
from orchestrator.corpus.tables import to_table
from orchestrator.sources.formats import Options
from orchestrator.sources.records import Drop
from orchestrator.store.folder import StoredFile
from orchestrator.store.inputs import find_files

_SHOWN_CHARACTERS = 200


@dataclass
class Fate:
    file: str
    place: str
    url: str | None = None
    start: str = ""
    language: str | None = None
    language_score: float | None = None
    kept: bool = False
    rule: str | None = None
    value: float | str | None = None
    threshold: float | str | None = None
    edited_by: list[str] = field(default_factory=list)


def explain(config: Config, path: str, classifiers: Mapping[str, StoredFile], limit: int | None = None) -> list[Fate]:
    """Copies are looked for within the file only."""
    corpus = config.corpus
    assert corpus
    context = replace(Context.of(config, find_inputs(corpus)), classifiers=dict(classifiers))
    chain, options = Chain(single_filters(corpus.filters), context), _options_for(corpus, path)
    records = (
        (file.url, *record)
        for file in find_files(path)
        for record in read_documents(Input(file, ""), options, corpus.extractor)
    )
    fates, kept = [], []
    for row, (file, place, outcome) in enumerate(islice(records, limit)):
        if isinstance(outcome, Drop):
            fates.append(Fate(file, place, rule=outcome.reason, value=outcome.cause or None))
            continue
        document = Document(place, outcome.text, outcome.url, row=row)
        edits: Counter[str] = Counter()
        failure = chain.failure(document, edits)
        fate = Fate(file, place, outcome.url, outcome.text[:_SHOWN_CHARACTERS], *document.identified(), not failure)
        fate.edited_by = list(edits)
        fates.append(fate)
        if failure:
            fate.rule, _, fate.value, fate.threshold = failure
        else:
            kept.append(document)
    _remove_copies(corpus, context, kept, fates)
    return fates


def _remove_copies(corpus: CorpusConfig, context: Context, kept: list[Document], fates: list[Fate]) -> None:
    table = to_table(kept)
    for method in methods_of(corpus, context):
        found = method.judge(method.keys(table, 0))
        table, _, dropped, originals = method.remove(table, found)
        for document, original in zip(dropped, originals, strict=True):
            fate = fates[document.row]
            fate.kept, fate.rule = False, method.reason
            fate.value = None if original == NOWHERE else f"a copy of {fates[original].place}"
        for row in set(found["position"].to_pylist()):
            fates[row].edited_by += [method.reason] if fates[row].kept else []


def _options_for(corpus: CorpusConfig, path: str) -> Options:
    """Those of the source that holds this file, or else of the first."""
    sources = [source for source in corpus.sources if isinstance(source, PathSource)]
    if not sources:
        return Options()
    source = max(sources, key=lambda source: fnmatch(path, f"{source.path}*"))
    return Options(source.format, source.text_field, source.split, source.encoding)
