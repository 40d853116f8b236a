"""A user's objective: masked language modelling with label smoothing."""

from pydantic import Field

from orchestrator.plugins import MaskedLM


class SmoothedMaskedLM(MaskedLM):
    smoothing: float = Field(0.1, ge=0, lt=1)
    """The share of each target's probability that is spread over the whole vocabulary."""

    def token_loss(self, learner, logits, labels):
        from torch.nn.functional import cross_entropy

        smoothing = self.smoothing if learner.training else 0  # So that validation losses compare with other runs'.
        return cross_entropy(logits.float(), labels, reduction="sum", label_smoothing=smoothing)
