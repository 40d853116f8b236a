"""Runs documents through a config's filters, counts the drops, and samples them in `rejects/<reason>.jsonl`."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import product
from typing import Any, TypeVar

from xxhash import xxh3_64_intdigest

from orchestrator.config.corpus import CorpusConfig, Filter, ListedFilter, split_tag
from orchestrator.config.schema import Config
from orchestrator.corpus.detector import with_detectors
from orchestrator.corpus.document import Document, Label, Profile
from orchestrator.corpus.filters import Check
from orchestrator.corpus.inputs import Input, inputs_by_place
from orchestrator.corpus.languages import Identifier, guess_with_cld2, load_fasttext
from orchestrator.corpus.profiles import PROFILES_FILE, load_profiles
from orchestrator.steps.job import KEPT_OF_A_LIST, WORK, Job
from orchestrator.steps.pages import store
from orchestrator.store.folder import Folder, StoredFile
from orchestrator.store.inputs import InputFile

Settings = TypeVar("Settings")
Loaded = TypeVar("Loaded")


@dataclass
class Context:
    """What a filter may use beside its document and its settings."""

    languages: tuple[str, ...] = ()
    seed: int = 0
    language_model: str | None = None
    inputs: dict[str, list[Input]] = field(default_factory=dict)
    scripts: dict[str, list[str]] = field(default_factory=dict)
    """For the languages that are wanted only in some scripts."""
    sampled: tuple[str, ...] = ()
    """The languages for which a detector is trained."""
    learnt: dict[str, StoredFile] = field(default_factory=dict)
    """What was learnt from a sample of the sources, by its name in the corpus: detectors, profiles and classifiers."""

    @classmethod
    def of(cls, config: Config, inputs: list[InputFile]) -> Context:
        corpus = config.corpus
        assert corpus
        scripts = defaultdict(list)
        for code, script in map(split_tag, corpus.languages):
            scripts[code].append(script)
        return cls(
            tuple(scripts),
            config.data_seed,
            corpus.language_model,
            inputs_by_place(corpus, inputs),
            {code: listed for code, listed in scripts.items() if all(listed)},
            tuple(split_tag(tag)[0] for tag in corpus.language_samples),
        )

    def wants(self, language: str) -> bool:
        return not self.languages or language in self.languages

    def files(self, places: Iterable[str]) -> list[Input]:
        """The files that paths in the settings stand for."""
        return [given for place in places for given in self.inputs[place]]

    def once(self, load: Callable[[Settings, Context], Loaded], settings: Settings) -> Loaded:
        """`load(settings, context)`, which each worker calls only once."""
        key = (load, id(settings))
        if key not in self._loaded:
            self._loaded[key] = (load(settings, self), settings)  # Held, so that its id stays its own.
        return self._loaded[key][0]

    def identify(self, text: str) -> Label:
        return self.guess(text, ())[0]

    @cached_property
    def guess(self) -> Identifier:
        base: Identifier = guess_with_cld2
        if self.language_model:
            base = load_fasttext(self.files([self.language_model]), self.languages, self.sampled)
        return with_detectors(base, self.learnt)

    @cached_property
    def profiles(self) -> dict[str, Profile]:
        return load_profiles(json.loads(self.learnt[PROFILES_FILE].read())) if PROFILES_FILE in self.learnt else {}

    def adapted(self, filter: Filter, document: Document) -> Filter:
        """The filter with the thresholds of the document's language."""
        if not (self.profiles and filter.profiled_as):
            return filter
        key = (id(filter), id(profile := document.profile))
        if key not in self._loaded:
            self._loaded[key] = (filter.with_thresholds(profile.thresholds.get(filter.profiled_as, {})), filter)
        return self._loaded[key][0]

    def knowing(self, files: Mapping[str, StoredFile]) -> Context:
        return replace(self, learnt={**self.learnt, **files})

    @cached_property
    def _loaded(self) -> dict[tuple[Any, int], Any]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}


OnEdit = Callable[[str, str, str], None]
"""Takes the name of a filter that changed a text, and the text before and after."""
OnPass = Callable[[Check], None]


