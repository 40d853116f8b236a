"""The `objective` section."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field

from orchestrator.config.section import AddedLater, Section

Share = Annotated[float, Field(ge=0, le=1)]
InputFormat = Literal["packed", "full_sentences", "doc_sentences", "segment_pair", "sentence_pair"]


class ObjectiveConfig(Section):
    kind: Literal["mlm", "clm"] | None = None
    """Masked language modelling, or next-token prediction. By default, the one that the architecture is made for."""
    masking: Literal["dynamic", "static"] = "dynamic"
    """`mlm`: masks are drawn afresh each time that an example is seen, or recur after `copies` epochs."""
    copies: Annotated[int, Field(ge=1), AddedLater(10)] = 10
    """`static`: the number of masks that an example has, as if the corpus had been written out this often."""
    unit: Literal["subword", "word", "ngram"] = "subword"
    """`mlm`: mask single pieces, all the pieces of a word together, or runs of whole words."""
    longest_ngram: Annotated[int, Field(ge=1, le=100), AddedLater(3)] = 3
    """`ngram`: the most words in a run. A run of n words is drawn in proportion to 1/n."""
    mask_rate: Annotated[float, Field(gt=0, lt=1)] = 0.15
    """`mlm`: the share of tokens to predict."""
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

    @property
    def format(self) -> InputFormat:
        is_overruled = self.sentence_task != "none" and self.input_format != "sentence_pair"
        return "segment_pair" if is_overruled else self.input_format

    @property
    def has_pairs(self) -> bool:
        return self.format in ("segment_pair", "sentence_pair")

    def identity(self, prefix: str, *, without: Iterable[str] = ()) -> dict[str, Any]:
        return Section.identity(self.model_copy(update={"input_format": self.format}), prefix, without=without)
