"""The step that makes the corpus."""

from __future__ import annotations

from functools import partial

from orchestrator.config.corpus import CorpusConfig
from orchestrator.config.edits import PythonFilter
from orchestrator.config.schema import Config
from orchestrator.corpus.inputs import find_inputs
from orchestrator.sources.steps import source_steps
from orchestrator.steps.step import Step
from orchestrator.store.filesystem import is_local


def corpus_step(config: Config) -> Step:
    corpus = config.corpus
    assert corpus
    settings = corpus.identity("corpus", without=("sources", "extractor"))
    settings |= {f"corpus.sources.{index}.name": name for index, name in enumerate(source_names(corpus))}
    return Step(
        name="corpus",
        stage="corpus",
        kind="corpus",
        version=1,
        settings=settings | {"data_seed": config.data_seed},
        build="orchestrator.corpus.build:build",
        needs=() if corpus.from_ else tuple(source_steps(config)),
        find_inputs=partial(find_inputs, corpus),
        check=partial(_check, config),
        adopted_from=corpus.from_,
    )


def source_names(corpus: CorpusConfig) -> list[str]:
    return [source.name or f"source-{index}" for index, source in enumerate(corpus.sources)]


def _check(config: Config) -> None:
    """Loads the user's model and code now, so that a mistake in them does not wait for hours of extraction."""
    corpus = config.corpus
    assert corpus
    functions = [entry.settings for entry in corpus.filters if isinstance(entry.settings, PythonFilter)]
    model = corpus.language_model if corpus.language_model and is_local(corpus.language_model) else None
    if functions or model:
        from orchestrator.corpus.context import Context
        from orchestrator.corpus.filters.python import load_function

        context = Context.of(config, find_inputs(corpus))
        for settings in functions:
            load_function(settings, context)
        if model:
            context.identify("")
