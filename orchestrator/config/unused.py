"""Settings that another setting leaves without effect."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from orchestrator.config.compatibility import MASKING
from orchestrator.config.schema import Config
from orchestrator.config.section import Section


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
    "train.betas": ("optimizer", ("adamw", "lamb")),
    "train.epsilon": ("optimizer", ("adamw", "lamb")),
}
"""By key, another key of its section and the values that this must have."""


def unused_settings(config: Config) -> Iterator[Unused]:
    yield from _beside_results(config)
    if config.train is None:
        return
    for name, kinds in _OBJECTIVE_KEYS.items():
        if config.objective_kind not in (None, *kinds) and _is_changed(config.objective, name):
            reason = f"the objective is '{config.objective_kind}'"
            yield Unused(f"objective.{name}", reason, ("objective.kind", "model.architecture"))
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
