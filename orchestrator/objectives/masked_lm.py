"""Masked language modelling, and the parts of it that other encoders' objectives share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field

from orchestrator.config.model import NeverIgnored
from orchestrator.data.masking import choose, hide
from orchestrator.data.packing import Cut, PackedSequences, Rows, frame, places_to_compute
from orchestrator.data.sentences import PairSequences, SentenceFormat, SentenceSequences, is_negative
from orchestrator.data.shards import Part
from orchestrator.errors import InputError
from orchestrator.objectives.base import Batch, Objective, Problems
from orchestrator.steps.step import Result
from orchestrator.store.cache import FileCache

if TYPE_CHECKING:
    from torch import Tensor

    from orchestrator.config.schema import Config
    from orchestrator.models.forward import Learner

NO_LABEL = -100
Share = Annotated[float, Field(ge=0, le=1)]
InputFormat = Literal["packed", "full_sentences", "doc_sentences", "segment_pair", "sentence_pair"]

_LINES_SHUFFLED = "needs sentences in their order, and the lines of this corpus are shuffled: no two are related"


class EncoderObjective(Objective):
    """Reads `[CLS] text [SEP]`, or a pair of segments."""

    family = "mlm"

    input_format: Annotated[InputFormat, NeverIgnored] = "packed"
    """Documents end to end and cut anywhere, or one of RoBERTa's four formats. A sentence task needs pairs, so with
    one, all but `sentence_pair` mean `segment_pair`.
    """
    short_share: Share = 0.1
    """`segment_pair`: the share of sequences that get a random shorter length, as in BERT."""

    @property
    def format(self) -> str:
        return self.input_format

    def cut(self, sequence_length: int) -> Cut:
        return Cut(sequence_length - 2)

    def sequences(
        self, parts: Sequence[Part], weights: np.ndarray, length: int, seed: int, cache: FileCache
    ) -> PackedSequences:
        if self.format == "packed":
            return super().sequences(parts, weights, length, seed, cache)
        kind = PairSequences if self.reads_pairs else SentenceSequences
        return kind(parts, weights, self.cut(length), seed, cache, self.sentence_format(), self.vocabulary.sep)

    def sentence_format(self) -> SentenceFormat:
        return SentenceFormat(self.format, self.short_share, "none")

    def frame(self, rows: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The tokens, where words start among them, and which are not padding."""
        return frame(rows, self.vocabulary, trim=self.format != "packed")

    def token_types(self, tokens: np.ndarray, present: np.ndarray) -> np.ndarray:
        ends = tokens == self.vocabulary.sep
        return ((np.cumsum(ends, axis=1) - ends > 0) & present).astype(np.int64)


class TokenSelection(Objective):
    """Chooses the tokens to predict."""

    unit: Literal["subword", "word", "ngram"] = "subword"
    """Mask single pieces, all the pieces of a word together, or runs of whole words."""
    longest_ngram: Annotated[int, Field(ge=1, le=100)] = 3
    """`ngram`: the most words in a run. A run of n words is drawn in proportion to 1/n."""
    mask_rate: Annotated[float, Field(gt=0, lt=1)] = 0.15
    """The share of tokens to predict."""

    @property
    def predicted_share(self) -> float:
        return self.mask_rate

    @cached_property
    def is_ordinary(self) -> np.ndarray:
        """For each id, whether it is not a special token."""
        return ~np.isin(np.arange(self.vocabulary.size), self.vocabulary.special)

    def select(self, tokens: np.ndarray, word_starts: np.ndarray, keys: np.ndarray) -> np.ndarray:
        unit_starts = np.ones_like(word_starts) if self.unit == "subword" else word_starts
        longest = self.longest_ngram if self.unit == "ngram" else 1
        return choose(self.is_ordinary[tokens], unit_starts, keys, self.mask_rate, longest)


class MaskingObjective(EncoderObjective, TokenSelection):
    """Hides the chosen tokens as BERT does, and has them as its labels."""

    masks_tokens = True

    masking: Literal["dynamic", "static"] = "dynamic"
    """Masks are drawn afresh each time that an example is seen, or recur after `copies` epochs."""
    copies: Annotated[int, Field(ge=1)] = 10
    """`static`: the number of masks that an example has, as if the corpus had been written out this often."""
    masked_share: Share = 0.8
    """The share of the predicted tokens that become `[MASK]`."""
    random_share: Share = 0.1
    """The share of them that become a random piece. The rest stay as they are."""

    def conflicts(self, config: Config) -> Problems:
        if self.masked_share + self.random_share > 1 + 1e-9:
            yield "objective.random_share", "and objective.masked_share add up to more than 1"

    def check_vocabulary(self) -> None:
        if self.vocabulary.mask is None:
            raise InputError("has no mask token, which masked language modelling needs", "tokenizer.pretrained")

    def cut(self, sequence_length: int) -> Cut:
        return Cut(sequence_length - 2, copies=self.copies if self.masking == "static" else None)

    @cached_property
    def ordinary_ids(self) -> np.ndarray:
        return np.flatnonzero(self.is_ordinary)

    def batch(self, rows: Rows, validation: bool = False) -> Batch:
        mask, (tokens, word_starts, present) = self.vocabulary.mask, self.frame(rows)
        assert mask is not None
        chosen = self.select(tokens, word_starts, rows.keys)
        shown = hide(tokens, chosen, rows.keys, mask, self.ordinary_ids, (self.masked_share, self.random_share))
        # A token that was left as it is can be copied, which would flatter the validation loss.
        positions = np.flatnonzero(shown == mask if validation else chosen)

        batch = {"input_ids": shown, "positions": positions, "labels": tokens.ravel()[positions]}
        if self.isolate:
            ends = tokens == self.vocabulary.sep
            batch["documents"] = np.cumsum(ends, axis=1) - ends
        elif self.format != "packed" or not present.all():
            batch["attention_mask"] = present
        if self.reads_pairs and not validation:
            batch["token_type_ids"] = self.token_types(tokens, present)
        return batch

    def reference_objective(self) -> Objective:
        without_isolation = self.spec.config.model_copy(update={"train": None})
        return MaskedLM(unit="word").bound_to(replace(self.spec, config=without_isolation))


