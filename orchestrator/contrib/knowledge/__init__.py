"""Training with a knowledge graph: the steps that prepare it, and the base of ERNIE's and KagNet's objectives."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar

from orchestrator.contrib.knowledge.graph import FILE, KnowledgeGraph
from orchestrator.plugins import InputFile, KnowledgeConfig, Objective, Step, find_files

if TYPE_CHECKING:
    from orchestrator.plugins import Config, Learner, Problems


class KnowledgeObjective(Objective):
    """Trains a BERT that carries the graph of the `knowledge` section."""

    family, only_architectures, modeling = "mlm", ("bert",), f"{__name__}.modeling"
    reads_knowledge, needs_all_positions, isolates_documents, pipeline = True, True, False, None
    inflected: ClassVar[bool] = False
    """Whether the inflected forms of a name count as its mentions."""

    def missing_files(self, config: Config) -> Problems:
        if not (config.knowledge and config.knowledge.triples):
            yield "knowledge.triples", f"is required for '{self.kind}'"

    def steps(self, config: Config, tokenizer: Step) -> list[Step]:
        """The graph and its vectors are one step. Its names in one tokenizer's ids are another."""
        settings = config.knowledge or KnowledgeConfig()
        graph = Step(
            name="graph",
            stage="tokens",
            kind="graph",
            version=2,
            settings=settings.identity("knowledge") | {"data_seed": config.data_seed},
            build="orchestrator.contrib.knowledge.build:build_graph",
            find_inputs=partial(_find, settings, "triples"),
            config_key="knowledge.triples",
        )
        names = Step(
            name="knowledge",
            stage="tokens",
            kind="knowledge",
            version=2,
            settings={"inflected": self.inflected},
            build="orchestrator.contrib.knowledge.build:build_names",
            needs=(graph, tokenizer),
            find_inputs=partial(_find, settings, "aliases", "anchors"),
            config_key="knowledge",
        )
        return [names]

    @cached_property
    def knowledge(self) -> KnowledgeGraph:
        return KnowledgeGraph.from_bytes(self._graph_file())

    def configure(self, model_config: Any) -> None:
        model_config.entity_size = (self.spec.config.knowledge or KnowledgeConfig()).dimensions

    def model_files(self) -> dict[str, bytes]:
        return super().model_files() | {FILE: self._graph_file()}

    def _graph_file(self) -> bytes:
        result = self.spec.needs["knowledge"]
        assert result
        return result.files[FILE].read()

    def prepare(self, learner: Learner) -> None:
        super().prepare(learner)
        if learner.model.device.type != "meta":  # A skeleton needs no graph, and for `plan` there may be none yet.
            learner.model.set_graph(self.knowledge)


def _find(settings: KnowledgeConfig, *names: str) -> list[InputFile]:
    from orchestrator.plugins import choose_files

    return [
        replace(file, digest=f"{name} {file.digest}", name="")
        for name in names
        for index, place in enumerate(getattr(settings, name))
        for file in choose_files(place, find_files(place, f"knowledge.{name}.{index}")).files
    ]
