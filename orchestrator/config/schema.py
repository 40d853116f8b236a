"""The whole config, and where each of its keys was set."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, Field, PrivateAttr, SerializeAsAny, ValidationInfo, field_validator

from orchestrator.config.corpus import CorpusConfig, Files
from orchestrator.config.evaluate import EvaluateConfig
from orchestrator.config.model import ModelConfig, ObjectiveConfig
from orchestrator.config.scaling import Chosen
from orchestrator.config.section import How, Location, Section, by_kind
from orchestrator.config.tokenizer import DEFAULT_KIND, TokenizerConfig, TokensConfig
from orchestrator.config.training import CheckpointConfig, TrainConfig

if TYPE_CHECKING:
    from orchestrator.objectives.base import Objective
else:
    Objective = ObjectiveConfig


@dataclass
class Origins:
    file: str = ""
    """What to name for a key that was set nowhere."""
    places: dict[str, str] = field(default_factory=dict, compare=False)
    """`file:line` by dotted key. List entries are numbered from 0."""
    layers: dict[str, int] = field(default_factory=dict, compare=False)
    """By dotted key, which layer set it last: each file is one, after those that it extends, and the overrides are."""
    layer: int = 0
    """The layer that is being laid."""
    automatic: dict[str, Chosen] = field(default_factory=dict, compare=False)
    """What was put in place of each `auto`."""
    has_recipe: bool = field(default=False, compare=False)
    """Whether one of the layers is a shipped recipe."""

    def is_overruled(self, key: str, by: Iterable[str]) -> bool:
        """Whether `key` is only inherited by the layer that set one of the others."""
        return any(self.layers.get(other, 0) > self.layers.get(key, 0) for other in by)

    def blame(self, key: str, message: str) -> str:
        holder = key
        while holder and holder not in self.places:
            holder = holder.rpartition(".")[0]
        return ": ".join(part for part in (self.places.get(holder, self.file), key, message) if part)


class PublishedConfig(Section):
    title: str
    """The published model's name."""
    citation: str
    """Its paper and its code."""
    data: str = ""
    """The text that it was trained on."""
    parameters: int | None = None
    """Its number of parameters, at the recipe's size."""
    scores: dict[str, float] = {}
    """What its authors report, in percent unless the name says otherwise."""
    unconfirmed: list[str] = []
    """The recipe's values that could not be checked in the authors' paper or code."""
    differences: list[str] = []
    """Where the recipe knowingly departs from them."""


class KnowledgeConfig(Section):
    """A knowledge graph, for the objectives that read one."""

    triples: Files = []
    """Text files with a head, a relation and a tail on each line, separated by tabs."""
    aliases: Files = []
    """Text files with a name and its entity on each line, separated by a tab, or FewRel's files. With none, an entity's
    own spelling is its name.
    """
    anchors: Files = []
    """Wikipedia dumps. The text of a link becomes a name of the entity whose name is the title that it leads to."""
    dimensions: Annotated[int, Field(ge=4, multiple_of=4)] = 100
    """The size of TransE's vectors."""
    epochs: Annotated[int, Field(ge=1)] = 30
    """TransE's passes over the triples."""
    shuffle: bool = False
    """Shuffles the triples' tails: the control that shows whether the graph's facts matter."""


Seed = Annotated[int, Field(ge=0, lt=2**63)]


def _check_name(name: str) -> str:
    if (
        not name
        or name[0] == "."
        or len(name.encode(errors="replace")) > 200
        or re.search(r"[/\x00-\x1f\x7f\ud800-\udfff]", name)
    ):
        raise ValueError("names a folder: it needs 1 to 200 bytes, no '/' or control character, and no '.' first")
    return name


class Config(Section):
    name: Annotated[str, How, AfterValidator(_check_name)] = "run"
    """The run is kept at `<store>/runs/<name>`. By default, the name of the config file."""
    store: Location = "store"
    """A folder or an fsspec URL such as `s3://bucket/prefix`, which holds everything that runs produce."""
    seed: Seed = 0
    """Seeds training: initial weights, the order of examples, masks and dropout."""
    data_seed: Seed = 0
    """Seeds the stages before training: sampling, hashing and the validation split."""
    corpus: CorpusConfig | None = None
    tokenizer: Annotated[SerializeAsAny[TokenizerConfig], by_kind(TokenizerConfig, DEFAULT_KIND)] | None = None
    tokens: TokensConfig | None = None
    knowledge: KnowledgeConfig | None = None
    model: ModelConfig = ModelConfig.model_construct()
    objective: SerializeAsAny[Objective] = Field(default_factory=dict)  # type: ignore[assignment]
    train: TrainConfig | None = None
    checkpoint: CheckpointConfig = CheckpointConfig.model_construct()
    evaluate: EvaluateConfig | None = None
    published: Annotated[PublishedConfig | None, How] = None
    reasons: Annotated[dict[str, str], How] = {}
    """Why a choice was made, by its dotted key, such as `objective.unit`. The model card and the report show them."""

    _origins: Origins = PrivateAttr(default_factory=Origins)

    @field_validator("objective", mode="before")
    @classmethod
    def _choose_objective(cls, data: Any, info: ValidationInfo) -> Any:
        """A pretrained model has yet to be looked up, so its objective is checked as the default's, with no kind."""
        if not isinstance(data, dict):
            return data
        model = info.data.get("model") or ModelConfig()
        kind = data.get("kind") or model.chosen_architecture.objective
        return Objective.choose(kind, data | {"kind": data.get("kind") if model.pretrained else kind})

    @property
    def objective_kind(self) -> str | None:
        """None where it follows from a pretrained model, which has to be looked up."""
        return self.objective.kind

    @property
    def is_recipe(self) -> bool:
        """A recipe loads and plans without its text and other files, so that it can be looked at."""
        return self._origins.has_recipe or self.published is not None

    @property
    def automatic(self) -> dict[str, Chosen]:
        return self._origins.automatic

    @property
    def run_url(self) -> str:
        return f"{self.store.rstrip('/')}/runs/{self.name}"

    def blame(self, key: str, message: str) -> str:
        """`message`, after the file and line where `key` was set."""
        return self._origins.blame(key, message)


def train_settings(config: Config) -> TrainConfig:
    assert config.train is not None
    return config.train


def source_weights(config: Config) -> list[float]:
    """Empty when all are 1, as they are for a corpus that is used `from` elsewhere."""
    weights = [source.weight for source in config.corpus.sources] if config.corpus else []
    return weights if any(weight != 1 for weight in weights) else []


def models_named(config: Config) -> dict[str, tuple[str, str]]:
    """The models from elsewhere that training reads, by the name of their step: the source, and the key that has it."""
    start = {"pretrained": (config.model.pretrained, "model.pretrained")} if config.model.pretrained else {}
    return start | {name: (source, f"objective.{name}") for name, source in config.objective.other_models().items()}


def models_keeping_vocabulary(config: Config) -> dict[str, tuple[str, str]]:
    """Those of `models_named` that must read the run's tokens as they are. The first brings the default tokenizer."""
    moves = config.model.new_vocabulary and config.train
    return {name: model for name, model in models_named(config).items() if not (moves and name == "pretrained")}
