"""ELMo's architecture and objective. The model itself is in `modeling.py`, which imports torch."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from orchestrator.plugins import Architecture, EncoderObjective, InputError, Shape, matrix_weights

if TYPE_CHECKING:
    from torch import Tensor

    from orchestrator.plugins import Batch, Keys, Learner, Rows


class Elmo(Architecture):
    """ELMo (Peters et al. 2018): a character CNN under a forward and a backward LSTM."""

    model_class, model_type, modeling = "ElmoModel", "elmo", f"{__name__}.modeling"
    objective = "both_ways"
    head = ()
    dropouts = ("dropout",)
    positions, compiles = None, False
    sizes = {"base": Shape(2, 1024, 1), "large": Shape(2, 2048, 1)}
    only_frozen = "ELMo is used through a mix of its layers"
    fixed_vocabulary = "ELMo's vocabulary cannot grow"

    def derived(self, shape: Shape, length: int) -> Keys:
        filters = [max(1, shape.width // share) for share in (32, 32, 16, 8, 4, 2, 1)]
        return {"cell_size": 4 * shape.width, "filters": filters}


class BidirectionalLM(EncoderObjective):
    """ELMo's: one direction predicts each next word, and the other each word before.

    Any word can be read. Those that can be predicted are the vocabulary's whole words, and the rest are [UNK].
    """

    family, predicts_pieces = "both_ways", False

    def configure(self, model_config: Any) -> None:
        if tokenizer := self.spec.needs.get("tokenizer"):
            model = json.loads(tokenizer.files["tokenizer.json"].read())["model"]
            if model["type"] != "WordPiece":
                raise InputError("must be a kind of WordPiece, whose pieces show where words start", "tokenizer.kind")
            spellings = {number: piece for piece, number in model["vocab"].items()}
            model_config.pieces = [spellings.get(number, "?") for number in range(self.vocabulary.size)]
            model_config.special_ids = list(self.vocabulary.special)

    @cached_property
    def speller(self) -> Any:
        from orchestrator.contrib.elmo.modeling import Speller

        config = self.spec.model_config
        return Speller(config.pieces, self.vocabulary.special, config.word_width)

    def batch(self, rows: Rows, validation: bool = False) -> Batch:
        tokens, _, present = self.frame(rows)
        words = self.speller.words(tokens, present)
        has_next = (np.arange(1, words.ids.shape[1] + 1) < words.counts[:, None]) & (rows.lengths[:, None] > 0)
        positions, ids = np.flatnonzero(has_next), np.where(words.ids < 0, self.vocabulary.unk, words.ids).ravel()
        labels = np.concatenate([ids[positions + 1], ids[positions]])
        return {"input_ids": tokens, "attention_mask": present, "positions": positions, "labels": labels}

    def prepare(self, learner: Learner) -> None:
        from torch import nn

        # Both directions share it. It is most of the weights and of no use afterwards, so the export leaves it out.
        learner.softmax = nn.Linear(learner.model.config.hidden_size // 2, learner.model.config.vocab_size)

    def logits(self, learner: Learner, batch: Mapping[str, Tensor]) -> Tensor:
        import torch

        if "positions" not in batch:
            return learner.model(**batch).last_hidden_state.flatten(0, 1)
        states, _ = learner.model.read(batch["input_ids"], batch["attention_mask"])
        forwards, backwards = states[-1].flatten(0, 1).chunk(2, -1)
        return learner.softmax(torch.cat([forwards[batch["positions"]], backwards[batch["positions"] + 1]]))

    def active_weights(self, learner: Learner) -> float:
        """As if each piece were a word."""
        convolutions = matrix_weights(learner.model.reader.convolutions) * (learner.model.config.word_width - 1)
        return matrix_weights(learner) + convolutions + learner.softmax.weight.numel()
