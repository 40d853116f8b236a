"""What a training will take, worked out from shapes alone: parameters, FLOPs and memory."""

from __future__ import annotations

from orchestrator.config.compatibility import HIGHEST_ZERO_STAGE
from orchestrator.config.training import TrainConfig
from orchestrator.objectives.base import Objective
from orchestrator.training.engine import BUCKET_ELEMENTS
from orchestrator.training.timeline import Timeline

# Python, torch, transformers and DeepSpeed themselves; on a GPU, CUDA's context and NCCL's buffers.
_RUNTIME_BYTES = {"cpu": 650 << 20, "cuda": 1500 << 20}
_USABLE_SHARE = 0.9


class Estimates:
    def __init__(self, objective: Objective, train: TrainConfig) -> None:
        self.train, self._objective, self._shape = train, objective, objective.model_config
        learner = objective.skeleton()
        self.parameters = sum(weight.numel() for weight in learner.model.parameters())
        """Those of the export. An objective may train more."""
        self._sizes = [weight.numel() for weight in learner.parameters()]
        self._weights_met = objective.weights_met(learner)

    def flops_per_token(self, length: int) -> float:
        """Forward and backward: 6 for each weight that a token meets, and 12 for each pair of tokens and width."""
        shape = self._shape
        pairs = self._attended(length) / (2 if self._objective.architecture.causal else 1)
        return 6 * self._weights_met + 12 * shape.num_hidden_layers * shape.hidden_size * pairs

    def _attended(self, length: int) -> int:
        """Attention in chunks looks at a token's own chunk and the one before."""
        chunks = [getattr(self._shape, key) for key in self._objective.architecture.chunk_lengths]
        return min(length, 2 * max(chunks, default=length))

    def flops(self, timeline: Timeline) -> float:
        """Of the whole training."""
        stretches = timeline.stretches
        ends = [stretch.tokens_before for stretch in stretches[1:]] + [timeline.tokens_after(timeline.steps)]
        return sum(
            (end - stretch.tokens_before) * self.flops_per_token(stretch.sequence_length)
            for stretch, end in zip(stretches, ends, strict=True)
        )

    @property
    def checkpoint_bytes(self) -> int:
        return sum(self._sizes) * (4 + self._moment_bytes)

    @property
    def _moment_bytes(self) -> int:
        return 0 if self.train.optimizer == "adafactor" else 8

    def memory(self, stage: int, ranks: int, precision: str, device: str) -> int:
        """One rank's peak bytes. On a CPU that includes what a GPU keeps in host memory."""
        whole, share = sum(self._sizes), sum(self._sizes) / ranks
        width = 4 if precision == "fp32" else 2
        largest = max(self._sizes)
        weights = width * (share + largest + 4 * BUCKET_ELEMENTS if stage == 3 else whole)
        # Gradients add up in fp32. In 16 bits, ZeRO 1 keeps the latest micro-batch's beside their sum.
        latest = whole if stage == 1 and width == 2 else largest if stage > 1 else 0
        gradients = 4 * (whole if stage < 2 else share) + width * latest
        # ZeRO keeps a master copy even of fp32 weights, and flattens the gradient for the optimiser's step.
        master = 0 if stage == 0 and precision == "fp32" else 4
        state = (master + self._moment_bytes) * (whole if stage == 0 else share)
        flattened = 4 * (whole if stage == 0 else min(share, 4 * BUCKET_ELEMENTS) if stage == 3 else share)
        on_device = (
            _RUNTIME_BYTES[device]
            + weights
            + width * self._objective.frozen_parameters
            + gradients
            + state
            + max(flattened, self._activations(ranks, width, device))
        )
        offloaded = {"none": 0, "optimizer": state, "all": state + width * share}[self.train.offload]
        return int(on_device + self.checkpoint_bytes / ranks if device == "cpu" else on_device - offloaded)

    def fits(self, stage: int, ranks: int, precision: str, device: str, available: float) -> bool:
        return self.memory(stage, ranks, precision, device) <= _USABLE_SHARE * available

    def choose_stage(self, ranks: int, precision: str, device: str, available: float) -> int:
        """The allowed stage with the least communication that fits, or else the most frugal one."""
        highest, _ = HIGHEST_ZERO_STAGE.get(self._objective.architecture_name, (3, ""))
        stages = [stage for stage in self.train.allowed_zero_stages if stage <= highest]
        # ZeRO 1 communicates no more than ZeRO 0, so 0 wins only where there is nothing to shard or to cast.
        if len(stages) > 1 and stages[0] == 0 and (ranks > 1 or precision != "fp32"):
            stages = stages[1:]
        fitting = (stage for stage in stages if self.fits(stage, ranks, precision, device, available))
        return next(fitting, stages[-1] if ranks > 1 else stages[0])

    def _activations(self, ranks: int, width: int, device: str) -> float:
        shape, train = self._shape, self.train
        length, hidden = train.longest_sequence, shape.hidden_size
        tokens = length * min(train.micro_batch_size, -(-train.batch_size // ranks))
        # Korthikanti et al. 2022 count 17 values for each token and width. A CPU also keeps the attention's weights.
        layer = 17 * hidden + (3 * shape.num_attention_heads * self._attended(length) if device == "cpu" else 0)
        layers = shape.num_hidden_layers
        is_recomputed = train.activation_checkpointing or self._objective.architecture.reversible
        kept = layers * hidden + layer if is_recomputed else layers * layer
        return tokens * (width * kept + (4 if width == 4 else 6) * self._objective.predicted_share * shape.vocab_size)
