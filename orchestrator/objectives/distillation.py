"""DistilBERT: masked tokens, the teacher's softened predictions, and the direction of its last hidden states."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.models.architectures.base import Architecture
from orchestrator.models.losses import summed_cross_entropy
from orchestrator.objectives.base import Batch, TokenLoss, is_text, text_tokens
from orchestrator.objectives.masked import MaskedTokens
from orchestrator.objectives.teacher import Teacher, inputs_for


class Distillation(MaskedTokens):
    predicted_share = 1.0

    @cached_property
    def teacher(self) -> Teacher:
        return Teacher(self.models["teacher"], "AutoModelForMaskedLM")

    def learner(self, model: Any) -> nn.Module:
        self.teacher.check_length(self.longest_sequence)
        return DistillationLoss(model, self.architecture, self.teacher, self.settings.temperature, self.weights)

    def weights_met(self, learner: Any) -> float:
        return super().weights_met(learner) + self.frozen_parameters / 3

    def label_counts(self, batch: Batch) -> dict[str, int]:
        return super().label_counts(batch) | dict.fromkeys(("predictions", "cosine"), text_tokens(batch))

    def _inherited(self, model: Any, note: Callable[[str], None]) -> Callable[[str], Tensor | None]:
        if "pretrained" in self.models or not self.settings.start_from_teacher:
            return super()._inherited(model, note)
        return self.teacher.weights_for(model, note)


class DistillationLoss(TokenLoss):
    def __init__(
        self, model: Any, architecture: Architecture, teacher: Teacher, temperature: float, weights: Mapping[str, float]
    ) -> None:
        super().__init__(model, architecture)
        self._teacher, self._temperature, self._weights = teacher, temperature, weights
        widths = model.config.hidden_size, teacher.config.hidden_size
        self.projection = nn.Identity() if widths[0] == widths[1] else nn.Linear(*widths)

    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:  # type: ignore[override]
        if not self.training:
            return super().forward(batch)
        text = is_text(batch).flatten()
        hidden = self.encode(positions=text.nonzero()[:, 0], **inputs_for(self.model, batch))[0]
        logits = self.logits(hidden).float()
        with torch.no_grad():
            frozen = self._teacher.beside(hidden)
            taught = frozen(**inputs_for(frozen, batch), output_hidden_states=True)
            targets = (taught.logits.flatten(0, 1)[text, : logits.shape[1]].float() / self._temperature).log_softmax(-1)
        softened = (logits[:, : targets.shape[1]] / self._temperature).log_softmax(-1)
        divergence = nn.functional.kl_div(softened, targets, reduction="sum", log_target=True)
        similarity = torch.cosine_similarity(
            self.projection(hidden).float(), taught.hidden_states[-1].flatten(0, 1)[text].float()
        )
        terms = {
            "tokens": summed_cross_entropy(logits[text.cumsum(0)[batch["positions"]] - 1], batch["labels"]),
            # Softening shrinks the gradient by the temperature's square, which this gives back.
            "predictions": self._temperature**2 * divergence,
            "cosine": (1 - similarity).sum(),
        }
        return {term: self._weights[term] * value for term, value in terms.items()}
