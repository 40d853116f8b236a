"""ELMo's language model: one direction predicts each next word, and the other each word before."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.data.packing import Rows
from orchestrator.errors import InputError
from orchestrator.models.building import matrix_weights
from orchestrator.models.forward import summed_cross_entropy
from orchestrator.models.own.spelling import Speller
from orchestrator.objectives.base import Batch
from orchestrator.objectives.masked_lm import MaskedLM


class BothWays(MaskedLM):
    """Any word can be read. Those that can be predicted are the vocabulary's whole words, and the rest are [UNK]."""

    predicted_share = 1.0
    predicts_pieces = False

    @cached_property
    def model_config(self) -> Any:
        config = super().model_config
        if tokenizer := self.needs.get("tokenizer"):
            model = json.loads(tokenizer.files["tokenizer.json"].read())["model"]
            if model["type"] != "WordPiece":
                raise InputError("must be a kind of WordPiece, whose pieces show where words start", "tokenizer.kind")
            spellings = {number: piece for piece, number in model["vocab"].items()}
            config.pieces = [spellings.get(number, "?") for number in range(self.vocabulary.size)]
            config.special_ids = list(self.vocabulary.special)
        return config

    @cached_property
    def _speller(self) -> Speller:
        return Speller(self.model_config.pieces, self.vocabulary.special, self.model_config.word_width)

    def learner(self, model: Any) -> nn.Module:
        return BothWaysLoss(model)

    def active_weights(self, learner: Any) -> float:
        """As if each piece were a word."""
        convolutions = matrix_weights(learner.model.reader.convolutions) * (self.model_config.word_width - 1)
        return matrix_weights(learner) + convolutions + learner.softmax.weight.numel()

    def reference_objective(self) -> BothWays:
        return self

    def batch(self, rows: Rows, validation: bool = False) -> Batch:
        tokens, _, present = self._frame(rows)
        words = self._speller.words(tokens, present)
        has_next = (np.arange(1, words.ids.shape[1] + 1) < words.counts[:, None]) & (rows.lengths[:, None] > 0)
        positions, ids = np.flatnonzero(has_next), np.where(words.ids < 0, self.vocabulary.unk, words.ids).ravel()
        labels = np.concatenate([ids[positions + 1], ids[positions]])
        return {"input_ids": tokens, "attention_mask": present, "positions": positions, "labels": labels}


class BothWaysLoss(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        # Both directions share it. It is most of the weights and of no use afterwards, so the export leaves it out.
        self.softmax = nn.Linear(model.config.hidden_size // 2, model.config.vocab_size)

    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if "labels" not in batch:
            return {"logits": self.model(**batch).last_hidden_state.flatten(0, 1)}
        return {"tokens": summed_cross_entropy(self.logits(batch), batch["labels"])}

    def logits(self, batch: Mapping[str, Tensor]) -> Tensor:
        states, _ = self.model.read(batch["input_ids"], batch["attention_mask"])
        forwards, backwards = states[-1].flatten(0, 1).chunk(2, -1)
        return self.softmax(torch.cat([forwards[batch["positions"]], backwards[batch["positions"] + 1]]))
