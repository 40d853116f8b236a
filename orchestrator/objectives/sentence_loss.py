"""The masked tokens' loss, and beside it that of a two-way choice about the pair, made at [CLS]."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.models.architectures.base import Architecture
from orchestrator.models.losses import summed_cross_entropy
from orchestrator.models.predictor import Predictor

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
