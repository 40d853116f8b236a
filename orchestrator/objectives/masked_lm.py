"""Masked language modelling on `[CLS] text [SEP]`, with or without a sentence task."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.config.objective import ObjectiveConfig
from orchestrator.config.schema import Config
from orchestrator.data import masking
from orchestrator.data.packing import Cut, PackedSequences, Rows
from orchestrator.data.sentences import PairSequences, SentenceSequences, is_negative
from orchestrator.data.shards import Part
from orchestrator.errors import InputError
from orchestrator.models.architectures.base import Architecture
from orchestrator.models.forward import Predictor, summed_cross_entropy
from orchestrator.objectives.base import Batch, Models, Needs, Objective
from orchestrator.store.cache import FileCache
from orchestrator.tokenization.text import Vocabulary

NO_LABEL = -100


class SentenceLoss(Predictor):
    def __init__(self, model: Any, architecture: Architecture) -> None:
        super().__init__(model, architecture)
        self._rows = 0
        if architecture.sentence_head is None:  # BERT's pooler and classifier. They lie outside the exported model.
            width = model.config.hidden_size
            self.sentence_head = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2))
        elif architecture.pointwise_from:
            model.base_model.pooler.register_forward_pre_hook(self._restore_rows)

    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:  # type: ignore[override]
        return self.losses(batch)[0]

    def losses(self, batch: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], Any]:
        """The terms, and the backbone's output."""
        inputs = dict(batch)
        labels, sentence_labels = inputs.pop("labels", None), inputs.pop("sentence_labels", None)
        self._rows, width = batch["input_ids"].shape
        every = torch.arange(self._rows * width, device=batch["input_ids"].device)
        inputs["positions"] = torch.cat([every[::width], batch.get("positions", every)])
        hidden, output = self.encode(**inputs)
        logits = self.logits(hidden[self._rows :])
        if labels is None:
            return {"logits": logits}, output
        terms = {"tokens": summed_cross_entropy(logits, labels)}
        if sentence_labels is not None:
            own = self.architecture.sentence_head
            choice = (
                self.model.get_submodule(own.module)(output.pooler_output)
                if own
                else self.sentence_head(hidden[: self._rows])
            )
            terms["sentences"] = nn.functional.cross_entropy(
                choice.float(), sentence_labels, ignore_index=NO_LABEL, reduction="sum"
            )
        return terms, output

    def _restore_rows(self, module: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
        """The last layer has left one row of predicted positions, which each sequence's [CLS] opens."""
        return (inputs[0][0, : self._rows, None],)


# Short passes are cut down to a multiple of this, which keeps a GPU's tensor cores at work.
_WIDTH_MULTIPLE = 8


class MaskedLM(Objective):
    def __init__(self, config: Config, vocabulary: Vocabulary, models: Models, needs: Needs) -> None:
        super().__init__(config, vocabulary, models, needs)
        if vocabulary.mask is None:
            raise InputError("has no mask token, which masked language modelling needs", "tokenizer.pretrained")
        self._mask, self._has_task = vocabulary.mask, self.settings.sentence_task != "none"
        self._is_ordinary = np.ones(vocabulary.size, bool)
        self._is_ordinary[list(vocabulary.special)] = False
        self._ordinary = np.flatnonzero(self._is_ordinary)

    @property
    def predicted_share(self) -> float:
        return self.settings.mask_rate

    @property
    def model_class(self) -> str:
        own = self.architecture.sentence_head
        return own.model_class if own and self._has_task else self.architecture.model_class

    def learner(self, model: Any) -> nn.Module:
        return SentenceLoss(model, self.architecture) if self._has_task else super().learner(model)

    def label_counts(self, batch: Batch) -> dict[str, int]:
        pairs = {"sentences": int((batch["sentence_labels"] != NO_LABEL).sum())} if self._has_task else {}
        return super().label_counts(batch) | pairs

    def reference_objective(self) -> Objective:
        fixed = self.config.model_copy(update={"objective": ObjectiveConfig(unit="word"), "train": None})
        return MaskedLM(fixed, self.vocabulary, self.models, self.needs)

    def cut(self, sequence_length: int) -> Cut:
        return Cut(sequence_length - 2, copies=self.settings.copies if self.settings.masking == "static" else None)

    def sequences(
        self, parts: Sequence[Part], weights: np.ndarray, length: int, seed: int, cache: FileCache
    ) -> PackedSequences:
        if self.settings.format == "packed":
            return super().sequences(parts, weights, length, seed, cache)
        kind = PairSequences if self.settings.has_pairs else SentenceSequences
        return kind(parts, weights, self.cut(length), seed, cache, self.settings, self.vocabulary.sep)

    def batch(self, rows: Rows, validation: bool = False) -> Batch:
        settings, (tokens, word_starts, present) = self.settings, self._frame(rows)
        chosen = self._choose(tokens, word_starts, rows.keys)
        shares = settings.masked_share, settings.random_share
        shown = masking.hide(tokens, chosen, rows.keys, self._mask, self._ordinary, shares)
        # A token that was left as it is can be copied, which would flatter the validation loss.
        positions = np.flatnonzero(shown == self._mask if validation else chosen)

        batch = {"input_ids": shown, "positions": positions, "labels": tokens.ravel()[positions]}
        if self.isolate:
            ends = tokens == self.vocabulary.sep
            batch["documents"] = np.cumsum(ends, axis=1) - ends
        elif not present.all():
            batch["attention_mask"] = present
        if settings.has_pairs and not validation:
            batch["token_type_ids"] = self._segments(tokens, present)
        if self._has_task and not validation:
            batch["sentence_labels"] = np.where(rows.lengths > 0, is_negative(rows.keys), NO_LABEL)
        return batch

    def _segments(self, tokens: np.ndarray, present: np.ndarray) -> np.ndarray:
        ends = tokens == self.vocabulary.sep
        return ((np.cumsum(ends, axis=1) - ends > 0) & present).astype(np.int64)

    def _choose(self, tokens: np.ndarray, word_starts: np.ndarray, keys: np.ndarray) -> np.ndarray:
        unit, longest = self.settings.unit, self.settings.longest_ngram if self.settings.unit == "ngram" else 1
        unit_starts = np.ones_like(word_starts) if unit == "subword" else word_starts
        return masking.choose(self._is_ordinary[tokens], unit_starts, keys, self.settings.mask_rate, longest)

    def _frame(self, rows: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The tokens between [CLS] and [SEP], where words start among them, and which are no padding."""
        ids, width = self.vocabulary, rows.tokens.shape[1] + 2
        if self.settings.format != "packed":
            width = min(width, _WIDTH_MULTIPLE * -(-(int(rows.lengths.max()) + 2) // _WIDTH_MULTIPLE))
        tokens, word_starts = np.zeros((len(rows.keys), width), np.int64), np.zeros((len(rows.keys), width), bool)
        tokens[:, 1:-1], word_starts[:, 1:-1] = rows.tokens[:, : width - 2], rows.word_starts[:, : width - 2]
        present = np.arange(width) < rows.lengths[:, None] + 2
        tokens[:, 0] = ids.cls
        tokens[np.arange(len(tokens)), rows.lengths + 1] = ids.sep
        tokens[~present] = ids.pad
        return tokens, word_starts, present