@dataclass
class FilterChain:
    """The filters of one source."""

    for_web_pages: list[ListedFilter]
    for_other_text: list[ListedFilter]
    context: Context

    @classmethod
    def of(cls, corpus: CorpusConfig, source: int | None, context: Context) -> FilterChain:
        return cls(corpus.filters_for(source, web=True), corpus.filters_for(source, web=False), context)

    def failure(
        self, document: Document, on_edit: OnEdit = lambda *_: None, on_pass: OnPass | None = None
    ) -> Check | None:
        """The rule that drops the document, named `filter.rule`, or None."""
        document.identify, document.profiles = self.context.identify, self.context.profiles
        try:
            return next(self._failures(document, on_edit, on_pass), None)
        finally:
            document.forget_words()

    def filters(self, document: Document) -> list[ListedFilter]:
        return self.for_web_pages if document.web else self.for_other_text

    def lacks_profile(self, document: Document) -> bool:
        """Whether a derived profile for its language could have changed its fate."""
        is_judged = self.context.wants(document.language) and any(
            one.filter.profiled_as for one in self.filters(document)
        )
        return is_judged and not document.profile.thresholds

    def _failures(self, document: Document, on_edit: OnEdit, on_pass: OnPass | None) -> Iterator[Check]:
        if not document.text.strip():
            yield Check("empty", False)
        for name, filter, _ in self.filters(document):
            before = document.text
            for check in self.context.adapted(filter, document).apply(document, self.context) or ():
                if not check.passed:
                    yield check._replace(rule=f"{name}.{check.rule}")
                elif on_pass:
                    on_pass(check._replace(rule=f"{name}.{check.rule}"))
            if document.text != before:
                if not document.text.strip():
                    document.text = before
                    yield Check(f"{name}.nothing_left", False)
                on_edit(name, before, document.text)


SAMPLE_SIZE = KEPT_OF_A_LIST
SHOWN_CHARACTERS = 2000


class RejectLog:
    """What one task dropped and edited."""

    def __init__(self) -> None:
        self.dropped: Counter[str] = Counter()
        self.edited: Counter[str] = Counter()
        self._samples: dict[str, list[dict[str, Any]]] = defaultdict(list)

    def edit(self, name: str, before: str, after: str) -> None:
        self.edited[name] += 1

    def drop(self, document: Document, check: Check) -> None:
        self.dropped[check.rule] += 1
        sample = self._samples[check.rule]
        sample.append(
            {
                "id": document.id,
                "source": document.source,
                "url": document.url,
                "value": check.value[:SHOWN_CHARACTERS] if isinstance(check.value, str) else check.value,
                "threshold": check.threshold,
                "text": document.text[:SHOWN_CHARACTERS],
            }
        )
        if len(sample) > 4 * SAMPLE_SIZE:
            sample[:] = _draw(sample)

    def save(self, output: Folder, name: str) -> dict[str, Any]:
        """For a task's `totals`. Adding those up leaves, for each reason, the files that hold the lowest ranks."""
        if not self.dropped:
            return {}
        samples = {reason: _draw(found) for reason, found in self._samples.items()}
        file = store(output, f"{WORK}/rejects/{name}.json", json.dumps(samples).encode())
        return {"rejects": {reason: [[_rank(found[0]), *file.values()]] for reason, found in samples.items()}}


def write_samples(job: Job, holders: dict[str, list[Any]], filters: Sequence[Filter]) -> None:
    """`holders` is what `RejectLog.save` gave, added up."""
    inherited = (
        {name: file for name, file in job.parent.top_files.items() if name.startswith("rejects/")} if job.parent else {}
    )
    if holders or inherited:
        job.call("sampling rejects", partial(_merge, filters, inherited), holders)


def _merge(
    filters: Sequence[Filter], inherited: dict[str, StoredFile], holders: dict[str, list[Any]], output: Folder
) -> None:
    samples: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for name, file in inherited.items():
        samples[name.removeprefix("rejects/").removesuffix(".jsonl")] = [*map(json.loads, file.read().splitlines())]
    for name, size, checksum in sorted({tuple(file) for files in holders.values() for _, *file in files}):
        for reason, found in json.loads(StoredFile(output.url_of(name), size, checksum).read()).items():
            samples[reason] = _draw(samples[reason] + [reject for reject in found if reject not in samples[reason]])
    for reason, sample in samples.items():
        for reject, key, filter in product(sample, ("text", "value"), filters):
            if isinstance(reject[key], str):
                reject[key] = filter.redact(reject[key])
        lines = (json.dumps(reject, ensure_ascii=False) + "\n" for reject in sample)
        output.write(f"rejects/{reason}.jsonl", "".join(lines).encode())


def _draw(rejects: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(rejects, key=_rank)[:SAMPLE_SIZE]


def _rank(reject: dict[str, Any]) -> int:
    return xxh3_64_intdigest((reject["id"] + reject["text"]).encode())  # Many documents may share an id.
