"""The `objective` section."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field

from orchestrator.config.section import AddedLater, How, Location, Pretrained, Section

Share = Annotated[float, Field(ge=0, le=1)]
InputFormat = Literal["packed", "full_sentences", "doc_sentences", "segment_pair", "sentence_pair"]
Kind = Literal[
    "mlm", "clm", "replaced_tokens", "distillation", "layer_distillation",
    "span_corruption", "permutation", "both_ways", "entities", "reasoning",
]  # fmt: skip

LOSS_WEIGHTS = {
    "replaced_tokens": {"tokens": 1.0, "replaced": 50.0},
    "distillation": {"tokens": 2.0, "predictions": 5.0, "cosine": 1.0},
    "layer_distillation": {"embeddings": 1.0, "states": 1.0, "attention": 1.0},
}
"""The published weights of the terms of each loss that has several."""


class ObjectiveConfig(Section):
    kind: Kind | None = None
    """What is learnt: masked tokens, the next token, or the objective of ELECTRA, DistilBERT, TinyBERT, T5, XLNet,
    ELMo, ERNIE or KagNet. By default, the one that the architecture is made for.
    """
    masking: Literal["dynamic", "static"] = "dynamic"
    """`mlm`: masks are drawn afresh each time that an example is seen, or recur after `copies` epochs."""
    copies: Annotated[int, Field(ge=1), AddedLater(10)] = 10
    """`static`: the number of masks that an example has, as if the corpus had been written out this often."""
    unit: Literal["subword", "word", "ngram"] = "subword"
    """`mlm`: mask single pieces, all the pieces of a word together, or runs of whole words."""
    longest_ngram: Annotated[int, Field(ge=1, le=100), AddedLater(3)] = 3
    """`ngram`: the most words in a run. A run of n words is drawn in proportion to 1/n."""
    mask_rate: Annotated[float, Field(gt=0, lt=1)] = 0.15
    """The share of tokens to predict, for every objective but `clm`."""
    masked_share: Annotated[Share, AddedLater(0.8)] = 0.8
    """`mlm`: the share of the predicted tokens that become `[MASK]`."""
    random_share: Annotated[Share, AddedLater(0.1)] = 0.1
    """`mlm`: the share of them that become a random piece. The rest stay as they are."""
    sentence_task: Literal["none", "nsp", "sop"] = "none"
    """`mlm`: also predict whether the second segment is from another document, or whether the two are swapped."""
    input_format: Annotated[InputFormat, AddedLater("packed")] = "packed"
    """`mlm`: documents end to end and cut anywhere, or one of RoBERTa's four formats. A sentence task needs pairs, so
    with one, all but `sentence_pair` mean `segment_pair`.
    """
    short_share: Annotated[Share, AddedLater(0.1)] = 0.1
    """`segment_pair`: the share of sequences that get a random shorter length, as in BERT."""
    loss_weights: Annotated[dict[str, Annotated[float, Field(ge=0)]], AddedLater({})] = {}
    """Other weights than the published ones for the terms of a loss, such as `{replaced: 25}`."""
    generator_share: Annotated[float, Field(gt=0, le=1), AddedLater(1 / 3)] = 1 / 3
    """`replaced_tokens`: the generator's width as a share of the model's, rounded to heads of 64."""
    teacher: Annotated[Pretrained | None, How] = None
    """`distillation`, `layer_distillation`: the model to learn from, named as in `model.pretrained`. It brings its
    tokenizer.
    """
    start_from_teacher: Annotated[bool, AddedLater(True)] = True
    """`distillation`: the student starts from the teacher's embeddings and some of its layers, where they fit."""
    temperature: Annotated[float, Field(gt=0), AddedLater(2.0)] = 2.0
    """`distillation`: what both models' logits are divided by."""
    mean_span: Annotated[float, Field(ge=1), AddedLater(3.0)] = 3.0
    """`span_corruption`: the mean number of tokens in a hidden span."""
    memory_share: Annotated[float, Field(ge=0, le=4), AddedLater(0.75)] = 0.75
    """`permutation`: how much of the text before a sequence it remembers, as a share of its length."""
    questions: Annotated[Location | None, How] = None
    """`reasoning`: the multiple-choice questions to train on, in a format that `evaluate` knows by its content."""

    @property
    def format(self) -> InputFormat:
        is_overruled = self.sentence_task != "none" and self.input_format != "sentence_pair"
        return "segment_pair" if is_overruled else self.input_format

    @property
    def has_pairs(self) -> bool:
        return self.format in ("segment_pair", "sentence_pair")

    def identity(self, prefix: str, *, without: Iterable[str] = ()) -> dict[str, Any]:
        return Section.identity(self.model_copy(update={"input_format": self.format}), prefix, without=without)
