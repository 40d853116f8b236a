"""What a training will take, from shapes alone: parameters, FLOPs, memory, and the ZeRO stage that fits."""

from __future__ import annotations

import bisect
import copy
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from tokenizers import Tokenizer

from orchestrator.config.schema import Config, models_keeping_vocabulary, models_named
from orchestrator.config.tokenizer import TokenizerConfig
from orchestrator.config.training import Phase, TrainConfig
from orchestrator.errors import InputError
from orchestrator.models.attention import LONGEST_DENSE
from orchestrator.models.forward import window_of
from orchestrator.models.loading import StoredModel
from orchestrator.models.losses import chunk_rows
from orchestrator.objectives.base import Objective, objective_of
from orchestrator.pretrained import config_of
from orchestrator.steps.step import Result
from orchestrator.tokenization.text import Vocabulary
from orchestrator.training.deepspeed_engine import bucket_elements
from orchestrator.training.schedule import Schedule
from orchestrator.training.sharding import hidden_matrices

_DESCRIPTION = "tokenizer.json"


def planned_objective(config: Config, finished: Mapping[str, Result | None]) -> Objective:
    """`finished` has the results that exist, by the name of their step."""
    models = {}
    for name, (source, key) in models_named(config).items():
        result = finished.get(name)
        published = result.summary["config"] if result else config_of(source, config.store, key)
        models[name] = StoredModel(key, published, result.files if result else {})
    settings = config.tokenizer or TokenizerConfig.default()
    is_named, keeping = (
        settings.from_ or settings.pretrained,
        [models[name] for name in models_keeping_vocabulary(config)],
    )
    if tokenizer := finished.get("tokenizer"):
        for model in keeping[0 if is_named else 1 :]:  # Unless another is named, the tokenizer is the first's own.
            _check_same_pieces(model, tokenizer)
        return objective_of(config, Vocabulary(**tokenizer.summary["vocabulary"]), models, finished)
    sizes = [model.config.get("vocab_size") for model in (models.values() if is_named else keeping)]
    if settings.pretrained:
        with suppress(InputError):  # A tokenizer needs no config.json, and its own step reports a wrong source.
            sizes.insert(0, config_of(settings.pretrained, config.store).get("vocab_size"))
    size = next(filter(None, sizes), settings.vocab_size)
    return objective_of(config, Vocabulary(size, sentinels=settings.sentinels), models, finished)


def _check_same_pieces(model: StoredModel, tokenizer: Result) -> None:
    if _DESCRIPTION in model.files:
        theirs, ours = (Tokenizer.from_buffer(one.files[_DESCRIPTION].read()).get_vocab() for one in (model, tokenizer))
        if moved := [piece for piece, number in theirs.items() if ours.get(piece) != number]:
            message = f"has another vocabulary than the run's tokenizer, in which {min(moved)!r} has another id or none"
            raise InputError(f"{message}. It would read the text as other words", model.key)


# Python, torch, transformers and DeepSpeed themselves; on a GPU, CUDA's context and NCCL's buffers.
_RUNTIME_BYTES = {"cpu": 650 << 20, "cuda": 1500 << 20}
_USABLE_SHARE = 0.9
# A core is at full speed from about 1,000 tokens on, and a CPU's memory is shared with all else on the machine.
_MOST_TOKENS_ON_CPU = 4096


class MemoryPlan(NamedTuple):
    zero_stage: int
    micro_batch_tokens: int
    """In tokens, so that a phase of shorter sequences takes more of them."""
    activation_checkpointing: bool


