"""How often a budget goes over the corpus. It needs no torch, so that the driver can say it."""

from __future__ import annotations

from orchestrator.config.training import TrainConfig
from orchestrator.steps.step import Result
from orchestrator.training.schedule import Schedule

# BERT took 40, by which another pass is worth next to nothing (Muennighoff et al. 2023).
_MOST_EPOCHS = 50


def tokens_in(tokens: Result | None) -> int | None:
    """Those to train on. An objective that makes its own examples need not count them."""
    return tokens.summary.get("tokens", {}).get("train") if tokens else None


def epochs_of(train: TrainConfig, corpus_tokens: int | None) -> float | None:
    if not (train.steps or train.tokens):
        return train.epochs or 1
    budget = train.tokens or Schedule.of(train, 0).tokens_after(train.steps or 0)
    return budget / corpus_tokens if corpus_tokens else None


def too_many_epochs(train: TrainConfig, corpus_tokens: int | None, is_bound: bool = False) -> list[str]:
    """A warning, or none. With `is_bound`, the corpus is not built yet and has at most so many tokens."""
    if train.epochs or (epochs := epochs_of(train, corpus_tokens) or 0) <= _MOST_EPOCHS:
        return []
    key, (least, most) = (
        "train.steps" if train.steps else "train.tokens",
        ("at least ", "at most ") if is_bound else ("", ""),
    )
    return [
        f"{key} means {least}{epochs:,.0f} epochs over a corpus of {most}{corpus_tokens:,} tokens. "
        "A model learns little after some tens of them, and starts to memorise: add text, or lower the budget"
    ]
