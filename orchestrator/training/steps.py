"""What the `train` stage depends on."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from orchestrator.checkpoints.catalog import checkpoint_folder, list_steps
from orchestrator.config.schema import Config, models_named, source_weights, train_settings
from orchestrator.errors import InputError, require_extra
from orchestrator.steps.process import heavy_imports
from orchestrator.steps.step import Step, StoredRun
from orchestrator.store.inputs import InputFile


def train_step(config: Config, tokenizer: Step, tokens: Step, others: Sequence[Step] = ()) -> Step:
    train = train_settings(config)
    return Step(
        name="train",
        stage="train",
        kind="train",
        version=2,
        settings={
            **config.model.identity("model"),
            **config.objective.identity("objective"),
            **train.identity("train"),
            "corpus.sources.weight": source_weights(config),
            "seed": config.seed,
        },
        build="orchestrator.training.supervisor:build",
        needs=(tokenizer, tokens, *others),
        find_inputs=partial(_find_parent, config),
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


def _check(config: Config) -> None:
    train = train_settings(config)
    if train.wandb:
        require_extra("wandb", "wandb", "train.wandb")
    config.objective.check(config)
    # Building the model loads transformers, which takes seconds, so it is tried only where it can fail.
    if config.model.config or models_named(config) or config.model.chosen_architecture.has_limits:
        with heavy_imports():
            from orchestrator.training.estimates import planned_objective

        planned_objective(config, {}).spec.skeleton()
