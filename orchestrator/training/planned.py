"""The objective and the model that a config stands for, also before the steps that they rest on are built."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

from tokenizers import Tokenizer

from orchestrator.config.schema import Config
from orchestrator.config.tokenizer import TokenizerConfig
from orchestrator.errors import InputError
from orchestrator.models.stored import StoredModel
from orchestrator.objectives.base import Objective
from orchestrator.objectives.table import objective_of
from orchestrator.pretrained.steps import config_of
from orchestrator.steps.result import Result
from orchestrator.tokenization.special import Vocabulary
from orchestrator.training.steps import models_named

_DESCRIPTION = "tokenizer.json"


def planned_objective(config: Config, finished: Mapping[str, Result | None]) -> Objective:
    """`finished` has the results that exist, by the name of their step."""
    models = {}
    for name, (source, key) in models_named(config).items():
        result = finished.get(name)
        published = result.summary["config"] if result else config_of(source, config.store, key)
        models[name] = StoredModel(key, published, result.files if result else {})
    settings = config.tokenizer or TokenizerConfig()
    if tokenizer := finished.get("tokenizer"):
        # Unless another is named, the tokenizer is the first model's own.
        for model in list(models.values())[0 if settings.from_ or settings.pretrained else 1 :]:
            _check_same_pieces(model, tokenizer)
        return objective_of(config, Vocabulary(**tokenizer.summary["vocabulary"]), models, finished)
    sizes = [model.config.get("vocab_size") for model in models.values()]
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
