"""The steps of the `corpus` stage: one that extracts each source's text, and one that cleans it all."""

from __future__ import annotations

from functools import cache, partial
from typing import TYPE_CHECKING

from orchestrator.config.corpus import CorpusConfig, SourceContext
from orchestrator.config.schema import Config
from orchestrator.corpus.inputs import find_inputs
from orchestrator.errors import require_extra
from orchestrator.steps.step import Step
from orchestrator.store.filesystem import is_local

if TYPE_CHECKING:
    from orchestrator.corpus.filtering import Context


def source_steps(config: Config) -> list[Step]:
    """One step for each entry of `corpus.sources`, in order."""
    assert config.corpus
    return [
        Step(
            name=f"extract-{index}",
            stage="corpus",
            kind="extract",
            version=3,
            settings=source.fingerprint_settings(context),
            build="orchestrator.corpus.sources.extract:build",
            needs=source.needs(context),
            find_inputs=partial(source.find_inputs, context),
            notes=context.notes,
            argument=index,
            config_key=context.key(),
        )
        for index, source in enumerate(config.corpus.sources)
        for context in [SourceContext(config, index)]
    ]


def corpus_step(config: Config) -> Step:
    corpus = config.corpus
    assert corpus
    settings = corpus.identity("corpus", without=["sources", "extractor", *["profiles"] * (corpus.profiles == "auto")])
    settings |= {f"corpus.sources.{index}.name": name for index, name in enumerate(source_names(corpus))}
    for index, source in enumerate(corpus.sources):
        if source.filters is not None:
            settings[f"corpus.sources.{index}.filters"] = [entry.identity("") for entry in source.filters]
    return Step(
        name="corpus",
        stage="corpus",
        kind="corpus",
        version=3,
        settings=settings | {"data_seed": config.data_seed},
        build="orchestrator.corpus.build:build",
        needs=() if corpus.from_ else tuple(source_steps(config)),
        find_inputs=partial(find_inputs, corpus),
        check=partial(check, config),
        adopted_from=corpus.from_,
    )


def source_names(corpus: CorpusConfig) -> list[str]:
    return [source.name or f"source-{index}" for index, source in enumerate(corpus.sources)]


def check(config: Config) -> None:
    """Checks the filters' files, model and code now, so that a mistake does not wait for hours of extraction."""
    corpus = config.corpus
    assert corpus

    @cache
    def get_context() -> Context:
        from orchestrator.corpus.filtering import Context

        return Context.of(config, find_inputs(corpus))

    if corpus.language_model:
        require_extra("fasttext", "fasttext", "corpus.language_model")
    for listed in corpus.all_filters():
        listed.filter.check(listed.key, get_context)
    if corpus.profiles_from and is_local(corpus.profiles_from):
        from orchestrator.corpus.profiles import read_profiles

        read_profiles(get_context().files([corpus.profiles_from])[0])
    if corpus.language_model and is_local(corpus.language_model):
        get_context().identify("")
