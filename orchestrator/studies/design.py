"""A study: its file, its variants with their equal budgets, what they are compared on, and what confounds them."""

from __future__ import annotations

import copy
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import xxhash
from pydantic import AfterValidator, Field, ValidationError

from orchestrator.config import yaml_reader
from orchestrator.config.corpus import SourceEntry
from orchestrator.config.evaluate import Task
from orchestrator.config.loading import Layers, _key_of, find_config, read_config, validate
from orchestrator.config.schema import Config, Origins, Seed, _check_name, models_keeping_vocabulary, train_settings
from orchestrator.config.section import Section
from orchestrator.config.tokenizer import TokenizerConfig
from orchestrator.errors import InputError, did_you_mean, mistakes_in
from orchestrator.steps.step import check_format
from orchestrator.store.filesystem import without_secrets
from orchestrator.training.schedule import Schedule


def _check_base(base: Any) -> Any:
    if not isinstance(base, str | dict):
        raise ValueError("should be a path, the name of a shipped config, or a config written out")
    return base


def _check_variants(variants: Any) -> Any:
    if variants is None:
        return None
    if not isinstance(variants, dict) or len(variants) < 2:
        raise ValueError("should have two or more named sets of changes, such as {plain: {}, wide: {model.size: mini}}")
    for name, changes in variants.items():
        if not isinstance(changes, dict | None):
            raise ValueError(f"'{name}' should be a mapping of dotted keys to values, not {changes!r:.60}")
    return variants


def _check_levels(levels: Any) -> Any:
    if isinstance(levels, dict):
        return _check_variants(levels)
    if not isinstance(levels, list) or len(levels) < 2:
        raise ValueError("should list two or more values, such as [static, dynamic]")
    if any(value in levels[:index] for index, value in enumerate(levels)):
        raise ValueError("lists a value twice")
    return levels


def _check_seeds(seeds: list[int]) -> list[int]:
    if not seeds or len(set(seeds)) < len(seeds):
        raise ValueError("should list different seeds, such as [0, 1, 2]")
    return seeds


class StudyConfig(Section):
    name: Annotated[str, AfterValidator(_check_name)]
    """The study is kept at `<store>/studies/<name>`. By default, the name of the file."""
    question: str | None = None
    """What the study is to find out. The report shows it."""
    base: Annotated[Any, AfterValidator(_check_base)]
    """The config that every arm starts from: a path, a shipped name, or a config written out, which may `extend`."""
    vary: dict[str, Annotated[Any, AfterValidator(_check_levels)]] = {}
    """The factors: a dotted key with a list of values, or any name with named sets of changes."""
    variants: Annotated[Any, AfterValidator(_check_variants)] = None
    """Named sets of changes, as one more factor."""
    design: Literal["grid", "one_at_a_time"] = "grid"
    """Every combination, or each factor's levels while the others keep their first."""
    seeds: Annotated[list[Seed], AfterValidator(_check_seeds)] = [0, 1, 2]
    """Each variant is trained once with each."""
    budget: Literal["tokens", "flops"] = "tokens"
    """What every arm gets as much of as the first."""
    tokenizers: Literal["shared", "own"] = "shared"
    """Where only their corpora differ, arms take the first arm's tokenizer, or each learn their own."""
    held_out: list[SourceEntry] = []
    """The text to compare arms on. By default, the first arm's validation documents."""
    metric: str | None = None
    """What the conclusion rests on, as `task.metric`. By default the held-out loss, or else the first task's score."""
    confidence: Annotated[float, Field(ge=0.5, lt=1)] = 0.95
    """How often an interval covers the true effect."""
    curve: Literal["corpus_bytes", "parameters", "tokens"] | None = None
    """Fits a power law of the metric against this."""


class StudyFile(NamedTuple):
    settings: StudyConfig
    base: Config
    origins: Origins
    overridden: list[str]
    """The keys of the base that the command line has set."""


def is_study(name: str) -> bool:
    value = _parse(name)[0].value
    return isinstance(value, dict) and bool({"vary", "variants"} & set(value))


