"""The graph and its vectors are one step. Its names in one tokenizer's ids are another."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from orchestrator.config.knowledge import KnowledgeConfig
from orchestrator.config.schema import Config
from orchestrator.corpus.inputs import Input
from orchestrator.corpus.sources.choosing import choose_files
from orchestrator.steps.step import Step
from orchestrator.store.inputs import InputFile, find_files


def settings_of(config: Config) -> KnowledgeConfig:
    assert config.knowledge is not None
    return config.knowledge


def knowledge_step(config: Config, tokenizer: Step) -> Step:
    settings = settings_of(config)
    graph = Step(
        name="graph",
        stage="tokens",
        kind="graph",
        version=2,
        settings=settings.identity("knowledge") | {"data_seed": config.data_seed},
        build="orchestrator.knowledge.graph:build",
        find_inputs=partial(_find, settings, "triples"),
        config_key="knowledge.triples",
    )
    return Step(
        name="knowledge",
        stage="tokens",
        kind="knowledge",
        version=2,
        settings={"inflected": config.objective.kind == "reasoning"},
        build="orchestrator.knowledge.names:build",
        needs=(graph, tokenizer),
        find_inputs=partial(_find, settings, "aliases", "anchors"),
        config_key="knowledge",
    )


def inputs_of(files: list[InputFile], name: str) -> list[Input]:
    return [Input(file, f"knowledge.{name}") for file in files if file.digest.split()[0] == name]


def _find(settings: KnowledgeConfig, *names: str) -> list[InputFile]:
    return [
        replace(file, digest=f"{name} {file.digest}", name="")
        for name in names
        for index, place in enumerate(getattr(settings, name))
        for file in choose_files(place, find_files(place, f"knowledge.{name}.{index}")).files
    ]
