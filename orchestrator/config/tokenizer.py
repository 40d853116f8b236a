"""The `tokenizer` and `tokens` sections."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from orchestrator.config.section import How, Location, Section


class TokenizerConfig(Section):
    from_: Annotated[Location | None, How, Field(alias="from")] = None
    """The URL of a finished tokenizer stage, to use in place of training one."""
    kind: Literal["unigram", "bpe"] = "unigram"
    """SentencePiece's algorithm."""
    vocab_size: Annotated[int, Field(ge=300, le=2_000_000)] = 32_000
    """The number of pieces, with the 5 special tokens and the 256 bytes."""
    character_coverage: Annotated[float, Field(ge=0.98, le=1)] = 0.9995
    """The share of the text whose characters get a piece. Rarer ones are spelt in bytes, so no text is lost."""
    sample_bytes: Annotated[int, Field(ge=1000)] = 200_000_000
    """How much text to train on. It is drawn evenly from the whole corpus."""


class TokensConfig(Section):
    validation_share: Annotated[float, Field(ge=0, le=0.5)] = 0.01
    """The share of documents held out from training. Above 0, at least one is."""