def read_study(name: str, overrides: Iterable[str] | None = None) -> StudyFile:
    """An override of one of the study's own keys changes the study, and any other its base."""
    document, shown, folder = _parse(name)
    if not is_study(name):
        raise InputError(
            f"{shown}:1: is no study, since it has no `vary` or `variants`. A config is for `orchestrator run`"
        )
    own = Layers(Origins(shown, {key: f"{shown}:{line}" for key, line in document.lines.items()}))
    own.data = {"name": Path(name.partition("?")[0]).stem} | document.value
    own.problems = [f"{shown}:{line}: {message}" for line, message in document.problems]
    of_base = []
    for override in overrides or ():
        if (key := override.partition("=")[0]) in StudyConfig.model_fields:
            own.data.pop(key, None)
            own.add_override(override)
        else:
            of_base.append(override)
    try:
        settings = StudyConfig.model_validate({key: value for key, value in own.data.items() if value is not None})
        if not settings.vary and not settings.variants:
            own.problems.append(own.origins.blame("vary", "is required, unless there are `variants`"))
    except ValidationError as failure:
        own.problems += [own.origins.blame(_key_of(error["loc"], own.data), error["msg"]) for error in failure.errors()]
    if own.problems:
        raise mistakes_in("study", own.problems)
    base = _load_base(settings.base, of_base, own.origins, (f"{folder}/{Path(shown).name}",))
    return StudyFile(settings, base, own.origins, [override.partition("=")[0] for override in of_base])


def derive(config: Config, changes: Mapping[str, Any], places: Mapping[str, str]) -> Config:
    """`config` with dotted keys set, at `places`. A `*` in a key stands for every entry of `corpus.sources`."""
    layers = Layers(copy.deepcopy(config._origins))
    layers.origins.layer += 1
    layers.data = config.model_dump(exclude_unset=True) | {"store": config.store}
    if any(key.partition(".")[0] == "model" for key in changes):  # Another model may call for other values.
        layers.restore_auto()
    count = len(config.corpus.sources) if config.corpus else 0
    for key, value in changes.items():
        for each in [key.replace("*", str(index), 1) for index in range(count)] if ".*." in key else [key]:
            layers.set(each, value, places.get(key, layers.origins.file))
    return validate(layers)


def _parse(name: str) -> tuple[yaml_reader.YamlDocument, str, str]:
    url = find_config(name, "", ())
    shown, folder = os.path.relpath(url) if url.startswith(os.getcwd() + os.sep) else url, url.rpartition("/")[0] or "/"
    return yaml_reader.parse(read_config(url, shown), shown, base=folder), shown, folder


def _load_base(base: Any, overrides: list[str], origins: Origins, within: tuple[str, ...]) -> Config:
    layers, written = Layers(Origins()), dict(base) if isinstance(base, dict) else {"extends": base}
    if parent := written.pop("extends", None):
        try:
            layers.add_file(str(parent), getattr(parent, "base", ""), within)
        except InputError as error:
            raise InputError(origins.blame("base", str(error))) from None
    layers.origins.file = layers.origins.file or origins.file
    for key, value in written.items():
        layers.set(key, value, origins.places.get(f"base.{key}", origins.file))
    layers.origins.layer += 1
    for override in overrides:
        layers.add_override(override)
    return validate(layers, is_final=False)


_FORMAT = 1
_LONGEST_NAME = 150


@dataclass(frozen=True)
class Variant:
    levels: dict[str, str]
    """The level of each factor."""
    config: Config

    @property
    def label(self) -> str:
        return ", ".join(self.levels.values())


@dataclass(frozen=True)
class Protocol:
    """How the arms are compared."""

    factors: dict[str, list[str]]
    """The levels of each factor. The others are compared with the first."""
    varied_keys: list[str]
    seeds: list[int]
    question: str | None
    budget: str
    confidence: float
    curve: str | None
    metric: str | None
    loss: str | None
    """`held_out_loss`, `bits_per_byte`, or None where only task scores compare."""
    scores_apart: bool
    """The arms' own validations are not one and the same, so each export is scored on the study's text."""
    shares_tokenizer: bool
    """Arms with another corpus take the first arm's tokenizer."""
    warnings: list[str]


