"""Documents as Parquet files."""

from __future__ import annotations

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from orchestrator.corpus.document import UNIDENTIFIED, Document, Label
from orchestrator.store.folder import StoredFile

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
"""The columns that every corpus has. The sources' `keep_fields` follow them."""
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


def finished(table: pa.Table, fields: Sequence[str]) -> pa.Table:
    """A shard as users get it. It has a column for the fields of every source, so that all shards load as one table."""
    result = table.select(SCHEMA.names)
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
