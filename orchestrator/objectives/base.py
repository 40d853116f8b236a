"""The base class of objectives, and binding one to the model that it trains."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field, PrivateAttr, ValidationError

from orchestrator.config.model import ObjectiveConfig
from orchestrator.config.validation import architecture_conflicts
from orchestrator.data.packing import Cut, PackedSequences, Rows
from orchestrator.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from orchestrator.config.schema import Config
    from orchestrator.data.shards import Part
    from orchestrator.models.architectures import Architecture
    from orchestrator.models.building import ModelSpec
    from orchestrator.models.forward import Learner
    from orchestrator.models.loading import StoredModel
    from orchestrator.steps.step import Result, Step
    from orchestrator.store.cache import FileCache
    from orchestrator.tokenization.text import Vocabulary

Batch = dict[str, np.ndarray]
Problems = Iterator[tuple[str, str]]
"""Each is a dotted key, and what is wrong with it."""


class Objective(ObjectiveConfig):
    """Makes micro-batches from rows of tokens, and computes their loss. Its fields are the keys of `objective`.

    A subclass implements `cut` and `batch`, and overrides `loss` unless that is the cross-entropy of `labels` at
    `positions`.
    """

    family: ClassVar[str | None] = None
    """It trains the architectures that have this as their default objective. None: any."""
    only_architectures: ClassVar[tuple[str, ...]] = ()
    """Where it trains only some of those."""
    default_weights: ClassVar[Mapping[str, float]] = {}
    """The weights of the terms of its loss in training, which `loss_weights` can change."""
    predicts_pieces: ClassVar[bool] = True
    """Whether its labels are the text's own tokens, so that its loss compares with a unigram model's."""
    masks_tokens: ClassVar[bool] = False
    isolates_documents: ClassVar[bool] = False
    """Whether its batches honour `train.isolate_documents`."""
    needs_all_positions: ClassVar[bool] = False
    """Whether the last layer must also compute the positions that are not predicted."""
    compiles: ClassVar[bool] = True
    """False where it hooks into the layers, which compiled ones would not notice."""
    reads_corpus: ClassVar[bool] = True
    """If not, one of its `steps` is named `tokens`, and makes its examples."""
    reads_knowledge: ClassVar[bool] = False
    """Whether it uses the `knowledge` section."""
    pipeline: ClassVar[str | None] = None
    """The transformers pipeline that runs its export."""
    modeling: ClassVar[str | None] = None
    """The module that defines and registers its `model_class`, where transformers has none."""

    loss_weights: dict[str, Annotated[float, Field(ge=0)]] = {}
    """Other weights than the published ones for the terms of a loss, such as `{replaced: 25}`."""

    _spec: ModelSpec = PrivateAttr()

    # What loading and planning ask. `spec` is not there yet.

    @classmethod
    def suits(cls, architecture: Architecture) -> bool:
        is_listed = not cls.only_architectures or architecture.kind in cls.only_architectures
        return is_listed and cls.family in (None, architecture.objective)

    def conflicts(self, config: Config) -> Problems:
        """The settings that cannot go together."""
        return iter(())

    def missing_files(self, config: Config) -> Problems:
        """The files that it cannot run without. A recipe still loads and plans."""
        return iter(())

    def check(self, config: Config) -> None:
        """Raises InputError for what takes a look into the store. It runs before any work starts."""

    def other_models(self) -> dict[str, str]:
        """The pretrained models that it reads, by the key that names each. They turn up in `spec.models`."""
        return {}

    def steps(self, config: Config, tokenizer: Step) -> list[Step]:
        """Further steps that training needs. Their results turn up in `spec.needs`."""
        return []

    @property
    def format(self) -> str:
        return "packed"

    @property
    def reads_pairs(self) -> bool:
        return self.format.endswith("_pair")

    # The examples.

    def bound_to(self, spec: ModelSpec) -> Self:
        bound = self.model_copy()
        bound._spec = spec
        return bound

    @property
    def spec(self) -> ModelSpec:
        return self._spec

    @property
    def vocabulary(self) -> Vocabulary:
        return self._spec.vocabulary

    def check_vocabulary(self) -> None:
        """Raises InputError if the tokenizer lacks a token that it needs."""

    @property
    def isolate(self) -> bool:
        train = self.spec.config.train
        return bool(train and train.isolate_documents) and not self.reads_pairs

    def cut(self, sequence_length: int) -> Cut:
        """How the text is cut for sequences of this length."""
        raise NotImplementedError

    def sequences(
        self, parts: Sequence[Part], weights: np.ndarray, length: int, seed: int, cache: FileCache
    ) -> PackedSequences:
        """The training examples. Validation always takes packed text."""
        return PackedSequences(parts, weights, self.cut(length), seed, cache)

    def batch(self, rows: Rows, validation: bool = False) -> Batch:
        """One micro-batch. Rows of length 0 are padding, and get no label. Randomness must come from `rows.keys`."""
        raise NotImplementedError

    def reference_objective(self) -> Objective:
        """An objective whose validation batches suit this one's loss, and are the same under any settings."""
        return self

    def probe(self, input_ids: np.ndarray) -> Batch:
        """The exported model's arguments for one short text."""
        return {"input_ids": input_ids}

    # The loss.

    def prepare(self, learner: Learner) -> None:
        """Adds the modules that only training needs, as attributes. They are in checkpoints, and not in the export."""

    def logits(self, learner: Learner, batch: Mapping[str, Tensor]) -> Tensor:
        """For a batch without labels, they must be the exported model's."""
        return learner.predict(batch)

    def loss(self, learner: Learner, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Each term, summed over the micro-batch. Validation reports the term `tokens`."""
        if not self.holds_logits:
            return {"tokens": learner.predicted_loss(batch)}
        return {"tokens": learner.cross_entropy(self.logits(learner, batch), batch["labels"])}

    @property
    def holds_logits(self) -> bool:
        """Whether a micro-batch's logits are all in memory at once. Otherwise they are computed in chunks."""
        return type(self).logits is not Objective.logits or not self.spec.architecture.head

    def label_counts(self, batch: Batch) -> dict[str, int]:
        """What each term's sum is divided by, once it is added up over all ranks and micro-batches."""
        return {"tokens": len(batch["labels"])}

    @property
    def weights(self) -> dict[str, float]:
        return {**self.default_weights, **self.loss_weights}

    # Where it departs from the architecture's own model.

    def model_class(self) -> str:
        return self.spec.architecture.model_class

    def configure(self, model_config: Any) -> None:
        """Adds to the transformers config."""

    def inherited_weights(self, model: Any, note: Callable[[str], None]) -> Mapping[str, Tensor]:
        """The weights, by name, that do not start at random when there is no `model.pretrained`."""
        return {}

    def model_files(self) -> dict[str, bytes]:
        """What the export needs beside its weights and its config."""
        return self.spec.tokenizer_files()

    @property
    def predicted_share(self) -> float:
        """The share of tokens that go through the output head. With 0, there is no validation loss."""
        return 1.0

    def active_weights(self, learner: Learner) -> float:
        """The weights that a token is multiplied with in training. A forward pass alone counts as a third."""
        return learner.active_weights(self.predicted_share)


def objective_of(
    config: Config,
    vocabulary: Vocabulary,
    models: Mapping[str, StoredModel] | None = None,
    needs: Mapping[str, Result | None] | None = None,
) -> Objective:
    """The config's objective, bound to its model. With `model.pretrained`, only now is its kind certain."""
    from orchestrator.models.building import ModelSpec, architecture_of
    from orchestrator.models.new_vocabulary import moved_model

    start, objective = (models or {}).get("pretrained"), config.objective
    architecture = architecture_of(config.model, start.config if start else None)
    if objective.kind is None:
        try:
            objective = objective.choose(architecture.objective, objective.model_dump(exclude={"kind"}))
        except ValidationError as failure:
            error = failure.errors()[0]
            raise InputError(error["msg"], f"objective.{error['loc'][0]}") from None
    for key, message, _ in architecture_conflicts(config, objective, architecture):
        raise InputError(message, key)
    models, needs = dict(models or {}), needs or {}
    if start and config.model.new_vocabulary:
        models["pretrained"] = moved_model(start, vocabulary, needs.get("embeddings"))
    spec = ModelSpec(objective, config, architecture, vocabulary, models, needs)
    spec.objective = objective.bound_to(spec)
    spec.objective.check_vocabulary()
    return spec.objective


def is_text(batch: Mapping[str, Any]) -> Any:
    """Which tokens of an encoder's batch, of arrays or of tensors, count in the loss. A padding row has none."""
    if (present := batch.get("attention_mask")) is None:
        return batch["input_ids"] >= 0
    return present & present[:, 2:3]  # Such a row is [CLS] [SEP].


def text_tokens(batch: Batch) -> int:
    return int(is_text(batch).sum())
