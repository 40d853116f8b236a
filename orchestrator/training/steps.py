"""What the `train` stage depends on."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from orchestrator.checkpoints.catalog import checkpoint_folder, list_steps
from orchestrator.config.scaling import FOLLOW_THE_BUDGET
from orchestrator.config.schema import Config, models_named, source_weights, train_settings
from orchestrator.errors import InputError, require_extra
from orchestrator.steps.process import heavy_imports
from orchestrator.steps.step import EXTENDED, MANIFEST, Result, Step, StoredRun
from orchestrator.store.filesystem import redacted
from orchestrator.store.folder import Folder
from orchestrator.store.inputs import InputFile


def train_step(config: Config, tokenizer: Step, tokens: Step, others: Sequence[Step] = ()) -> Step:
    train = train_settings(config)
    settings = {
        **config.model.identity("model"),
        **config.objective.identity("objective"),
        **train.identity("train"),
        "corpus.sources.weight": source_weights(config),
        "seed": config.seed,
    }
    return Step(
        name="train",
        stage="train",
        kind="train",
        version=2,
        settings=settings,
        build="orchestrator.training.supervisor:build",
        needs=(tokenizer, tokens, *others),
        find_inputs=partial(_find_parent, config),
        extends=partial(_branch_point, config, settings),
        config_key="train",
        check=partial(_check, config),
        ranks=train.workers.min if train.workers else 1,
    )


def _find_parent(config: Config) -> list[InputFile]:
    """The checkpoint to continue from. Its training's fingerprint and its step identify it, even once it is removed."""
    parent = train_settings(config).continue_from
    if parent is None:
        return []
    try:
        training = StoredRun.open(parent.url_in(config.store)).training
    except InputError as error:
        raise InputError(str(error), "train.continue_from.run") from None
    step = parent.step or max(list_steps(training), default=None)
    if step is None:
        raise InputError(f"{parent.run} has no checkpoint yet", "train.continue_from.run")
    return [InputFile(checkpoint_folder(training, step).url, 0, f"{training.name}/{step}")]


BUDGET_KEYS = ("train.steps", "train.tokens", "train.epochs")


def _branch_point(config: Config, settings: Mapping[str, Any], earlier: Result) -> InputFile | None:
    """The checkpoint at which `earlier` began to decay, if the config is the same but for a larger budget."""
    train, summary, before = train_settings(config), earlier.summary, earlier.manifest["settings"]
    now = redacted(json.loads(json.dumps(settings)))
    changed = {key for key in before.keys() | now.keys() if before.get(key) != now.get(key)}
    if not (step := summary.get("decay_start")) or changed - {*BUDGET_KEYS, *FOLLOW_THE_BUDGET}:
        return None
    tokens = train.tokens or (train.epochs or 1) * summary["epoch_tokens"]
    is_raised = train.steps > summary["steps"] if train.steps else tokens > summary["tokens"]
    training = Folder(earlier.url)
    checkpoint = checkpoint_folder(training, step)
    if not is_raised or not checkpoint.exists(MANIFEST):
        return None
    return InputFile(checkpoint.url, 0, f"{training.name}/{step}", EXTENDED)


def as_of_version(config: Config, version: int | None) -> Config:
    """A training goes on as the release that began it would have. The micro-batch shapes dropout's random numbers."""
    if version != 1:
        return config
    train = train_settings(config)
    micro_batch_size = 32 if train.micro_batch_size == "auto" else train.micro_batch_size
    then = train.model_copy(update={"micro_batch_size": micro_batch_size, "max_rollbacks": 0})
    return config.model_copy(update={"train": then})


def _check(config: Config) -> None:
    train = train_settings(config)
    if train.wandb:
        require_extra("wandb", "wandb", "train.wandb")
    config.objective.check(config)
    # Building the model loads transformers, which takes seconds, so it is tried only where it can fail.
    rescales = any(phase.rope_theta for phase in train.phases)
    if config.model.config or models_named(config) or config.model.chosen_architecture.has_limits or rescales:
        with heavy_imports():
            from orchestrator.training.estimates import planned_objective

        planned_objective(config, {}).spec.skeleton()
