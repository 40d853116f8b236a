"""A document, its language's profile, and shards of documents as Parquet files."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic import ConfigDict, PositiveFloat

from orchestrator.config.corpus import UNKNOWN
from orchestrator.corpus.scripts import script_of
from orchestrator.corpus.words import SplitWords, split_words
from orchestrator.steps.step import Result
from orchestrator.store.folder import StoredFile


@dataclass(frozen=True)
class Profile:
    __pydantic_config__ = ConfigDict(extra="forbid", allow_inf_nan=False)  # For reading a file that was edited.

    stop_words: str = ""
    """Words that almost any prose holds, set apart by spaces. Without them the stop word rule does not apply."""
    word_length: tuple[float, float] = (1 / 3, 2)
    """Factors on the lowest and the highest mean word length that are allowed in English."""
    density: PositiveFloat = 1
    """How many characters of English say as much as one character of this language."""
    spaced: bool = True
    """Whether spaces set words apart."""
    punctuated: bool = True
    """Whether sentences end in a mark."""
    as_in_fineweb: bool = False
    """Keeps two quirks that FineWeb's English thresholds were set with, and that only harm other languages: marks
    count as words without a letter, and only a line's last character says whether it is prose."""
    letters: str = ""
    """The letters that are not foreign, as the inside of a character class. Empty means that none is foreign."""
    thresholds: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """Derived from a reference, by filter and rule. They stand in for the settings that are at their defaults."""

    @cached_property
    def stop_word_hashes(self) -> np.ndarray:
        return np.unique(split_words(self.stop_words).hashes)


NEUTRAL = Profile()

PROFILES = {
    "en": Profile("the be to of and that have with", (1, 1), as_in_fineweb=True, letters="a-z"),
    "nl": Profile("de het een van en in dat is te op met voor", (1, 1.2), letters="a-záäèéëíïóöúü"),
    "de": Profile("der die das und in den von zu mit ist ein eine", (1, 1.3), letters="a-zäöüß"),
    "fr": Profile("de la le les et des un une que en du est", (0.9, 1), letters="a-zàâæçèéêëîïôœùûüÿ"),
    "it": Profile("di e il la che in un una per del non con", (1, 1), letters="a-zàèéìíîòóùú"),
    "es": Profile("de la que el en y los del se las por un", (1, 1), letters="a-záéíñóúü"),
    "pt": Profile("de a o que e do da em um para com uma", (1, 1), letters="a-zàáâãçéêíóôõú"),
    "fi": Profile("ja on ei että se oli ovat mutta kun myös tai sen hän kuin joka", (1, 1.5), letters="a-zåäöšž"),
    "ar": Profile("في من على إلى أن عن مع هو هي التي الذي أو ما هذا هذه و", (0.8, 1), letters=r"a-z\p{Arabic}"),
    "ko": Profile(word_length=(0.5, 1), density=2, letters=r"a-z\p{Hangul}\p{Han}"),
    "zh": Profile(density=3, spaced=False, letters=r"a-z\p{Han}"),
    "ja": Profile(density=2, spaced=False, letters=r"a-z\p{Han}\p{Hiragana}\p{Katakana}ー"),
    **dict.fromkeys(("th", "lo"), Profile(spaced=False, punctuated=False)),
    **dict.fromkeys(("km", "my", "bo", "dz"), Profile(spaced=False)),
}
"""For English, and for where there is too little text to derive a profile from."""


class Label(NamedTuple):
    language: str
    score: float


UNIDENTIFIED = Label(UNKNOWN, 0.0)


@dataclass(slots=True)
class Document:
    id: str
    """Its source's own id, if it has one, so two documents may have the same."""
    text: str
    """A filter may assign to it."""
    url: str | None = None
    source: str = ""
    label: Label | None = None
    """None until a filter asks for the language, so that it is identified on the text as edited so far."""
    line_labels: dict[str, Label] | None = None
    """By the text of the line, so that they survive the removal of other lines."""
    annotations: list[str] = field(default_factory=list)
    quality_score: float | None = None
    row: int = 0
    """Its place in its shard, which does not change when other documents go."""
    fields: dict[str, str | None] = field(default_factory=dict)
    """Its source's `keep_fields`."""
    web: bool = False
    """Whether it was taken from a web page. Known only while it is filtered."""
    identify: Callable[[str], Label] = field(default=lambda text: UNIDENTIFIED, repr=False, compare=False)
    profiles: Mapping[str, Profile] = field(default_factory=dict, repr=False, compare=False)
    """The derived ones, by language and script."""
    _script: str = field(default="", repr=False, compare=False)
    _split: tuple[str, SplitWords] | None = field(default=None, repr=False, compare=False)

    def identified(self) -> Label:
        if self.label is None:
            self.label = self.identify(self.text)
        return self.label

    @property
    def language(self) -> str:
        return self.identified().language

    @property
    def tag(self) -> str:
        """Its language and its script, such as `sr_Latn`."""
        self._script = self._script or script_of(self.text)
        return f"{self.language}_{self._script}"

    @property
    def profile(self) -> Profile:
        return (self.profiles and self.profiles.get(self.tag)) or PROFILES.get(self.language, NEUTRAL)

    @property
    def words(self) -> SplitWords:
        if self._split is None or self._split[0] != self.text:
            self._split = (self.text, split_words(self.text))
        return self._split[1]

    def forget_words(self) -> None:
        self._split = None


SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "text": pa.string(),
        "url": pa.string(),
        "language": pa.string(),
        "source": pa.string(),
        "language_score": pa.float64(),
        "line_languages": pa.list_(pa.string()),
        "line_scores": pa.list_(pa.float64()),
        "annotations": pa.list_(pa.string()),
        "quality_score": pa.float64(),
    }
)
"""The columns that every corpus has. `CLUSTER_SIZE` and the sources' `keep_fields` follow them."""
CLUSTER_SIZE = "cluster_size"
_WORKING_SCHEMA = pa.schema([*SCHEMA, ("row", pa.uint32()), ("fields", pa.map_(pa.string(), pa.string()))])


def read_table(file: StoredFile, columns: list[str] | None = None) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(file.read())).read(columns, use_threads=False)


def parquet_bytes(table: pa.Table, compression: str = "zstd") -> bytes:
    sink = pa.BufferOutputStream()
    repetitive = [name for name in ("language", "source", "reason") if name in table.column_names]
    pq.write_table(table, sink, compression=compression, use_dictionary=repetitive, write_statistics=repetitive)
    return sink.getvalue().to_pybytes()


def to_table(documents: Sequence[Document]) -> pa.Table:
    """The columns of `SCHEMA`, `row`, and `fields` as one map, so that no name of the user's can clash with ours."""
    lines = [_labels_of_lines(document) for document in documents]
    columns = [
        [document.id for document in documents],
        # As bytes, or else each string would keep a UTF-8 copy of itself.
        pa.array((document.text.encode() for document in documents), pa.string(), size=len(documents)),
        [document.url for document in documents],
        [document.language for document in documents],
        [document.source for document in documents],
        [document.identified().score for document in documents],
        [[label.language for label in labels] if labels else None for labels in lines],
        [[label.score for label in labels] if labels else None for labels in lines],
        [document.annotations for document in documents],
        [document.quality_score for document in documents],
        [document.row for document in documents],
        [document.fields for document in documents],
    ]
    return pa.table(columns, schema=_WORKING_SCHEMA)


def finished(table: pa.Table, fields: Sequence[str], cluster_sizes: np.ndarray) -> pa.Table:
    """A shard as users get it. It has a column for the fields of every source, so that all shards load as one table."""
    result = table.select(SCHEMA.names).append_column(CLUSTER_SIZE, pa.array(cluster_sizes, pa.int64()))
    for name in fields:
        result = result.append_column(name, pc.map_lookup(table["fields"], pa.scalar(name), "first"))
    return result


def to_documents(table: pa.Table) -> list[Document]:
    documents = []
    for *values, row, fields in zip(*(column.to_pylist() for column in table.columns), strict=True):
        id_, text, url, language, source, score, line_languages, line_scores, annotations, quality = values
        lines = line_languages and dict(zip(text.split("\n"), map(Label, line_languages, line_scores), strict=True))
        label = Label(language, score)
        documents.append(Document(id_, text, url, source, label, lines, annotations, quality, row, dict(fields)))
    return documents


def _labels_of_lines(document: Document) -> list[Label] | None:
    labels = document.line_labels
    return None if labels is None else [labels.get(line, UNIDENTIFIED) for line in document.text.split("\n")]


SHARD_BYTES = 16 << 20
SHARD_DOCUMENTS = 50_000


class ShardSlice(NamedTuple):
    """The rows of a stored file that make one shard."""

    file: StoredFile
    rows: range
    size: int
    origin: int
    """The index of its source, or of its earlier corpus."""

    def read(self, columns: list[str] | None = None) -> pa.Table:
        table = read_table(self.file, columns)
        if len(table) > len(self.rows):  # A copy, so that the rest of the file is freed.
            table = table.take(np.arange(self.rows.start, self.rows.stop))
        return table


def slices_of(result: Result, origin: int) -> Iterator[ShardSlice]:
    for shard in result.shards:
        rows, size = shard["documents"], shard["bytes"]
        count = min(rows, max(-(-size // SHARD_BYTES), -(-rows // SHARD_DOCUMENTS)))
        for start, stop in pairwise(rows * index // count for index in range(count + 1)):
            yield ShardSlice(result.shard_file(shard), range(start, stop), size // count, origin)
