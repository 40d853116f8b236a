"""The steps of the `corpus` stage: one that extracts each source's text, and one that cleans it all."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from orchestrator.config.corpus import CorpusConfig, SourceContext
from orchestrator.config.schema import Config
from orchestrator.corpus.inputs import find_inputs
from orchestrator.corpus.sources.listing import find_source_inputs, is_listing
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
            version=6,
            settings=source.fingerprint_settings(context),
            build="orchestrator.corpus.sources.build:build",
            needs=source.needs(context),
            find_inputs=partial(find_source_inputs, context),
            grows=_has_more_files,
            downloads=source.downloads(context),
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
        version=5,
        settings=settings | {"data_seed": config.data_seed},
        build="orchestrator.corpus.build:build",
        needs=() if corpus.from_ else tuple(source_steps(config)),
        find_inputs=partial(find_inputs, corpus),
        grows=_has_more_text if can_grow(corpus) else None,
        check=partial(check, config),
        adopted_from=corpus.from_,
    )


def _has_more_files(before: Mapping[str, Any], now: Mapping[str, Any], grown: list[bool]) -> bool:
    """Of a listing, only the step itself can tell whether it starts with the earlier files."""
    old, new = ([(file["size"], file["digest"], file.get("name")) for file in side["inputs"]] for side in (before, now))
    is_longer = bool(old and new) and (new[: len(old)] == old or is_listing(now["inputs"][0]["digest"]))
    return (
        is_longer
        and before["settings"] == now["settings"]
        and not now["needs"]
        and now["settings"].get("corpus.sources.max_bytes") is None
    )


def can_grow(corpus: CorpusConfig) -> bool:
    """What these two do to a document depends on the text after it too."""
    return not (corpus.decontaminate or corpus.shuffle_lines)


def _has_more_text(before: Mapping[str, Any], now: Mapping[str, Any], grown: list[bool]) -> bool:
    count = len(before["needs"])
    further = tuple(f"corpus.sources.{index}." for index in range(count, len(now["needs"])))
    settings = {key: value for key, value in now["settings"].items() if not key.startswith(further)}
    old, new = (
        [file["digest"] for file in side["inputs"] if not file["digest"].startswith(further)] for side in (before, now)
    )
    kept = [
        was == need or has_grown for was, need, has_grown in zip(before["needs"], now["needs"], grown, strict=False)
    ]
    return settings == before["settings"] and old == new and sum(kept) == count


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
