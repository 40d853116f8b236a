"""The whole config, and the rules that span its sections."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated

from pydantic import AfterValidator, Field, PrivateAttr

from orchestrator.config.corpus import CorpusConfig
from orchestrator.config.origins import Origins
from orchestrator.config.section import How, Location, Section
from orchestrator.config.tokenizer import TokenizerConfig, TokensConfig
from orchestrator.config.training import (
    OBJECTIVE_OF,
    CheckpointConfig,
    ModelConfig,
    ObjectiveConfig,
    TrainConfig,
)

Seed = Annotated[int, Field(ge=0, lt=2**63)]

ALTERNATIVES = {
    "corpus": ("from", "sources"),
    "tokenizer": ("from", "kind"),
    "train": ("steps", "tokens", "epochs"),
}
"""Keys of a section that exclude each other. Setting one drops the inherited others."""


def _check_name(name: str) -> str:
    if not name or name[0] == "." or len(name.encode(errors="replace")) > 200 or not name.isprintable() or "/" in name:
        raise ValueError("names a folder: it needs 1 to 200 bytes of printable text, with no '/' and no '.' in front")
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
    model: ModelConfig = ModelConfig.model_construct()
    objective: ObjectiveConfig = ObjectiveConfig.model_construct()
    train: TrainConfig | None = None
    checkpoint: CheckpointConfig = CheckpointConfig.model_construct()

    _origins: Origins = PrivateAttr(default_factory=Origins)

    @property
    def objective_kind(self) -> str:
        return self.objective.kind or OBJECTIVE_OF[self.model.architecture]

    def _conflicts(self) -> Iterator[tuple[str, str, tuple[str, ...]]]:
        """Yields (key, message, the other keys that the finding rests on)."""
        for section, keys in ALTERNATIVES.items():
            settings = getattr(self, section)
            chosen = settings.model_dump(exclude_unset=True, exclude_none=True) if settings else {}
            given = [key for key in keys if key in chosen]
            if len(given) > 1:
                yield f"{section}.{given[1]}", f"cannot be set together with {section}.{given[0]}", ()
        if self.corpus is None:
            yield "corpus", "is required: it says where the text comes from", ()
        elif not self.corpus.sources and not self.corpus.from_:
            yield "corpus.sources", "needs at least one source", ("corpus.from",)
        architecture = self.model.architecture
        if self.objective_kind != OBJECTIVE_OF[architecture]:
            message = f"{architecture} trains with '{OBJECTIVE_OF[architecture]}', not '{self.objective_kind}'"
            yield "objective.kind", message, ("model.architecture",)
