"""The whole config."""

from __future__ import annotations

import re
from typing import Annotated

from pydantic import AfterValidator, Field, PrivateAttr

from orchestrator.config.compatibility import MASKING, OBJECTIVES_OF
from orchestrator.config.corpus import CorpusConfig
from orchestrator.config.evaluate import EvaluateConfig
from orchestrator.config.knowledge import KnowledgeConfig
from orchestrator.config.model import ModelConfig
from orchestrator.config.objective import ObjectiveConfig
from orchestrator.config.origins import Origins
from orchestrator.config.published import PublishedConfig
from orchestrator.config.section import How, Location, Section
from orchestrator.config.tokenizer import TokenizerConfig, TokensConfig
from orchestrator.config.training import CheckpointConfig, TrainConfig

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
    tokenizer: TokenizerConfig | None = None
    tokens: TokensConfig | None = None
    knowledge: KnowledgeConfig | None = None
    model: ModelConfig = ModelConfig.model_construct()
    objective: ObjectiveConfig = ObjectiveConfig.model_construct()
    train: TrainConfig | None = None
    checkpoint: CheckpointConfig = CheckpointConfig.model_construct()
    evaluate: EvaluateConfig | None = None
    published: Annotated[PublishedConfig | None, How] = None
    reasons: Annotated[dict[str, str], How] = {}
    """Why a choice was made, by its dotted key, such as `objective.unit`. The model card and the report show them."""

    _origins: Origins = PrivateAttr(default_factory=Origins)

    @property
    def objective_kind(self) -> str | None:
        """None where it follows from a pretrained model, which has to be looked up."""
        return self.objective.kind or (None if self.model.pretrained else OBJECTIVES_OF[self.model.architecture][0])

    @property
    def masks_tokens(self) -> bool:
        return self.objective_kind in (None, *MASKING)

    @property
    def run_url(self) -> str:
        return f"{self.store.rstrip('/')}/runs/{self.name}"

    def blame(self, key: str, message: str) -> str:
        """`message`, after the file and line where `key` was set."""
        return self._origins.blame(key, message)
