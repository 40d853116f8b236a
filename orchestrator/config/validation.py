"""The rules that span several keys: settings that conflict, and settings that would have no effect."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from orchestrator.config.compatibility import MASKING, recipe_conflicts
from orchestrator.config.evaluate import ONLY_FROZEN, EvaluateConfig
from orchestrator.config.schema import Config
from orchestrator.config.section import Section
from orchestrator.config.training import TrainConfig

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
        if unshardable := train.chosen_optimizer.unshardable:
            reason = f"{train.optimizer} {unshardable}, which ZeRO 1 to 3 cut into flat pieces"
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


class Unused(NamedTuple):
    key: str
    reason: str
    because_of: tuple[str, ...]


_CHOOSING_TOKENS = (*MASKING, "permutation")
_OBJECTIVE_KEYS = {
    **dict.fromkeys(("masking", "copies", "unit", "longest_ngram"), _CHOOSING_TOKENS),
    **dict.fromkeys(("masked_share", "random_share"), MASKING),
    "mask_rate": (*_CHOOSING_TOKENS, "span_corruption"),
    "generator_share": ("replaced_tokens",),
    **dict.fromkeys(("start_from_teacher", "temperature"), ("distillation",)),
    "mean_span": ("span_corruption",),
    "memory_share": ("permutation",),
}
_ONLY_WITH = {
    "objective.copies": ("masking", ("static",)),
    "objective.longest_ngram": ("unit", ("ngram",)),
    "train.decay_share": ("schedule", ("wsd",)),
}
"""By key, another key of its section and the values that this must have."""


def unused_settings(config: Config) -> Iterator[Unused]:
    yield from _beside_results(config)
    for prefix, component in config.components().items():
        for key, users in component.ignored_settings().items():
            reason = f"it is for {' or '.join(map(repr, users))}, not {component.kind!r}"
            yield Unused(f"{prefix}.{key}", reason, (f"{prefix}.kind", *component.also_chosen_by))
    if config.train is None:
        return
    for name, kinds in _OBJECTIVE_KEYS.items():
        if config.objective_kind not in (None, *kinds) and _is_changed(config.objective, name):
            reason = f"the objective is '{config.objective_kind}'"
            yield Unused(f"objective.{name}", reason, ("objective.kind", "model.architecture"))
    for name in ("betas", "epsilon"):
        if name not in config.train.chosen_optimizer.uses and _is_changed(config.train, name):
            yield Unused(f"train.{name}", f"{config.train.optimizer} does not read it", ("train.optimizer",))
    for key, (other, values) in _ONLY_WITH.items():
        prefix, _, name = key.partition(".")
        section = getattr(config, prefix)
        if getattr(section, other) not in values and _is_changed(section, name):
            yield Unused(key, f"it needs `{prefix}.{other}: {' or '.join(values)}`", (f"{prefix}.{other}",))


def _beside_results(config: Config) -> Iterator[Unused]:
    """Settings for making what the config takes ready-made."""
    corpus, tokenizer, model = config.corpus, config.tokenizer, config.model
    if corpus and corpus.from_:
        keys = _given(corpus, "corpus", but=("from_", "sources", "workers"))
        yield from (Unused(key, "corpus.from names a finished corpus", ("corpus.from",)) for key in keys)
    bringers = {
        "tokenizer.from": tokenizer and tokenizer.from_,
        "tokenizer.pretrained": tokenizer and tokenizer.pretrained,
        "model.pretrained": model.pretrained,
        "objective.teacher": config.objective.teacher,
    }
    if bringing := tuple(key for key, value in bringers.items() if value):
        keys = _given(tokenizer, "tokenizer", but=("from_", "pretrained"))
        yield from (Unused(key, f"{bringing[0]} brings a tokenizer", bringing) for key in keys)
    if model.pretrained and "size" in model.model_fields_set:
        yield Unused("model.size", "model.pretrained brings its size", ("model.pretrained",))


def _given(section: Section | None, prefix: str, but: tuple[str, ...] = ()) -> list[str]:
    return [f"{prefix}.{name}" for name in sorted(section.model_fields_set if section else ()) if name not in but]


def _is_changed(section: Section, name: str) -> bool:
    return bool(getattr(section, name) != type(section).model_fields[name].default)
