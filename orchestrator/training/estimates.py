"""What a training will take, worked out from shapes alone: parameters, FLOPs and memory."""

from __future__ import annotations

from typing import Any

from orchestrator.config.schema import Config
from orchestrator.config.tokenizer import TokenizerConfig
from orchestrator.config.training import TrainConfig
from orchestrator.models.building import skeleton, transformers_config
from orchestrator.objectives.table import objective_of
from orchestrator.tokenization.special import Vocabulary
from orchestrator.training.engine import BUCKET_ELEMENTS

# Python, torch, transformers and DeepSpeed themselves; on a GPU, CUDA's context and NCCL's buffers.
_RUNTIME_BYTES = {"cpu": 650 << 20, "cuda": 1500 << 20}
_USABLE_SHARE = 0.9


def planned_model(config: Config, vocabulary: Vocabulary | None = None) -> Any:
    """The transformers config. Before there is a tokenizer, its size is taken from the config."""
    vocabulary = vocabulary or Vocabulary((config.tokenizer or TokenizerConfig()).vocab_size)
    return transformers_config(config.model, vocabulary, (config.train or TrainConfig()).longest_sequence)


class Estimates:
    def __init__(self, config: Config, model_config: Any) -> None:
        self.train, self._shape = config.train or TrainConfig(), model_config
        model = skeleton(model_config)
        self._sizes = [weight.numel() for weight in model.parameters()]
        self.parameters = sum(self._sizes)
        tables = {id(module.weight) for module in model.modules() if hasattr(module, "num_embeddings")}
        self._in_layers = sum(
            weight.numel() for weight in model.base_model.parameters() if weight.dim() > 1 and id(weight) not in tables
        )
        self._objective = objective_of(config, Vocabulary(model_config.vocab_size))

    def flops_per_token(self, length: int) -> float:
        """Forward and backward: 6 for each weight that a token meets, and 12 for each pair of tokens and width."""
        shape, architecture = self._shape, self._objective.architecture
        unpredicted = 1 - self._objective.predicted_share
        per_layer = self._in_layers / shape.num_hidden_layers
        # Work that is left out is not counted, so that utilisation cannot be inflated by it.
        spared = unpredicted * (per_layer - 3 * shape.hidden_size**2) if architecture.pointwise_from else 0
        head = self._objective.predicted_share * shape.hidden_size * shape.vocab_size
        pairs = shape.num_hidden_layers * shape.hidden_size * length / (2 if architecture.causal else 1)
        return 6 * (self._in_layers - spared + head) + 12 * pairs

    @property
    def checkpoint_bytes(self) -> int:
        return self.parameters * (4 + self._moment_bytes)

    @property
    def _moment_bytes(self) -> int:
        return 0 if self.train.optimizer == "adafactor" else 8

    def memory(self, stage: int, ranks: int, precision: str, device: str) -> int:
        """One rank's peak bytes. On a CPU that includes what a GPU keeps in host memory."""
        whole, share = self.parameters, self.parameters / ranks
        width = 4 if precision == "fp32" else 2
        largest = max(self._sizes)
        weights = width * (share + largest + 4 * BUCKET_ELEMENTS if stage == 3 else whole)
        gradients = width * whole if stage < 2 else 4 * share + width * largest
        # ZeRO keeps a master copy even of fp32 weights, and flattens the gradient for the optimiser's step.
        master = 0 if stage == 0 and precision == "fp32" else 4
        state = (master + self._moment_bytes) * (whole if stage == 0 else share)
        flattened = 4 * (whole if stage == 0 else min(share, 4 * BUCKET_ELEMENTS) if stage == 3 else share)
        on_device = (
            _RUNTIME_BYTES[device]
            + weights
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
        stages = self.train.allowed_zero_stages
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
        layer = 17 * hidden + (3 * shape.num_attention_heads * length if device == "cpu" else 0)
        layers = shape.num_hidden_layers
        kept = layers * hidden + layer if train.activation_checkpointing else layers * layer
        return tokens * (width * kept + (4 if width == 4 else 6) * self._objective.predicted_share * shape.vocab_size)
