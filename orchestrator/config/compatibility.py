"""Which corpus, model and objective go together."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from orchestrator.config.objective import LOSS_WEIGHTS
from orchestrator.errors import InputError, did_you_mean

if TYPE_CHECKING:
    from orchestrator.config.schema import Config

Finding = tuple[str, str, tuple[str, ...]]
"""The key at fault, the message, and the other keys that the finding rests on."""

OBJECTIVES_OF: dict[str, tuple[str, ...]] = {
    "bert": ("mlm", "distillation", "layer_distillation", "entities", "reasoning"),
    **dict.fromkeys(("roberta", "albert", "camembert", "xlm-roberta"), ("mlm", "distillation")),
    **dict.fromkeys(("flaubert", "modernbert", "distilbert"), ("mlm", "distillation")),
    **dict.fromkeys(("gpt1", "gpt2", "gpt3", "llama", "reformer"), ("clm",)),
    "electra": ("replaced_tokens",),
    "t5": ("span_corruption",),
    "xlnet": ("permutation",),
    "elmo": ("both_ways",),
}
"""What each architecture can be trained with, its own objective first."""

MASKING = ("mlm", "replaced_tokens", "distillation", "entities")
LINES_SHUFFLED = "needs sentences in their order, and the lines of this corpus are shuffled: no two are related"
HIGHEST_ZERO_STAGE = {
    "reformer": (0, "its reversible layers run a backward pass of their own, inside the one that ZeRO follows"),
}

WITH_GRAPH = ("entities", "reasoning")
_TAUGHT = ("distillation", "layer_distillation")
_ONLY_FOR = {
    "questions": ("reasoning",),
    "sentence_task": ("mlm", "entities"),
    "input_format": (*MASKING, "layer_distillation", "both_ways"),
    "teacher": _TAUGHT,
}
_NO_ISOLATION = ("flaubert", "gpt1", "reformer", "t5", "xlnet")


def recipe_conflicts(config: Config) -> Iterator[Finding]:
    objective = config.objective
    if objective.masked_share + objective.random_share > 1 + 1e-9:
        yield "objective.random_share", "and objective.masked_share add up to more than 1", ("objective.masked_share",)
    if objective.sentence_task != "none" and config.train and config.corpus and config.corpus.shuffle_lines:
        yield "objective.sentence_task", f"{LINES_SHUFFLED}. Set it to none, or corpus.shuffle_lines to false", ()
    if objective.kind in _TAUGHT and not objective.teacher:
        yield "objective.teacher", f"is required for '{objective.kind}'", ()
    if config.knowledge and objective.kind not in WITH_GRAPH:
        yield "knowledge", f"is for the objectives {_either(WITH_GRAPH)}", ("objective.kind",)
    if not config.published:  # A recipe loads without its files, so that it can be looked at.
        yield from missing_files(config)
    if not config.model.pretrained:
        yield from architecture_conflicts(config, config.model.architecture)


def missing_files(config: Config) -> Iterator[Finding]:
    kind = config.objective.kind
    if config.corpus and not config.corpus.sources and not config.corpus.from_ and config.published:
        yield "corpus.sources", "needs at least one source: a recipe brings no text. Try corpus.sources=[FILE]", ()
    if kind in WITH_GRAPH and not (config.knowledge and config.knowledge.triples):
        yield "knowledge.triples", f"is required for '{kind}'", ()
    if kind == "reasoning" and not config.objective.questions:
        yield "objective.questions", "is required for 'reasoning'", ()


def require_files(config: Config) -> None:
    """A bare recipe loads and plans, but cannot run."""
    for key, message, _ in missing_files(config):
        raise InputError(config.blame(key, message))


def architecture_conflicts(config: Config, architecture: str) -> Iterator[Finding]:
    """A pretrained model's architecture is known, and so checked, only once the model has been looked up."""
    objective, allowed = config.objective, OBJECTIVES_OF[architecture]
    kind, rests_on = objective.kind or allowed[0], ("model.architecture", "objective.kind")
    if kind not in allowed:
        yield "objective.kind", f"{architecture} trains with {_either(allowed)}, not '{kind}'", rests_on
        return
    for key, kinds in _ONLY_FOR.items():
        if kind not in kinds and getattr(objective, key) != (default := type(objective).model_fields[key].default):
            yield f"objective.{key}", f"is for {_either(kinds)}; with '{kind}' it must be {default or 'null'}", rests_on
    for term in objective.loss_weights.keys() - (terms := LOSS_WEIGHTS.get(kind, {})).keys():
        hint = did_you_mean(term, terms) if terms else "it has no weights"
        yield f"objective.loss_weights.{term}", f"is no term of '{kind}'; {hint}", rests_on
    if train := config.train:
        if train.isolate_documents and (architecture in _NO_ISOLATION or kind not in ("mlm", "clm")):
            yield "train.isolate_documents", f"is not possible for {architecture} with '{kind}'", rests_on
        highest, reason = HIGHEST_ZERO_STAGE.get(architecture, (3, ""))
        if min(train.allowed_zero_stages, default=0) > highest:
            message = f"{architecture} takes ZeRO {highest} at most, since {reason}"
            yield "train.zero_stage" if train.zero_stage != "auto" else "train.offload", message, rests_on


def _either(kinds: tuple[str, ...]) -> str:
    return " or ".join(map(repr, kinds))
