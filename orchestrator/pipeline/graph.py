"""Which steps a config stands for."""

from __future__ import annotations

from collections.abc import Iterator

from orchestrator.config.schema import Config, models_keeping_vocabulary, models_named
from orchestrator.corpus.steps import corpus_step
from orchestrator.evaluation.steps import evaluate_step
from orchestrator.export.steps import export_step
from orchestrator.pretrained import embeddings_step, pretrained_step
from orchestrator.report.build import report_step
from orchestrator.steps.step import Step
from orchestrator.tokenization.steps import tokenizer_step, tokens_step
from orchestrator.training.steps import train_step


def steps_of(config: Config, until: str | None = None) -> list[Step]:
    """Each step comes after those that it needs. A section that is present brings the stages before it along."""
    ordered: dict[str, Step] = {}

    def visit(step: Step) -> None:
        if step.name not in ordered:
            for need in step.needs:
                visit(need)
            ordered[step.name] = step

    for goal in _goals(config, until):
        visit(goal)
    if config.train or config.evaluate:
        visit(report_step(config, list(ordered.values())))
    return list(ordered.values())


def _goals(config: Config, until: str | None) -> Iterator[Step]:
    def bring_in(name: str, source: str, key: str, stage: str, weights: bool = True) -> Step:
        return pretrained_step(name, source, key, stage, weights, store=config.store)

    stage = "tokenizer" if config.corpus or config.train else "evaluate"
    models = {name: bring_in(name, source, key, stage) for name, (source, key) in models_named(config).items()}
    subject = models.get("pretrained")
    vocabulary = next((models[name] for name in models_keeping_vocabulary(config)), None)
    if config.tokenizer and config.tokenizer.pretrained:
        vocabulary = bring_in("vocabulary", config.tokenizer.pretrained, "tokenizer.pretrained", "tokenizer", False)

    corpus = corpus_step(config) if config.corpus else None
    if corpus:
        yield corpus
    if corpus or config.tokenizer or config.train:
        tokenizer = tokenizer_step(config, corpus, vocabulary, subject)
        if config.tokenizer or until == "tokenizer":
            yield tokenizer
        own = {step.name: step for step in config.objective.steps(config, tokenizer)} if config.train else {}
        tokens = own.pop("tokens", None) or (tokens_step(config, corpus, tokenizer) if corpus else None)
        if tokens and (config.tokens or until == "tokens"):
            yield tokens
        if tokens and config.train:
            others = [*models.values(), *own.values()]
            if subject and config.model.new_vocabulary:
                others.append(embeddings_step(subject, tokenizer, tokens if config.objective.reads_corpus else None))
            train = train_step(config, tokenizer, tokens, others)
            yield (subject := export_step(train, tokens))

    if config.evaluate and subject:
        name = config.evaluate.baseline
        baseline = bring_in("baseline", name, "evaluate.baseline", "evaluate") if name else None
        yield evaluate_step(config, subject, baseline, corpus)
