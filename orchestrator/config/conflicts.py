"""The rules that span several keys of a config."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from orchestrator.config.compatibility import recipe_conflicts
from orchestrator.config.evaluate import ONLY_FROZEN, EvaluateConfig
from orchestrator.config.schema import Config
from orchestrator.config.training import UNSHARDABLE, TrainConfig

ALTERNATIVES = {
    "corpus": ("from", "sources"),
    "tokenizer": ("from", "kind", "pretrained"),
    "model": ("pretrained", "architecture"),
    "train": ("steps", "tokens", "epochs"),
}
"""Keys of a section that exclude each other. Setting one drops the inherited others."""


class Conflict(NamedTuple):
    key: str
    message: str
    rests_on: tuple[str, ...] = ()
    """Other keys that the finding depends on. It is not reported while one of them is wrong itself."""


def find_conflicts(config: Config) -> Iterator[Conflict]:
    for name, keys in ALTERNATIVES.items():
        section = getattr(config, name)
        given = [key for key in keys if section and {key, f"{key}_"} & section.model_fields_set]
        if len(given) > 1:
            yield Conflict(f"{name}.{given[1]}", f"cannot be set together with {name}.{given[0]}")
    if config.corpus is None and _needs_corpus(config):
        yield Conflict("corpus", "is required: it says where the text comes from", ("evaluate",))
    elif config.corpus and not config.corpus.sources and not config.corpus.from_ and not config.published:
        yield Conflict("corpus.sources", "needs at least one source", ("corpus.from",))
    yield from (Conflict(*finding) for finding in recipe_conflicts(config))
    if config.evaluate:
        yield from _evaluation_conflicts(config, config.evaluate)
    if config.train:
        yield from _training_conflicts(config.train)
        if config.train.continue_from and config.train.continue_from.url_in(config.store) == config.run_url:
            yield Conflict("train.continue_from.run", "is this very run: give the new one another `name`", ("name",))


def _needs_corpus(config: Config) -> bool:
    learns_from_questions = config.objective.kind == "reasoning" and config.model.pretrained
    if (config.train and not learns_from_questions) or config.tokens:
        return True
    if config.tokenizer:
        return not config.tokenizer.pretrained
    return not (config.evaluate or config.train)


def _evaluation_conflicts(config: Config, evaluate: EvaluateConfig) -> Iterator[Conflict]:
    if not config.train and not config.model.pretrained:
        yield Conflict("evaluate", "needs a model: add `train`, or set model.pretrained", ("train", "model.pretrained"))
    if not evaluate.tasks:
        yield Conflict("evaluate.tasks", "needs at least one task")
    for name, task in evaluate.tasks.items():
        prefix = f"evaluate.tasks.{name}"
        yield from (Conflict(f"{prefix}.{key}", message, (prefix,)) for key, message in task.conflicts())
        if task.trains and not task.frozen and (reason := ONLY_FROZEN.get(config.model.architecture)):
            yield Conflict(f"{prefix}.frozen", f"{reason}: set `frozen: true`", (prefix, "model"))
        if task.trains and task.kind == "relation" and config.model.architecture == "elmo":
            yield Conflict(f"{prefix}.kind", "needs marker tokens, and ELMo's vocabulary cannot grow", ("model",))


def _training_conflicts(train: TrainConfig) -> Iterator[Conflict]:
    if not train.allowed_zero_stages:
        key, rests_on = "train.zero_stage", ("train.optimizer", "train.offload")
        if train.optimizer in UNSHARDABLE:
            reason = f"{train.optimizer} {UNSHARDABLE[train.optimizer]}, which ZeRO 1 to 3 cut into flat pieces"
            yield Conflict(key, f"{reason}: use zero_stage 0 with no offload, or adamw", rests_on)
        else:
            needed = "ZeRO 3" if train.offload == "all" else "ZeRO 1, 2 or 3"
            yield Conflict(key, f"`offload: {train.offload}` needs {needed}", rests_on)
    if train.phases and not math.isclose(total := sum(phase.share for phase in train.phases), 1):
        yield Conflict("train.phases", f"the shares add up to {total:g}, and should add up to 1")
    if train.schedule == "wsd" and train.warmup_share + train.decay_share > 1:
        yield Conflict("train.decay_share", "overlaps the warm-up", ("train.warmup_share",))
    for key, owner in _MANAGED_DEEPSPEED_KEYS.items():
        section, _, inner = key.partition(".")
        given = train.deepspeed.get(section)
        if given is not None and (not inner or (isinstance(given, dict) and inner in given)):
            yield Conflict(f"train.deepspeed.{key}", f"is set through {owner}")


_MANAGED_DEEPSPEED_KEYS = {
    "train_batch_size": "train.batch_size",
    "train_micro_batch_size_per_gpu": "train.micro_batch_size",
    "gradient_accumulation_steps": "train.micro_batch_size",
    "managed_gradient_accumulation": "train.micro_batch_size",
    "gradient_clipping": "train.max_grad_norm",
    "optimizer": "train.optimizer",
    "scheduler": "train.schedule",
    "zero_optimization.stage": "train.zero_stage",
    "bf16.enabled": "train.precision",
    "fp16.enabled": "train.precision",
}
