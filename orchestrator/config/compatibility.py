"""Which corpus, model and objective go together."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from orchestrator.config.schema import Config

Finding = tuple[str, str, tuple[str, ...]]
"""The key at fault, the message, and the other keys that the finding rests on."""

OBJECTIVES_OF = {
    **dict.fromkeys(("bert", "roberta", "albert", "camembert", "xlm-roberta", "flaubert", "modernbert"), ("mlm",)),
    **dict.fromkeys(("gpt1", "gpt2", "gpt3", "llama"), ("clm",)),
}
"""What each architecture can be trained with, its own objective first."""

LINES_SHUFFLED = "needs sentences in their order, and the lines of this corpus are shuffled: no two are related"

_MASKING_KEYS = ("sentence_task", "input_format")
_NO_ISOLATION = ("flaubert", "gpt1")


def recipe_conflicts(config: Config) -> Iterator[Finding]:
    objective = config.objective
    if objective.masked_share + objective.random_share > 1 + 1e-9:
        yield "objective.random_share", "and objective.masked_share add up to more than 1", ("objective.masked_share",)
    if objective.sentence_task != "none" and config.train and config.corpus and config.corpus.shuffle_lines:
        yield "objective.sentence_task", f"{LINES_SHUFFLED}. Set it to none, or corpus.shuffle_lines to false", ()
    if not config.model.pretrained:
        yield from architecture_conflicts(config, config.model.architecture)


def architecture_conflicts(config: Config, architecture: str) -> Iterator[Finding]:
    """A pretrained model's architecture is known, and so checked, only once the model has been looked up."""
    objective, allowed, rests_on = config.objective, OBJECTIVES_OF[architecture], ("model.architecture",)
    kind = objective.kind or allowed[0]
    if kind not in allowed:
        yield "objective.kind", f"{architecture} trains with {' or '.join(map(repr, allowed))}, not '{kind}'", rests_on
    elif kind != "mlm":
        for key in _MASKING_KEYS:
            if getattr(objective, key) != (default := type(objective).model_fields[key].default):
                yield f"objective.{key}", f"is for 'mlm'; with '{kind}' it must be {default}", rests_on
    if config.train and config.train.isolate_documents and architecture in _NO_ISOLATION:
        yield "train.isolate_documents", f"needs a mask between tokens, and {architecture} takes none", rests_on