class MaskedLM(MaskingObjective):
    """Masked language modelling, as in BERT, with or without a sentence task."""

    pipeline, isolates_documents = "fill-mask", True

    sentence_task: Annotated[Literal["none", "nsp", "sop"], NeverIgnored] = "none"
    """Also predict whether the second segment is from another document, or whether the two are swapped."""

    @property
    def has_task(self) -> bool:
        return self.sentence_task != "none"

    @property
    def format(self) -> str:
        return "segment_pair" if self.has_task and self.input_format != "sentence_pair" else self.input_format

    @property
    def unpads(self) -> bool:
        """Whether its rows are padded, and the layers can leave that out. A subclass may expect its states in rows."""
        is_padded = self.format != "packed" and not self.isolate
        return is_padded and self.spec.architecture.unpads and type(self) is MaskedLM

    def identity(self, prefix: str, *, without: Iterable[str] = ()) -> dict[str, Any]:
        return super().identity(prefix, without=without) | {f"{prefix}.input_format".lstrip("."): self.format}

    def conflicts(self, config: Config) -> Problems:
        yield from super().conflicts(config)
        if self.has_task and config.train and config.corpus and config.corpus.shuffle_lines:
            yield "objective.sentence_task", f"{_LINES_SHUFFLED}. Set it to none, or corpus.shuffle_lines to false"

    def check(self, config: Config) -> None:
        if self.has_task and config.corpus and config.corpus.from_:
            corpus = Result.open(config.corpus.from_.rstrip("/"))
            if corpus and corpus.summary.get("lines_shuffled"):
                raise InputError(_LINES_SHUFFLED, "objective.sentence_task")

    def sentence_format(self) -> SentenceFormat:
        return SentenceFormat(self.format, self.short_share, self.sentence_task)

    def batch(self, rows: Rows, validation: bool = False) -> Batch:
        batch = super().batch(rows, validation)
        if self.has_task and not validation:
            batch["sentence_labels"] = np.where(rows.lengths > 0, is_negative(rows.keys), NO_LABEL)
        if self.unpads and not validation:
            batch["present"] = places_to_compute(batch["attention_mask"])  # Finding them on a device would be a wait.
        return batch

    def label_counts(self, batch: Batch) -> dict[str, int]:
        pairs = {"sentences": int((batch["sentence_labels"] != NO_LABEL).sum())} if self.has_task else {}
        return super().label_counts(batch) | pairs

    def model_class(self) -> str:
        own = self.spec.architecture.sentence_head
        return own.model_class if own and self.has_task else super().model_class()

    def prepare(self, learner: Learner) -> None:
        from torch import nn

        if self.has_task and learner.architecture.sentence_head is None:  # BERT's pooler and classifier.
            width = learner.model.config.hidden_size
            learner.sentence_head = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2))
        elif self.has_task and learner.drops_positions:
            # The last layer leaves one row of predicted positions, which starts with each sequence's [CLS].
            pooler = learner.model.base_model.pooler
            pooler.register_forward_pre_hook(lambda module, inputs: (inputs[0][0, : learner.rows, None],))

    def loss(self, learner: Learner, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if self.has_task:
            return self.loss_and_output(learner, batch)[0]
        if not self.holds_logits:
            return {"tokens": learner.predicted_loss(batch)}
        return {"tokens": self.token_loss(learner, learner.predict(batch), batch["labels"])}

    @property
    def holds_logits(self) -> bool:
        return super().holds_logits or type(self).token_loss is not MaskedLM.token_loss

    def token_loss(self, learner: Learner, logits: Tensor, labels: Tensor) -> Tensor:
        """The sum over the predicted tokens."""
        return learner.cross_entropy(logits, labels)

    def loss_and_output(self, learner: Learner, batch: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], Any]:
        """The terms for tokens and sentences, and the backbone's output."""
        import torch

        from orchestrator.models.forward import inputs_of

        inputs = inputs_of(batch)
        rows, width = batch["input_ids"].shape
        firsts = torch.arange(rows, device=batch["input_ids"].device) * width
        positions = torch.cat([firsts, inputs.pop("positions")])
        if self.holds_logits:
            hidden, logits, output = learner.states_and_logits(inputs.pop("input_ids"), positions, rows, **inputs)
            terms = {"tokens": self.token_loss(learner, logits, batch["labels"])}
        else:
            hidden, output = learner.encode(inputs.pop("input_ids"), positions, **inputs)
            terms = {"tokens": learner.head_loss(hidden[rows:], batch["labels"])}
        if (labels := batch.get("sentence_labels")) is not None:
            if own := learner.architecture.sentence_head:
                choice = learner.model.get_submodule(own.module)(output.pooler_output)
            else:
                choice = learner.sentence_head(hidden[:rows])
            terms["sentences"] = torch.nn.functional.cross_entropy(
                choice.float(), labels, ignore_index=NO_LABEL, reduction="sum"
            )
        return terms, output
