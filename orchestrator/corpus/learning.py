"""What cleaning learns from a sample of the sources before it starts: detectors, then profiles, then classifiers."""

from __future__ import annotations

import heapq
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, takewhile
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from orchestrator.config.corpus import MULTILINGUAL, UNKNOWN, CorpusConfig, split_tag
from orchestrator.corpus import profiles
from orchestrator.corpus.detector import PASSAGE_CHARACTERS, train_detectors
from orchestrator.corpus.document import Document
from orchestrator.corpus.filtering import Context, FilterChain
from orchestrator.corpus.filters import classifier
from orchestrator.corpus.inputs import read_texts
from orchestrator.corpus.shards import Sources
from orchestrator.corpus.sources.records import Options
from orchestrator.errors import InputError
from orchestrator.steps.job import Job
from orchestrator.steps.pages import Pages, spread
from orchestrator.steps.step import Result
from orchestrator.store.folder import Folder, StoredFile

_DOCUMENTS, _SHARDS, CHARACTERS = 20_000, 64, 20_000
_REFERENCE_DOCUMENTS, _CONFIDENT_SCORE = 500, 0.8
_EXAMPLES, _FEWEST_EXAMPLES, _FILES, _RECORDS = 10_000, 20, 1000, 100_000
_PASSAGES, _FEWEST_PASSAGES = 2000, 15
_PASSAGE = re.compile(rf".{{{PASSAGE_CHARACTERS}}}\S{{0,20}}", re.DOTALL)


class Drawn(NamedTuple):
    document: Document
    source: int
    weight: float
    """How many documents of its source it stands for."""


def learnt_files(corpus: Result) -> dict[str, StoredFile]:
    kinds = (profiles.PROFILES_FILE, "detectors/", "classifiers/")
    return {name: file for name, file in corpus.top_files.items() if name.startswith(kinds)}


def learn_from_sources(job: Job, context: Context, sources: Sources, shards: Pages, first: int) -> Context:
    """From the shards that follow `first`. A corpus that grows keeps what it has learnt, and learns only the rest."""
    corpus = job.config.corpus
    assert corpus
    learner, inherited = Learner(corpus), learnt_files(job.parent) if job.parent else {}
    listed = [
        one.filter
        for index, result in enumerate(sources.results)
        for web in {False, bool(result.summary.get("web", True))}
        for one in corpus.filters_for(index, web=web)
    ]
    derives = any(filter.profiled_as for filter in listed) and any(map(learner.derives, context.languages or [""]))
    classifies = any(isinstance(filter, classifier.QualityClassifier) for filter in listed)
    if not (derives or classifies or corpus.profiles_from or corpus.language_samples):
        return context
    learning = partial(_learn, learner, context.knowing(inherited), sources, shards)
    done = job.call("learning from a sample", learning, range(first, len(shards)))
    for note in done.value:
        job.progress.note(note)
    return context.knowing(done.files)


