"""Lets a run keep the steps that an earlier release built for it, for as long as its config asks for the same.

A step whose version has gone up has another fingerprint, and so has all that follows it. Without this, an upgrade would
train every finished run again.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

from pydantic import TypeAdapter, ValidationError

from orchestrator.config.corpus import FilterEntry, SourceContext
from orchestrator.config.schema import Config
from orchestrator.corpus.inputs import select_inputs
from orchestrator.corpus.sources.listing import summarised
from orchestrator.pipeline.fingerprints import Record, inputs_of
from orchestrator.pipeline.graph import steps_of
from orchestrator.pretrained import EMBEDDINGS
from orchestrator.steps.step import Lock, Step
from orchestrator.store.inputs import InputFile

_FILTERS_SINCE_VERSION_1: list[tuple[list[object], list[object]]] = [
    (["fineweb"], ["auto"]),
    (["fix_unicode", "fineweb"], ["auto"]),
    ([{"url_blocklist": {"lists": []}}], []),
    ([{"quality_classifier": {"trusted": [], "pareto": 9}}], []),
    ([{"c4": {"word_blocklist": {"lists": []}}}], ["c4"]),
]
"""What the default and the recipes gave for `corpus.filters` then, and what the same config file gives now."""
_EARLIER_DEFAULTS = {("corpus", "extractor"): "precise", ("tokens", "word_segmenter"): "none"}
"""By section and key."""


def keeping_downloads(config: Config, lock: Lock) -> Config:
    """A run that has begun to copy a crawl into the store goes on with that copy, unless its config says otherwise."""
    if not config.corpus or not any(name.startswith("commoncrawl-") for name in lock.steps):
        return config
    sources = [
        source.model_copy(update={"keep_warc": True})
        if f"commoncrawl-{index}" in lock.steps and getattr(source, "keep_warc", False) is None
        else source
        for index, source in enumerate(config.corpus.sources)
    ]
    return config.model_copy(update={"corpus": config.corpus.model_copy(update={"sources": sources})})


class Migration:
    def __init__(self, lock: Lock, today: Config) -> None:
        self._lock, self._today = lock, today

    def keeps(self, pin: Record, step: Step, needs: list[str], inputs: list[InputFile]) -> bool:
        """Whether `pin` is what an earlier release made of the very thing that `step` asks for."""
        # Before models were moved, a tokenizer that was named beside one had to have its vocabulary: nothing to move.
        unmoved = [found for need, found in zip(step.needs, needs, strict=False) if need.kind != EMBEDDINGS]
        if pin["version"] >= step.version or pin["needs"] not in (needs, unmoved):
            return False
        inputs = summarised(inputs, "") if step.kind == "extract" else inputs  # As `_readings` has them.
        return any(
            then.settings == step.settings and _contents(inputs) in map(_contents, self._readings(config, then, pin))
            for config in self._configs
            for then in steps_of(config)
            if then.name == step.name
        )

    @cached_property
    def _configs(self) -> list[Config]:
        """The lock does not say what was written and what was a default, so it may stand for either of two configs."""
        try:
            config = keeping_downloads(Config.model_validate(self._lock.config), self._lock)
        except ValidationError:
            return []
        for (name, key), then in _EARLIER_DEFAULTS.items():
            old, new = getattr(config, name), getattr(self._today, name)
            if old and new and getattr(old, key) == then and key not in new.model_fields_set:
                config = config.model_copy(update={name: old.model_copy(update={key: getattr(new, key)})})
        filters = TypeAdapter(list[FilterEntry]).validate_python
        return [config] + [
            config.model_copy(update={"corpus": config.corpus.model_copy(update={"filters": filters(now)})})
            for then, now in _FILTERS_SINCE_VERSION_1
            if config.corpus and config.corpus.filters == filters(then)
        ]

    def _readings(self, config: Config, step: Step, pin: Record) -> Iterator[list[InputFile]]:
        """The files that were read, and those of them that would be now: a folder's README no longer is."""
        yield summarised(inputs_of(pin), "") if step.kind == "extract" else inputs_of(pin)
        if step.kind == "extract":
            context = SourceContext(config, step.argument)
            yield summarised(context.source.select(inputs_of(pin), context), "")
        elif step.kind == "corpus" and config.corpus:
            yield select_inputs(config.corpus, inputs_of(pin))


def _contents(files: list[InputFile]) -> list[tuple[int, str]]:
    return [(file.size, file.digest) for file in files]
