"""Cleans the sample, and says what each rule does to it and what the whole corpus will take."""

from __future__ import annotations

import json
import tempfile
import time
from collections import Counter, defaultdict
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

from orchestrator.config.corpus import CorpusConfig, SourceContext
from orchestrator.config.schema import Config
from orchestrator.config.tokenizer import TokenizerConfig
from orchestrator.corpus.dedup import methods_of
from orchestrator.corpus.document import Document, parquet_bytes, to_table
from orchestrator.corpus.filtering import Context, FilterChain
from orchestrator.corpus.filters import Check
from orchestrator.corpus.inputs import find_inputs
from orchestrator.corpus.learning import CHARACTERS, Drawn, Learner
from orchestrator.corpus.profiles import PROFILES_FILE, summary_of
from orchestrator.corpus.steps import check, source_names
from orchestrator.errors import InputError
from orchestrator.preview.sampling import Sample, draw
from orchestrator.preview.tokens import tokens_per_byte
from orchestrator.store.folder import Folder

FORMAT = 1
SECONDS = 20
_EXAMPLES, _SHOWN_CHARACTERS = 3, 700
_TOKEN_BYTES, _KEY_BYTES = 2.25, 28


class Case(NamedTuple):
    check: Check
    document: Document
    text: str
    """As the rule saw it."""


def preview(config: Config) -> dict[str, Any]:
    """What `preview --json` prints. Counts are those expected of the whole corpus."""
    if not (corpus := config.corpus) or corpus.from_:
        raise InputError("has no sources to preview", "corpus")
    check(config)
    count = len(corpus.sources)
    samples = [draw(SourceContext(config, index), SECONDS / count, 1 / count) for index in range(count)]
    notes = [f"{name} {one.note}" for name, one in zip(source_names(corpus), samples, strict=True) if one.note]
    tokenizer = config.tokenizer or TokenizerConfig.default()
    if tokenizer.pretrained or tokenizer.from_ or (config.model.pretrained and not config.model.new_vocabulary):
        notes.append(
            f"tokens are counted for a new vocabulary of {tokenizer.vocab_size:,}, and yours may take far more"
        )
    drawn = [
        Drawn(replace(document, text=document.text[:CHARACTERS]), index, sample.weight)
        for index, sample in enumerate(samples)
        for document in sample.documents
    ]
    if not drawn:
        raise InputError("; ".join(["the sample holds no text", *notes]), "corpus.sources")
    with tempfile.TemporaryDirectory() as scratch:
        context, learnt = Context.of(config, find_inputs(corpus)), Folder(scratch)
        notes += Learner(corpus).learn(drawn, context, learnt)
        found = _Trial(corpus, context.knowing(learnt.written), samples).findings(tokenizer.vocab_size)
        stored = learnt.written.get(PROFILES_FILE)
        profiles = summary_of(json.loads(stored.read())) if stored else {}
    return {"format": FORMAT, "name": config.name, "sampled": len(drawn), "notes": notes, **found, "profiles": profiles}


