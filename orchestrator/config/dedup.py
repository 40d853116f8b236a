"""The entries of `corpus.dedup`."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from orchestrator.config.choice import Choice
from orchestrator.config.section import Section


class NoSettings(Section):
    pass


class Spans(Section):
    sentences: Annotated[int, Field(ge=1, le=100)] = 3
    """The number of sentences in a span."""


class MinHash(Section):
    words: Annotated[int, Field(ge=1, le=100)] = 5
    """Documents are compared as sets of runs of this many words."""
    bands: Annotated[int, Field(ge=1, le=64)] = 14
    """Two documents are copies when all hashes of any one band agree. More bands remove more."""
    hashes_per_band: Annotated[int, Field(ge=1, le=64)] = 8
    """At Jaccard similarity s, a band agrees with chance s to the power of this number."""


class Dedup(Choice):
    url: NoSettings | None = None
    """Documents with the same address."""
    exact: NoSettings | None = None
    """Documents with the same text."""
    minhash: MinHash | None = None
    """Documents with nearly the same text."""
    line: NoSettings | None = None
    """Lines that occur earlier in the corpus."""
    paragraph: NoSettings | None = None
    """Paragraphs, set apart by blank lines, that occur earlier in the corpus."""
    span: Spans | None = None
    """Runs of sentences that occur earlier in the corpus, as in C4."""
