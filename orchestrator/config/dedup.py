"""The entries of `corpus.dedup`, and the settings of decontamination."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from orchestrator.config.edits import Files, NoSettings
from orchestrator.config.section import Choice, Section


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


class Decontaminate(Section):
    against: Annotated[Files, Field(min_length=1)]
    """Evaluation files: JSON, JSON Lines, Parquet, CSV, TSV or plain text. All text in them counts."""
    words: Annotated[int, Field(ge=1, le=100)] = 13
    """A run of this many words that also occurs in those files is cut out."""
    margin: Annotated[int, Field(ge=0)] = 200
    """This many characters on both sides go with it, and so does a piece that is left shorter than this."""
    max_pieces: Annotated[int, Field(ge=0)] = 10
    """A document that falls into more pieces is dropped. With 0, every document with a match is."""
    max_documents: Annotated[int, Field(ge=1, le=10_000)] = 10
    """A run that occurs in more documents than this is a stock phrase, and stays."""
