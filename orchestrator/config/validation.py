"""The rules that span several keys: settings that conflict, and settings that would have no effect."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from orchestrator import registry
from orchestrator.config.evaluate import EvaluateConfig
from orchestrator.config.model import NeverIgnored
from orchestrator.config.schema import Config, models_keeping_vocabulary
from orchestrator.config.section import Section
from orchestrator.config.training import TrainConfig
from orchestrator.errors import InputError, did_you_mean

if TYPE_CHECKING:
    from orchestrator.models.architectures import Architecture
    from orchestrator.objectives.base import Objective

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
    elif config.corpus and not config.corpus.sources and not config.corpus.from_ and not config.is_recipe:
        yield Conflict("corpus.sources", "needs at least one source", ("corpus.from",))
    if (tokenizer := config.tokenizer) and tokenizer.reads_pretrained and not config.model.pretrained:
        yield Conflict("tokenizer.kind", f"{tokenizer.kind} needs a model.pretrained", ("model.pretrained",))
    yield from _objective_conflicts(config)
    if config.evaluate:
        yield from _evaluation_conflicts(config, config.evaluate)
    if config.train:
        yield from _training_conflicts(config.train)
        if config.train.continue_from and config.train.continue_from.url_in(config.store) == config.run_url:
            yield Conflict("train.continue_from.run", "is this very run: give the new one another `name`", ("name",))


def _needs_corpus(config: Config) -> bool:
    has_tokenizer = config.tokenizer or not config.model.new_vocabulary
    needs_no_text = not config.objective.reads_corpus and config.model.pretrained and has_tokenizer
    if (config.train and not needs_no_text) or config.tokens:
        return True
    if config.tokenizer:
        return not config.tokenizer.pretrained
    return not (config.evaluate or config.train)


def _objective_conflicts(config: Config) -> Iterator[Conflict]:
    objective = config.objective
    yield from (Conflict(key, message, ("objective",)) for key, message in objective.conflicts(config))
    if config.knowledge and not objective.reads_knowledge:
        users = [name for name, kind in _objectives().items() if kind.reads_knowledge]
        yield Conflict("knowledge", f"is for the objectives {_either(users)}", ("objective.kind",))
    if config.model.pretrained and config.model.new_vocabulary and "vocab_size" in config.model.config:
        yield Conflict("model.config.vocab_size", "is set through the tokenizer, when a model moves to a new one")
    if not config.is_recipe:
        yield from (Conflict(key, message) for key, message in objective.missing_files(config))
    if not config.model.pretrained:
        yield from architecture_conflicts(config, objective, config.model.chosen_architecture)


def missing_files(config: Config) -> Iterator[Conflict]:
    if config.corpus and not config.corpus.sources and not config.corpus.from_:
        message = "needs at least one source: a recipe brings no text. Try corpus.sources=[FILE]"
        yield Conflict("corpus.sources", message)
    yield from (Conflict(key, message) for key, message in config.objective.missing_files(config))


def require_files(config: Config) -> None:
    """A bare recipe loads and plans, but cannot run."""
    for key, message, _ in missing_files(config):
        raise InputError(config.blame(key, message))


def architecture_conflicts(config: Config, objective: Objective, architecture: Architecture) -> Iterator[Conflict]:
    """A pretrained model's architecture is known, and so checked, only once the model has been looked up."""
    name, kind, rests_on = architecture.kind, objective.kind, ("model.architecture", "objective.kind")
    if not objective.suits(architecture):
        suiting = [other for other, component in _objectives().items() if component.suits(architecture)]
        yield Conflict("objective.kind", f"{name} trains with {_either(suiting)}, not '{kind}'", rests_on)
        return
    for key, users in _never_ignored(objective).items():
        default = _objectives()[users[0]].model_fields[key].default or "null"
        yield Conflict(f"objective.{key}", f"is for {_either(users)}; with '{kind}' it must be {default}", rests_on)
    for term in objective.loss_weights.keys() - (terms := objective.default_weights).keys():
        hint = did_you_mean(term, terms) if terms else "it has no weights"
        yield Conflict(f"objective.loss_weights.{term}", f"is no term of '{kind}'; {hint}", rests_on)
    if config.model.output_bias != "zero" and not config.model.pretrained and not architecture.has_output_bias:
        yield Conflict("model.output_bias", f"{name} has no bias in its output layer: set it to zero", rests_on)
    if train := config.train:
        if train.isolate_documents and not (architecture.isolates_documents and objective.isolates_documents):
            yield Conflict("train.isolate_documents", f"is not possible for {name} with '{kind}'", rests_on)
        highest, reason = architecture.highest_zero_stage
        if min(train.allowed_zero_stages, default=0) > highest:
            key = "train.zero_stage" if train.zero_stage != "auto" else "train.offload"
            yield Conflict(key, f"{name} takes ZeRO {highest} at most, since {reason}", rests_on)


