"""What the `tokenizer` and `tokens` stages depend on."""

from __future__ import annotations

from orchestrator.config.schema import Config
from orchestrator.config.tokenizer import TokenizerConfig, TokensConfig
from orchestrator.steps.step import Step


def tokenizer_step(
    config: Config, corpus: Step | None, pretrained: Step | None = None, model: Step | None = None
) -> Step:
    """`pretrained` is the step that brings in a tokenizer to use as it is, and `model` brings in `model.pretrained`."""
    settings = config.tokenizer or TokenizerConfig.default()
    if pretrained and not settings.from_:
        return Step(
            name="tokenizer",
            stage="tokenizer",
            kind="tokenizer",
            version=1,
            settings={"tokenizer.pretrained": True},
            build="orchestrator.tokenization.build:adopt_tokenizer",
            needs=(pretrained, corpus) if corpus else (pretrained,),
        )
    sources = (corpus, model if settings.reads_pretrained else None)
    return Step(
        name="tokenizer",
        stage="tokenizer",
        kind="tokenizer",
        version=3,
        settings=settings.identity("tokenizer") | {"data_seed": config.data_seed},
        build="orchestrator.tokenization.build:train_tokenizer",
        needs=() if settings.from_ else tuple(filter(None, sources)),
        adopted_from=settings.from_,
    )


def tokens_step(config: Config, corpus: Step, tokenizer: Step) -> Step:
    return Step(
        name="tokens",
        stage="tokens",
        kind="tokens",
        version=3,
        settings=(config.tokens or TokensConfig()).identity("tokens") | {"data_seed": config.data_seed},
        build="orchestrator.data.shards:build",
        needs=(corpus, tokenizer),
    )
