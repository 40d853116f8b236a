"""Which steps a config stands for."""

from __future__ import annotations

from orchestrator.config.schema import Config
from orchestrator.corpus.steps import corpus_step
from orchestrator.export.steps import export_step
from orchestrator.steps.step import Step
from orchestrator.tokenization.steps import tokenizer_step, tokens_step
from orchestrator.training.steps import train_step


def steps_of(config: Config, until: str | None = None) -> list[Step]:
    """Each step comes after those that it needs. A section that is present brings the stages before it along."""
    corpus = corpus_step(config)
    tokenizer = tokenizer_step(config, corpus)
    tokens = tokens_step(config, corpus, tokenizer)
    goals = [corpus]
    if config.tokenizer or until == "tokenizer":
        goals.append(tokenizer)
    if config.tokens or until == "tokens":
        goals.append(tokens)
    if config.train:
        goals.append(export_step(train_step(config, tokenizer, tokens), tokens))

    ordered: dict[str, Step] = {}

    def visit(step: Step) -> None:
        if step.name not in ordered:
            for need in step.needs:
                visit(need)
            ordered[step.name] = step

    for goal in goals:
        visit(goal)
    return list(ordered.values())