def _never_ignored(objective: Objective) -> dict[str, list[str]]:
    ignored = objective.ignored_settings()
    return {
        key: users
        for key, users in ignored.items()
        if NeverIgnored in _objectives()[users[0]].model_fields[key].metadata
    }


def _objectives() -> dict[str, type[Objective]]:
    return {name: registry.find("objective", name) for name in registry.BUILT_IN["objective"]}


def _either(kinds: list[str]) -> str:
    return " or ".join(map(repr, kinds))


def _evaluation_conflicts(config: Config, evaluate: EvaluateConfig) -> Iterator[Conflict]:
    if not config.train and not config.model.pretrained:
        yield Conflict("evaluate", "needs a model: add `train`, or set model.pretrained", ("train", "model.pretrained"))
    if not evaluate.tasks:
        yield Conflict("evaluate.tasks", "needs at least one task")
    for name, task in evaluate.tasks.items():
        prefix = f"evaluate.tasks.{name}"
        yield from (Conflict(f"{prefix}.{key}", message, (prefix,)) for key, message in task.conflicts())
        if task.pairs_from_corpus and not config.corpus:
            key = "corpus_pairs" if "train" in task.pairs_from_corpus else "test"
            message = "needs a `corpus` section" if key != "test" else "is required, unless there is a `corpus` section"
            yield Conflict(f"{prefix}.{key}", f"{message} to make pairs from", (prefix, "corpus"))
        for key, message in task.conflicts_with(config.model.chosen_architecture):
            yield Conflict(f"{prefix}.{key}", message, (prefix, "model"))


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
            if prefix == "objective" and (
                not (config.train and component.kind) or key in _never_ignored(config.objective)
            ):
                continue
            reason = f"it is for {' or '.join(map(repr, users))}, not {component.kind!r}"
            yield Unused(f"{prefix}.{key}", reason, (f"{prefix}.kind", *component.also_chosen_by))
    if config.train is None:
        return
    for name in ("betas", "epsilon"):
        if name not in config.train.chosen_optimizer.uses and _is_changed(config.train, name):
            yield Unused(f"train.{name}", f"{config.train.optimizer} does not read it", ("train.optimizer",))
    for key, (other, values) in _ONLY_WITH.items():
        prefix, _, name = key.partition(".")
        section = getattr(config, prefix)
        if hasattr(section, name) and getattr(section, other) not in values and _is_changed(section, name):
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
        **{key: source for source, key in models_keeping_vocabulary(config).values()},
    }
    if bringing := tuple(key for key, value in bringers.items() if value):
        keys = _given(tokenizer, "tokenizer", but=("from_", "pretrained"))
        reason, causes = f"{bringing[0]} brings a tokenizer", bringing
        if bringing == ("model.pretrained",):
            reason += " unless `train` moves it to another" if model.new_vocabulary else ""
            causes += ("train" if model.new_vocabulary else "model.new_vocabulary",)
        yield from (Unused(key, reason, causes) for key in keys)
    if model.new_vocabulary and not model.pretrained:
        yield Unused("model.new_vocabulary", "it is for model.pretrained", ("model.architecture", "model.pretrained"))
    if model.pretrained and _is_changed(model, "output_bias"):
        yield Unused("model.output_bias", "model.pretrained brings its output layer", ("model.pretrained",))
    if model.pretrained and "size" in model.model_fields_set:
        yield Unused("model.size", "model.pretrained brings its size", ("model.pretrained",))


def _given(section: Section | None, prefix: str, but: tuple[str, ...] = ()) -> list[str]:
    return [f"{prefix}.{name}" for name in sorted(section.model_fields_set if section else ()) if name not in but]


def _is_changed(section: Section, name: str) -> bool:
    return bool(getattr(section, name) != type(section).model_fields[name].default)