def _learn(
    learner: Learner, context: Context, sources: Sources, shards: Pages, new: range, output: Folder
) -> list[str]:
    for name, file in context.learnt.items():
        output.write(name, file.read())
    by_source = defaultdict(list)
    for piece in (sources.slice_of(shards[shard]) for shard in new):
        by_source[piece.origin].append(piece)
    sample, random = [], np.random.default_rng(context.seed)
    for index, all_pieces in by_source.items():
        pieces, drawn = spread(all_pieces, max(_SHARDS // len(by_source), 2)), []
        share = max(_DOCUMENTS // len(by_source), _REFERENCE_DOCUMENTS) / sum(len(piece.rows) for piece in pieces)
        for piece in pieces:
            batches = sources.extracts[index].documents(piece.read().filter(random.random(len(piece.rows)) < share))
            drawn += [replace(one, text=one.text[:CHARACTERS]) for batch in batches for one in batch]
        documents = sum(len(piece.rows) for piece in all_pieces)
        sample += [Drawn(document, index, documents / len(drawn)) for document in drawn]
    return learner.learn(sample, context, output)


@dataclass
class Learner:
    corpus: CorpusConfig

    def learn(self, sample: list[Drawn], context: Context, output: Folder) -> list[str]:
        """Writes what `Context.learnt` holds, and returns notes for the user."""
        sample = sorted(sample, key=lambda drawn: _rank(drawn.document.text, context))
        if self.corpus.language_samples and not context.learnt:
            samples: dict[str, list[str]] = defaultdict(list)
            for tag, places in self.corpus.language_samples.items():
                samples[split_tag(tag)[0]] += self._passages(tag, places, context)
            train_detectors(samples, [drawn.document.text for drawn in sample], context.guess, output)
        notes = self._derive_profiles(sample, context.knowing(output.written), output)
        self._train_classifiers(sample, context.knowing(output.written), output)
        return notes

    def derives(self, language: str) -> bool:
        excepted = (UNKNOWN, MULTILINGUAL, *["en"] * (self.corpus.profiles == "auto"))
        return self.corpus.profiles != "built_in" and language not in excepted

    def _texts(self, places: list[str], text_field: str, context: Context) -> Iterator[str]:
        files = spread(context.files(places), _FILES)
        for given in files:
            yield from read_texts(given, Options(text_field=text_field), self.corpus.extractor, _RECORDS // len(files))

    def _passages(self, tag: str, places: list[str], context: Context) -> list[str]:
        passages = _PASSAGE.findall(" ".join(" ".join(text.split()) for text in self._texts(places, "text", context)))
        if len(passages) < _FEWEST_PASSAGES:
            message = (
                f"needs at least {_FEWEST_PASSAGES * (PASSAGE_CHARACTERS + 20):,} characters of text; 200 kB is enough"
            )
            raise InputError(message, f"corpus.language_samples.{tag}")
        return spread(passages, _PASSAGES)

    def _derive_profiles(self, sample: list[Drawn], context: Context, output: Folder) -> list[str]:
        given = self.corpus.profiles_from
        found = profiles.read_profiles(context.files([given])[0]) if given else {}
        if stored := context.learnt.get(profiles.PROFILES_FILE):
            found = json.loads(stored.read())["languages"]
        chains = [FilterChain.of(self.corpus, index, context) for index in range(len(self.corpus.sources))]
        clean: dict[str, list[Document]] = defaultdict(list)
        filtered: dict[str, list[Document]] = defaultdict(list)
        for document, source, _ in sample if self.corpus.profiles != "built_in" else ():
            document = replace(document, label=context.identify(document.text))
            if context.wants(document.language) and self.derives(document.language):
                is_filtered = any(listed.filter.profiled_as for listed in chains[source].filters(document))
                (filtered if is_filtered else clean)[document.tag].append(document)
        notes = []
        for tag in sorted(filtered.keys() - found.keys()):
            language = split_tag(tag)[0]
            confident = [document for document in filtered[tag] if document.identified().score >= _CONFIDENT_SCORE]
            for reference, documents in (("clean sources", clean[tag]), ("confident pages", confident + clean[tag])):
                prose = list(islice(filter(profiles.looks_like_prose, documents), _REFERENCE_DOCUMENTS))
                if entry := profiles.derive(language, prose, context):
                    found[tag] = {"reference": reference, **entry}
                    break
            if tag not in found and context.languages and len(filtered[tag]) >= profiles.FEWEST_DOCUMENTS:
                notes.append(f"Too little prose in {tag} to derive its profile, so its filters have wide limits")
        if found:
            output.write_json(profiles.PROFILES_FILE, {"format": profiles.FORMAT, "languages": found})
        return notes

    def _train_classifiers(self, sample: list[Drawn], context: Context, output: Folder) -> None:
        stored = context.learnt.get(classifier.THRESHOLDS)
        thresholds = json.loads(stored.read()) if stored else {}
        listed = [one for one in self.corpus.all_filters() if isinstance(one.filter, classifier.QualityClassifier)]
        for settings, key in ((one.filter, one.key) for one in listed):
            assert isinstance(settings, classifier.QualityClassifier)
            name, context = classifier.model_name(settings, context), context.knowing(output.written)
            if name in context.learnt and (
                not settings.keep_share or str(settings.keep_share) in thresholds.get(name, {})
            ):
                continue
            keys = {one.key for one in listed if one.filter == settings}
            raw = list(islice(self._reaching(keys, sample, context), _EXAMPLES))
            texts = (
                text[: classifier.CHARACTERS] for text in self._texts(settings.trusted, settings.text_field, context)
            )
            trusted = heapq.nsmallest(_EXAMPLES, texts, key=lambda text: _rank(text, context))
            for count, what in ((len(trusted), "the trusted text"), (len(raw), "what the filters before it keep")):
                if count < _FEWEST_EXAMPLES:
                    message = f"the classifier needs {_FEWEST_EXAMPLES} documents, and found {count} in {what}"
                    raise InputError(message, f"{key}.trusted")
            if name not in output.written:
                output.write(name, classifier.train([text for text, _ in raw], trusted).tobytes())
            if share := settings.keep_share:
                weights = np.frombuffer(output.written[name].read(), "<f4").reshape(classifier.FOLDS, -1)
                scores, counts = np.array([(classifier.score(text, weights), weight) for text, weight in raw]).T
                lowest = np.quantile(scores, 1 - share, weights=counts, method="inverted_cdf") if share < 1 else 0
                thresholds.setdefault(name, {})[str(share)] = float(lowest)
                output.write_json(classifier.THRESHOLDS, thresholds)

    def _reaching(self, keys: set[str], sample: list[Drawn], context: Context) -> Iterator[tuple[str, float]]:
        """The texts as the filters before one of these leave them. A source that is spared it is no bad example."""
        chains = [FilterChain.of(self.corpus, index, context) for index in range(len(self.corpus.sources))]
        for original, source, weight in sample:
            filters = chains[source].filters(original)
            before, document = (
                list(takewhile(lambda one: one.key not in keys, filters)),
                replace(original, annotations=[]),
            )
            if len(before) < len(filters) and not FilterChain(before, before, context).failure(document):
                yield document.text, weight


def _rank(text: str, context: Context) -> int:
    return xxh3_64_intdigest(text.encode(), context.seed + 1)