class Estimates:
    def __init__(self, objective: Objective, train: TrainConfig) -> None:
        self.train, self._objective, self._shape = train, objective, objective.spec.model_config
        learner = objective.spec.skeleton()
        self.parameters = sum(weight.numel() for weight in learner.model.parameters())
        """Those of the export. An objective may train more."""
        self._sizes = [weight.numel() for weight in learner.parameters()]
        self.in_matrices = sum(weight.numel() for weight in hidden_matrices(learner))
        self._fuses_attention = learner.model.config._attn_implementation != "eager"
        self._active_weights = objective.active_weights(learner)
        self._phases = [(phase.batch_in(train), phase.length_in(train)) for phase in train.phases or [Phase(share=1)]]
        self.longest = max(length for _, length in self._phases)

    def flops_per_token(self, length: int) -> float:
        """Forward and backward: 6 for each weight that a token meets, and 12 for each pair of tokens and width."""
        shape, spec = self._shape, self._objective.spec
        seen: float = self._attended(length)
        if self._objective.isolate and (tokens := spec.needs.get("tokens")):
            seen = min(seen, tokens.summary["tokens"]["train"] / tokens.summary["documents"]["train"])
        window, share = window_of(shape)
        sides = 1 if spec.architecture.causal else 2
        pairs = sides * ((1 - share) * seen / 2 + share * min(seen / 2, window))
        return 6 * self._active_weights + 12 * shape.num_hidden_layers * shape.hidden_size * pairs

    def _attended(self, length: int) -> int:
        """Attention in chunks looks at a token's own chunk and the one before."""
        chunks = [getattr(self._shape, key) for key in self._objective.spec.architecture.chunk_lengths]
        return min(length, 2 * max(chunks, default=length))

    def flops(self, schedule: Schedule) -> float:
        """Of the whole training."""
        segments = schedule.segments
        ends = [segment.tokens_before for segment in segments[1:]] + [schedule.tokens_after(schedule.steps)]
        return sum(
            (end - segment.tokens_before) * self.flops_per_token(segment.sequence_length)
            for segment, end in zip(segments, ends, strict=True)
        )

    @property
    def checkpoint_bytes(self) -> int:
        return 4 * sum(self._sizes) + self._moment_bytes

    @property
    def _moment_bytes(self) -> int:
        moments = self.train.chosen_optimizer.moments_of
        return 4 * (len(moments(True)) * self.in_matrices + len(moments(False)) * (sum(self._sizes) - self.in_matrices))

    def memory(self, stage: int, ranks: int, precision: str, device: str, tokens: int | None = None) -> int:
        """One rank's peak bytes with so many tokens in a micro-batch, or else the fewest that the config allows.

        On a CPU that includes what a GPU keeps in host memory.
        """
        tokens = tokens or (self.longest if self.train.micro_batch_size == "auto" else self._most_tokens(ranks))
        whole, share = sum(self._sizes), sum(self._sizes) / ranks
        width = 4 if precision == "fp32" else 2
        largest, bucket = max(self._sizes), self.bucket_elements(device)
        weights = width * (share + largest + 4 * bucket if stage == 3 else whole)
        # Gradients add up in fp32. In 16 bits, ZeRO 1 keeps the latest micro-batch's beside their sum.
        latest = whole if stage == 1 and width == 2 else largest if stage > 1 else 0
        gradients = 4 * (whole if stage < 2 else share) + width * latest
        gradients += 2 * 4 * bucket if device == "cuda" and stage else 0
        # ZeRO flattens the gradient for the optimiser's step.
        flattened = 4 * (whole if stage == 0 else min(share, 4 * bucket) if stage == 3 else share)
        on_device = (
            _RUNTIME_BYTES[device]
            + weights
            + width * self._objective.spec.frozen_parameters
            + gradients
            + self._state_bytes(stage, ranks, precision)
            + max(flattened, self._activations(tokens, width, device))
        )
        in_host = self.checkpoint_bytes / ranks if device == "cpu" else -self._offloaded(stage, ranks, precision)
        return int(on_device + in_host)

    def host_memory(self, stage: int, ranks: int, precision: str) -> int:
        """What a rank on a GPU keeps in host memory."""
        return int(_RUNTIME_BYTES["cpu"] + self.checkpoint_bytes / ranks + self._offloaded(stage, ranks, precision))

    def _state_bytes(self, stage: int, ranks: int, precision: str) -> float:
        """The optimiser's, and the master copy that ZeRO keeps even of fp32 weights."""
        if stage == 0:
            return self._moment_bytes if precision == "fp32" else self.checkpoint_bytes
        return self.checkpoint_bytes / ranks

    def _offloaded(self, stage: int, ranks: int, precision: str) -> float:
        state = self._state_bytes(stage, ranks, precision)
        weights = (4 if precision == "fp32" else 2) * sum(self._sizes) / ranks
        return {"none": 0, "optimizer": state, "all": state + weights}[self.train.offload]

    def bucket_elements(self, device: str) -> int:
        return bucket_elements(sum(self._sizes), device)

    def ranks_per_copy(self, plan: MemoryPlan, per_node: int, ranks: int, precision: str, available: float) -> int:
        """With a copy of the weights in each node, ZeRO 3's backward pass gathers none from other nodes. 0 for none."""
        if plan.zero_stage < 3 or self.train.offload == "all" or not 1 < per_node < ranks:
            return 0
        planned = self.recomputing(plan.activation_checkpointing).memory(
            3, ranks, precision, "cuda", plan.micro_batch_tokens
        )
        own_share = sum(self._sizes) * (4 if precision == "fp32" else 2) / per_node
        return per_node if planned + own_share <= _USABLE_SHARE * available else 0

    def fits(self, stage: int, ranks: int, precision: str, device: str, available: float) -> bool:
        return self.memory(stage, ranks, precision, device) <= _USABLE_SHARE * available

    def micro_batch_tokens(self, stage: int, ranks: int, precision: str, device: str, available: float) -> int:
        most = self._most_tokens(ranks)
        if self.train.micro_batch_size != "auto":
            return most
        most = min(most, max(_MOST_TOKENS_ON_CPU, self.longest)) if device == "cpu" else most
        sizes = [*range(self.longest, most, self.longest), most]
        needed = partial(self.memory, stage, ranks, precision, device)
        fitting = max(1, bisect.bisect_right(sizes, _USABLE_SHARE * available, key=needed))
        # Passes of one size compile once.
        even = [size for size in sizes[fitting // 2 : fitting] if most % size == 0 and device == "cuda"]
        return (even or sizes[:fitting])[-1]

    def fitted(self, ranks: int, precision: str, device: str, available: float) -> Estimates:
        """With `activation_checkpointing: auto` decided."""
        if self.train.activation_checkpointing != "auto":
            return self
        plain, layout = self.recomputing(False), (ranks, precision, device, available)
        return plain if plain.fits(plain.choose_stage(*layout), *layout) else self.recomputing(True)

    def recomputing(self, activation_checkpointing: bool) -> Estimates:
        changed = copy.copy(self)
        changed.train = self.train.model_copy(update={"activation_checkpointing": activation_checkpointing})
        return changed

    def memory_plans(self, ranks: int, precision: str, device: str, available: float) -> Iterator[MemoryPlan]:
        """The one to train with, and then those to try in turn when memory runs out."""
        fitted = self.fitted(ranks, precision, device, available)
        stage = fitted.choose_stage(ranks, precision, device, available)
        tokens = fitted.micro_batch_tokens(stage, ranks, precision, device, available)
        yield (plan := MemoryPlan(stage, tokens, fitted.train.activation_checkpointing is True))
        while (sequences := plan.micro_batch_tokens // self.longest) > 1:
            yield (plan := plan._replace(micro_batch_tokens=-(-sequences // 2) * self.longest))
        if not fitted._is_recomputed:
            yield (plan := plan._replace(activation_checkpointing=True))
        yield from (plan._replace(zero_stage=higher) for higher in self._stages if higher > stage and ranks > 1)

    def _most_tokens(self, ranks: int) -> int:
        return max(length * self.train.within_micro_batch(-(-batch // ranks)) for batch, length in self._phases)

    @property
    def _stages(self) -> list[int]:
        highest, _ = self._objective.spec.architecture.highest_zero_stage
        return [stage for stage in self.train.allowed_zero_stages if stage <= highest]

    @property
    def _is_recomputed(self) -> bool:
        return self.train.activation_checkpointing is True or self._objective.spec.architecture.reversible

    def choose_stage(self, ranks: int, precision: str, device: str, available: float) -> int:
        """The allowed stage that is fastest and fits, or else the most frugal one."""
        stages = self._stages
        # ZeRO 2 sends gradients while the backward pass runs, but in every pass. ZeRO 1 sends them once, afterwards.
        if device == "cuda" and ranks > 1 and 2 in stages and self._takes_one_pass(2, ranks, precision, available):
            return 2
        # ZeRO 0 sends less than 1, but every rank takes the whole optimiser step, in 16 bits tensor by tensor.
        if len(stages) > 1 and stages[0] == 0 and (ranks > 1 or precision != "fp32"):
            stages = stages[1:]
        fitting = (stage for stage in stages if self.fits(stage, ranks, precision, device, available))
        return next(fitting, stages[-1] if ranks > 1 else stages[0])

    def _takes_one_pass(self, stage: int, ranks: int, precision: str, available: float) -> bool:
        whole = max(length * -(-batch // ranks) for batch, length in self._phases)
        needed = self.memory(stage, ranks, precision, "cuda", whole)
        return self._most_tokens(ranks) == whole and needed <= _USABLE_SHARE * available

    def _activations(self, tokens: int, width: int, device: str) -> float:
        shape = self._shape
        length, hidden = self.longest, shape.hidden_size
        # Korthikanti et al. 2022 count 17 values for each token and width. Unfused attention keeps its weights too,
        # and some models take their softmax in fp32.
        per_pair = 5 if not self._fuses_attention else 3 if device == "cpu" else 0
        keys = min(self._attended(length), LONGEST_DENSE) if self._fuses_attention else self._attended(length)
        layer = 17 * hidden + per_pair * shape.num_attention_heads * keys
        layers = shape.num_hidden_layers
        kept = layers * hidden + layer if self._is_recomputed else layers * layer
        rows = tokens * self._objective.predicted_share
        if not self._objective.holds_logits:  # A chunk of them, and the output layer's gradient.
            rows = min(rows, chunk_rows(shape.vocab_size, device)) + hidden
        return tokens * width * kept + (4 if width == 4 else 8) * rows * shape.vocab_size