class _Trial:
    def __init__(self, corpus: CorpusConfig, context: Context, samples: list[Sample]) -> None:
        self._corpus, self._context, self._samples = corpus, context, samples
        self._dropped: dict[str, float] = defaultdict(float, sum((one.dropped for one in samples), Counter()))
        self._failed: dict[str, list[Case]] = defaultdict(list)
        self._passed: dict[str, list[Case]] = defaultdict(list)
        self._totals: dict[str, float] = defaultdict(float)

    def findings(self, vocabulary_size: int) -> dict[str, Any]:
        kept = [pair for index, sample in enumerate(self._samples) for pair in self._filter(index, sample)]
        kept = self._deduplicate(kept)
        totals, sources, languages = self._totals, list[dict[str, Any]](), Counter[str]()
        for index, (name, sample) in enumerate(zip(source_names(self._corpus), self._samples, strict=True)):
            own, weight = [document for document, source in kept if source == index], sample.weight
            figures = {
                "documents_in": weight * len(sample.documents) + sample.dropped.total(),
                "documents_out": weight * len(own),
                "bytes_out": weight * sum(len(document.text.encode()) for document in own),
            }
            sources.append({"name": name} | {key: round(value) for key, value in figures.items()})
            totals["corpus"] += weight * len(parquet_bytes(to_table(own)))
            totals["seconds"] += sample.seconds
            for document in own:
                languages[document.language] += weight  # type: ignore[assignment]
        size = sum(source["bytes_out"] for source in sources)
        texts = [[document.text for document, source in kept if source == index] for index in range(len(sources))]
        for source, rate in zip(sources, tokens_per_byte(texts, size, vocabulary_size), strict=True):
            source["tokens"] = round(source["bytes_out"] * rate) + source["documents_out"]
        whole = {key: sum(source[key] for source in sources) for key in (*figures, "tokens")}
        storage = {"text": totals["text"], "corpus": totals["corpus"], "tokens": _TOKEN_BYTES * whole["tokens"]}
        return whole | {
            "core_seconds": round(totals["seconds"], 1),
            "storage": {key: round(value) for key, value in storage.items()},
            "sources": sources,
            "languages": {code: round(count) for code, count in languages.most_common()},
            "rules": [
                self._rule(rule)
                for rule in sorted(
                    {*self._dropped, *self._passed}, key=lambda rule: (-self._dropped.get(rule, 0), rule)
                )
            ],
        }

    def _filter(self, index: int, sample: Sample) -> list[tuple[Document, int]]:
        chain, kept = FilterChain.of(self._corpus, index, self._context), []
        for document in sample.documents[:3]:  # Loads the kernels, which the whole corpus does only once too.
            chain.failure(replace(document, annotations=[]))
        began = time.monotonic()
        self._totals["text"] += sample.weight * len(parquet_bytes(to_table(sample.documents)))
        for document in sample.documents:
            checks: list[Check] = []
            text = document.text
            if failure := chain.failure(document, on_pass=checks.append):
                self._dropped[failure.rule] += sample.weight
                self._failed[failure.rule].append(Case(failure, document, text))
                continue
            kept.append((document, index))
            for passed in checks:
                if passed.threshold not in (None, ""):
                    self._passed[passed.rule].append(Case(passed, document, text))
        self._totals["seconds"] += sample.weight * (time.monotonic() - began)
        return kept

    def _deduplicate(self, kept: list[tuple[Document, int]]) -> list[tuple[Document, int]]:
        """A copy is found only if its original is in the sample too."""
        table = to_table([replace(document, row=row) for row, (document, _) in enumerate(kept)])
        weight = sum(self._samples[source].weight for _, source in kept) / max(len(kept), 1)
        for method in methods_of(self._corpus, self._context):
            method.keys(table[:1], 0)
            began = time.monotonic()
            keys = method.keys(table, 0)
            table, _, dropped, _ = method.remove(table, method.find_matches(keys))
            self._totals["seconds"] += weight * (time.monotonic() - began)
            self._totals["corpus"] += weight * _KEY_BYTES * len(keys.key)
            for document in dropped:
                self._dropped[method.reason] += self._samples[kept[document.row][1]].weight
                self._failed[method.reason].append(Case(Check(method.reason, False), document, document.text))
        left = zip(table["row"].to_pylist(), table["text"].to_pylist(), strict=True)
        return [(replace(kept[row][0], text=text), kept[row][1]) for row, text in left]

    def _rule(self, rule: str) -> dict[str, Any]:
        failed, passed = (sorted(cases.get(rule, ()), key=_distance) for cases in (self._failed, self._passed))
        return {
            "rule": rule,
            "dropped": round(self._dropped.get(rule, 0)),
            "dropped_examples": [*map(self._example, failed[:_EXAMPLES])],
            "kept_examples": [*map(self._example, passed[:_EXAMPLES])],
        }

    def _example(self, case: Case) -> dict[str, Any]:
        def redact(text: str) -> str:
            return reduce(lambda text, listed: listed.filter.redact(text), self._corpus.all_filters(), text)

        _, _, value, threshold = case.check
        is_cut = len(case.text) > _SHOWN_CHARACTERS
        return {
            "place": case.document.url or f"{case.document.source}, {case.document.id}",
            "value": redact(value)[:_SHOWN_CHARACTERS] if isinstance(value, str) else value,
            "threshold": threshold,
            "text": redact(case.text[: 2 * _SHOWN_CHARACTERS])[:_SHOWN_CHARACTERS] + "…" * is_cut,
        }


def _distance(case: Case) -> float:
    _, _, value, threshold = case.check
    return abs(value - threshold) if isinstance(value, int | float) and isinstance(threshold, int | float) else 0
