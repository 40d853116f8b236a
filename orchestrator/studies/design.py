"""From a study file to its variants, what they can be compared on, and what confounds them."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from orchestrator.config.evaluate import Task
from orchestrator.config.schema import Config, train_settings
from orchestrator.config.tokenizer import TokenizerConfig
from orchestrator.errors import InputError, did_you_mean
from orchestrator.store.filesystem import without_secrets
from orchestrator.studies.config import StudyConfig, StudyFile, derive, read_study
from orchestrator.studies.study import BUDGET_KEYS, Protocol, Study, Variant, equalise, run_name


class Evaluation(NamedTuple):
    metric: str | None
    loss: str | None
    scores_apart: bool
    shares_tokenizer: bool


def choose_evaluation(configs: Sequence[Config], settings: StudyConfig) -> Evaluation:
    def differ(aspect: Callable[[Config], Any]) -> bool:
        return any(aspect(config) != aspect(configs[0]) for config in configs)

    if differ(lambda config: config.evaluate):
        raise InputError("changes `evaluate`, and arms must be compared on one evaluation", "vary")
    corpora = differ(lambda config: config.model_dump(include={"corpus", "data_seed"}))
    tokenizers = differ(lambda config: (config.tokenizer or TokenizerConfig.default(), _brings_tokenizer(config)))
    learns = not _brings_tokenizer(configs[0])
    shares = corpora and learns and not tokenizers and settings.tokenizers == "shared"
    tokenizers |= corpora and learns and not shares
    apart = bool(settings.held_out) or corpora or tokenizers or differ(_validation)

    kind, obstacle = _objective_kind(configs[0]), None
    # The other objectives have no fixed yardstick, so only their own loss under the same settings compares.
    lacks_yardstick = kind not in ("mlm", "clm") and (apart or differ(lambda config: config.objective))
    if lacks_yardstick or kind == "layer_distillation" or any(_objective_kind(other) != kind for other in configs[1:]):
        obstacle = "the arms' objectives have no loss in common"
    elif tokenizers and kind != "clm":
        obstacle = "the losses of encoders with different tokenizers do not compare"
    elif not settings.held_out and differ(_cleaning):
        obstacle = "arms that clean or split the corpus differently train on each other's held-out text"
        obstacle += ", so name other text in `held_out`, as in held_out=[test.txt]"
    elif not settings.held_out and configs[0].tokens and not configs[0].tokens.validation_share:
        obstacle = "tokens.validation_share is 0, so no text is held out"
    elif not apart and not train_settings(configs[0]).validation_sequences:
        obstacle = "train.validation_sequences is 0, so no loss is measured"
    tasks = configs[0].evaluate.tasks if configs[0].evaluate else {}
    if obstacle and not tasks:
        raise InputError(f"has no `evaluate` tasks to compare arms on, and {obstacle}", "base")
    loss = None if obstacle else "bits_per_byte" if tokenizers else "held_out_loss"
    scores = [f"{name}.{each}" for name, task in tasks.items() for each in _comparable_metrics(task, tokenizers)]
    known = [*filter(None, [loss]), *scores]
    if settings.metric and settings.metric not in known:
        raise InputError(f"these arms have no '{settings.metric}'; {did_you_mean(settings.metric, known)}", "metric")
    # Left alone, the conclusion would rest on the first score that a task reports, which is here one per token.
    is_per_token = tokenizers and not loss and _is_per_token(next(iter(tasks.values())))
    return Evaluation(settings.metric or (scores[0] if is_per_token else None), loss, apart and bool(loss), shares)


def _objective_kind(config: Config) -> str:
    if config.objective_kind:
        return config.objective_kind
    from orchestrator.training.estimates import planned_objective  # Only the pretrained model's own config can tell.

    return planned_objective(config, {}).kind


def _comparable_metrics(task: Task, tokenizers_differ: bool) -> Sequence[str]:
    return [
        name
        for name in (*task.rates, *task.other_metrics)
        if not (tokenizers_differ and name in task.per_token_metrics)
    ]


def _is_per_token(task: Task) -> bool:
    return any(rate in task.per_token_metrics for rate in task.rates)


def _brings_tokenizer(config: Config) -> str | None:
    own = config.tokenizer.pretrained if config.tokenizer else None
    return own or config.model.pretrained or config.objective.other_models().get("teacher")


def _validation(config: Config) -> Any:
    train = train_settings(config)
    lengths = [phase.length_in(train) for phase in train.phases]
    return config.tokens, train.sequence_length, lengths, train.validation_sequences, train.isolate_documents


def _cleaning(config: Config) -> Any:
    """A document is held out by its text, so arms that only choose other documents agree on which are."""
    assert config.corpus
    share = config.tokens and config.tokens.validation_share
    return config.corpus.model_dump(exclude={"sources", "languages", "workers"}), config.data_seed, share


def confounders(study: Study) -> Iterator[str]:
    """What the configs alone show. `analysis.py` adds what shows only once the arms have run."""
    first, *others = study.variants
    reference = first.config.identity("")
    expected = [*study.protocol.varied_keys, *BUDGET_KEYS]
    for variant in others:
        settings = variant.config.identity("")
        for key in sorted(reference.keys() & settings.keys()):
            is_expected = any(fnmatchcase(f"{key}.", f"{each}.*") or each.startswith(f"{key}.") for each in expected)
            if reference[key] != settings[key] and not is_expected:
                yield f"'{variant.label}' also differs in {key}: {settings[key]}, against {reference[key]}"
    seen: dict[str, str] = {}
    for variant in study.variants:
        config = variant.config
        twin = seen.setdefault(repr((config.identity(""), config.places(), config.corpus)), variant.label)
        if twin != variant.label:
            yield f"'{variant.label}' is the same training as '{twin}', so they share one result"
    if len({variant.config.objective.format for variant in study.variants}) > 1:
        yield "the input formats differ, and the budget counts their padding, so arms see different amounts of text"
    if len({repr(variant.config.tokenizer) for variant in study.variants}) > 1 and first.config.evaluate:
        for name in (name for name, task in first.config.evaluate.tasks.items() if _is_per_token(task)):
            yield f"the perplexity and accuracy of {name} are per token, so they favour the smaller vocabulary"
    if study.protocol.loss == "bits_per_byte":
        tokenizers = [variant.config.tokenizer or TokenizerConfig.default() for variant in study.variants]
        if any(not each.keeps_spaces or each.lowercase or each.strip_accents for each in tokenizers):
            yield "a tokenizer drops spaces, case or rare characters, which lowers its bits per byte for free"


MOST_RUNS = 1000
_NOT_FACTORS = {"seed": "list those in `seeds`", "name": "the study names its runs", "store": "arms share one store"}

Factors = dict[str, dict[str, dict[str, Any]]]
"""By factor and level, the dotted keys to set."""


def load_study(name: str, overrides: Iterable[str] | None = None) -> Study:
    file = read_study(name, overrides)
    try:
        return _expand(file)
    except InputError as error:
        raise InputError(file.origins.blame(error.key, str(error)) if error.key else str(error)) from None


def _expand(file: StudyFile) -> Study:
    settings, factors = file.settings, _factors(file.settings)
    keys = sorted({key for levels in factors.values() for changes in levels.values() for key in _dotted(changes)})
    for key in set(keys) & set(_NOT_FACTORS):
        raise InputError(f"cannot change `{key}`: {_NOT_FACTORS[key]}", "vary" if settings.vary else "variants")
    variants = [_variant(file, factors, levels) for levels in _combinations(settings, factors)]
    if any(not (variant.config.train and variant.config.corpus) for variant in variants):
        raise InputError("needs `corpus` and `train` sections, since a study compares pretrainings", "base")
    for key in sorted(set(file.overridden) & set(keys)):
        raise InputError(f"sets {key} in each arm, so the override of that key would have no effect", "vary")
    warnings = []
    if set(keys) & set(BUDGET_KEYS):
        warnings.append("the budget is itself varied, so arms do not get the same one")
    else:
        variants = equalise(variants, settings.budget)
    held_out = None
    if settings.held_out:
        corpus = {"sources": settings.model_dump(exclude_unset=True)["held_out"], "filters": [], "dedup": []}
        config = {"name": f"{settings.name}-held-out", "store": file.base.store, "corpus": corpus}
        held_out = type(file.base).model_validate(config)
    protocol = Protocol(
        factors={factor: list(levels) for factor, levels in factors.items()},
        varied_keys=keys,
        warnings=warnings,
        **settings.model_dump(include={"seeds", "question", "budget", "confidence", "curve"}),
        **choose_evaluation([variant.config for variant in variants], settings)._asdict(),
    )
    return Study(str(settings.name), protocol, variants, held_out)


def _factors(settings: StudyConfig) -> Factors:
    given = settings.vary | ({"variant": settings.variants} if settings.variants else {})
    factors: Factors = {}
    for name, levels in given.items():
        if isinstance(levels, dict):
            factors[name] = {label: changes or {} for label, changes in levels.items()}
        else:
            factors[name] = {_label(value): {name: value} for value in levels}
            if len(factors[name]) < len(levels):
                raise InputError("has values that differ only in a secret: give them names", f"vary.{name}")
    return factors


def _label(value: Any) -> str:
    return without_secrets(str(value if isinstance(value, str) else getattr(value, "text", None) or json.dumps(value)))


def _dotted(changes: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in changes.items():
        yield from _dotted(value, f"{prefix}{key}.") if value and isinstance(value, dict) else [prefix + key]


def _combinations(settings: StudyConfig, factors: Factors) -> list[dict[str, str]]:
    sizes, is_grid = [len(levels) for levels in factors.values()], settings.design == "grid"
    runs = len(settings.seeds) * (math.prod(sizes) if is_grid else 1 + sum(sizes) - len(sizes))
    if runs > MOST_RUNS:
        message = f"makes {runs:,} runs, and a study may have {MOST_RUNS:,}. Try `design: one_at_a_time`"
        raise InputError(message, "vary")
    if is_grid:
        return [dict(zip(factors, labels, strict=True)) for labels in itertools.product(*factors.values())]
    first = {factor: next(iter(levels)) for factor, levels in factors.items()}
    return [first, *(first | {factor: label} for factor, levels in factors.items() for label in list(levels)[1:])]


def _variant(file: StudyFile, factors: Factors, levels: dict[str, str]) -> Variant:
    changes: dict[str, Any] = {"name": run_name(file.settings.name, list(levels.values()))}
    places = {}
    for factor, label in levels.items():
        holder = f"vary.{factor}" if factor in file.settings.vary else "variants"
        for key, value in factors[factor][label].items():
            if key in changes:
                raise InputError(f"sets {key}, as another factor does", holder)
            changes[key], places[key] = value, file.origins.places.get(holder, file.origins.file)
    return Variant(levels, derive(file.base, changes, places))
