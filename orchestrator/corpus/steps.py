"""The steps of the `corpus` stage: one that extracts each source's text, and one that cleans it all."""

from __future__ import annotations

from functools import partial

from orchestrator.config.corpus import Annotations, CorpusConfig, ListedFilter, PythonFilter
from orchestrator.config.schema import Config
from orchestrator.corpus.inputs import find_inputs
from orchestrator.corpus.sources.kinds import kind_of
from orchestrator.errors import InputError
from orchestrator.steps.step import Step
from orchestrator.store.filesystem import is_local


def source_steps(config: Config) -> list[Step]:
    """One step for each entry of `corpus.sources`, in order."""
    assert config.corpus
    kinds = [kind_of(config, index) for index in range(len(config.corpus.sources))]
    return [
        Step(
            name=f"extract-{kind.index}",
            stage="corpus",
            kind="extract",
            version=2,
            settings=kind.settings(),
            build="orchestrator.corpus.sources.extract:build",
            needs=kind.needs(),
            find_inputs=kind.find_inputs,
            notes=kind.notes,
            argument=kind.index,
            config_key=kind.key(),
        )
        for kind in kinds
    ]


def corpus_step(config: Config) -> Step:
    corpus = config.corpus
    assert corpus
    settings = corpus.identity("corpus", without=("sources", "extractor"))
    settings |= {f"corpus.sources.{index}.name": name for index, name in enumerate(source_names(corpus))}
    for index, source in enumerate(corpus.sources):
        if source.filters is not None:
            settings[f"corpus.sources.{index}.filters"] = [entry.identity("") for entry in source.filters]
    return Step(
        name="corpus",
        stage="corpus",
        kind="corpus",
        version=2,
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
    filters = corpus.all_filters()
    for listed in filters:
        _check_files(listed)
    functions = [listed.settings for listed in filters if isinstance(listed.settings, PythonFilter)]
    model = corpus.language_model if corpus.language_model and is_local(corpus.language_model) else None
    if functions or model:
        from orchestrator.corpus.filtering import Context
        from orchestrator.corpus.filters.python import load_function

        context = Context.of(config, find_inputs(corpus))
        for settings in functions:
            load_function(settings, context)
        if model:
            context.identify("")


def _check_files(listed: ListedFilter) -> None:
    name, settings, key = listed
    for setting, field in type(settings).model_fields.items():
        if field.is_required() and getattr(settings, setting) == []:
            raise InputError(f"is empty, so {name} could do nothing: name a file, or leave it out", f"{key}.{setting}")
    if isinstance(settings, Annotations) and "adult" in settings.drop and not settings.adult_lists:
        raise InputError("has `adult`, which no page can be while `adult_lists` is empty", f"{key}.drop")