@dataclass(frozen=True)
class Study:
    name: str
    protocol: Protocol
    variants: list[Variant]
    """The first is the reference."""
    held_out: Config | None
    """Builds the corpus that arms are scored on, where the study names one."""

    @property
    def store(self) -> str:
        return self.variants[0].config.store

    @property
    def address(self) -> str:
        return f"{self.store.rstrip('/')}/studies/{self.name}"

    @property
    def configs(self) -> list[Config]:
        """One for each variant, and that of the held-out text."""
        return [*(variant.config for variant in self.variants), *filter(None, [self.held_out])]

    def arm(self, variant: Variant, seed: int) -> Config:
        return variant.config.model_copy(update={"seed": seed, "name": f"{variant.config.name}-seed{seed}"})

    def to_dict(self, resolve: Callable[[Config], dict[str, Any]]) -> dict[str, Any]:
        return {
            "format": _FORMAT,
            "name": self.name,
            "protocol": vars(self.protocol),
            "variants": [{"levels": variant.levels, "config": resolve(variant.config)} for variant in self.variants],
            "held_out": self.held_out and resolve(self.held_out),
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Study:
        check_format("the study", data.get("format"), _FORMAT)
        variants = [Variant(entry["levels"], Config.model_validate(entry["config"])) for entry in data["variants"]]
        held_out = data["held_out"] and Config.model_validate(data["held_out"])
        return cls(data["name"], Protocol(**data["protocol"]), variants, held_out)


def run_name(study: str, labels: Sequence[str]) -> str:
    """Labels that a folder's name cannot hold as they are get a hash, so that no two arms meet."""
    exact = "-".join([study, *labels])
    plain = re.sub(r"[^\w.+=-]+", "_", exact).encode()[:_LONGEST_NAME].decode(errors="ignore")
    is_ambiguous = plain != exact or (len(labels) > 1 and any("-" in label for label in labels))
    return f"{plain}-{xxhash.xxh32_hexdigest(repr(list(labels)).encode())}" if is_ambiguous else plain


BUDGET_KEYS = ("train.steps", "train.tokens", "train.epochs")


def equalise(variants: list[Variant], budget: str) -> list[Variant]:
    first, *others = variants
    if not (train_settings(first.config).steps or train_settings(first.config).tokens):
        if budget == "tokens" and all(_epoch(other.config) == _epoch(first.config) for other in others):
            return variants
        raise InputError("counts in epochs, which differ between these arms: set train.steps or train.tokens", "base")
    spend = _flops if budget == "flops" else _tokens
    allowed, equal = spend(first.config), [first]
    for variant in others:
        if (spent := spend(variant.config)) != allowed:
            tokens = max(1, round(_tokens(variant.config) * allowed / spent))
            variant = replace(variant, config=derive(variant.config, {"train.tokens": tokens}, {}))
        equal.append(variant)
    return equal


def _epoch(config: Config) -> Any:
    """All that decides how many tokens an epoch has."""
    train, data = train_settings(config), config.model_dump(include={"corpus", "tokenizer", "tokens", "data_seed"})
    return data, config.model.pretrained, config.objective.format, train.language_exponent


def _tokens(config: Config) -> int:
    schedule = Schedule.of(train_settings(config), 0)
    return schedule.tokens_after(schedule.steps)


def _flops(config: Config) -> float:
    from orchestrator.pipeline.planning import blaming
    from orchestrator.training.sizing import size_up

    with blaming(config):
        return size_up(config, {})["flops"]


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
    # The other objectives have no fixed reference loss, so only their own loss under the same settings compares.
    lacks_reference = kind not in ("mlm", "clm") and (apart or differ(lambda config: config.objective))
    if lacks_reference or kind == "layer_distillation" or any(_objective_kind(other) != kind for other in configs[1:]):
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


def _objective_kind(config: Config) -> str | None:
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
    return own or next((source for source, _ in models_keeping_vocabulary(config).values()), None)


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
    expected = [*study.protocol.varied_keys, *BUDGET_KEYS, *first.config.automatic]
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
