"""Queries with their judged documents, and BEIR's folders, which hold them."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from orchestrator.errors import InputError
from orchestrator.evaluation import readers
from orchestrator.evaluation.examples import Example, TaskRow, name_of, number_of, text_of
from orchestrator.evaluation.readers import File


@dataclass
class Query(Example):
    """Its text is the query."""

    documents: dict[str, str] = field(default_factory=dict, repr=False, compare=False)
    """All that are searched, by id. The queries of a split share them."""
    label: dict[str, float] = field(default_factory=dict)
    """The relevance of each judged document. One that has none is a hard negative."""

    @property
    def relevant(self) -> list[str]:
        return [name for name, gain in self.label.items() if gain > 0]


_PART = re.compile(r"(.*)/(corpus|queries|qrels/[^/.]+)\.(?:jsonl|tsv)(?:\.\w+)?")
_QRELS = ("query-id", "corpus-id", "score")


def read_beir(files: Sequence[File], split: str) -> list[Query] | None:
    """None unless the files are a BEIR folder. `split` is the task's key, such as `train` or `test.dev`."""
    found = [(match[1], match[2], file) for file in files if (match := _PART.fullmatch(file.name))]
    roots, parts = {root for root, part, _ in found if "/" in part}, {part: file for _, part, file in found}
    if not roots:
        return None
    if len(roots) > 1:
        raise InputError(f"{min(roots)} and {max(roots)} are both BEIR folders: name one")
    choices = [f"qrels/{name}" for name in reversed(split.split("."))]
    qrels = next((name for name in choices if name in parts), choices[-1])
    for part in ("corpus", "queries", qrels):
        if part not in parts:
            raise InputError(f"the BEIR folder {min(roots)} has no {part}.{'tsv' if part == qrels else 'jsonl'}")
    documents, texts = _by_id(parts["corpus"]), _by_id(parts["queries"])
    queries: dict[str, Query] = {}
    for row in readers.read_table(parts[qrels], _QRELS, _QRELS, (), None):
        query, document = (name_of(row[column], row) for column in _QRELS[:2])
        for name, known, part in ((query, texts, "queries"), (document, documents, "corpus")):
            if name not in known:
                raise row.location.error(f"{name!r:.60} is no `_id` in {parts[part].name}")
        if query not in queries:
            queries[query] = Query([texts[query]], location=row.location, id=query, documents=documents)
        queries[query].label[document] = number_of(row["score"], row)
    return list(queries.values())


def _by_id(file: File) -> dict[str, str]:
    texts: dict[str, str] = {}
    for row in readers.read_json(file):
        if (name := name_of(row["_id"], row)) in texts:
            raise row.location.error(f"the `_id` {name!r:.60} is used twice")
        texts[name] = _titled(row)
    return texts


def _titled(row: TaskRow) -> str:
    return f"{text_of(row.find('title') or '', row, 'title')} {text_of(row['text'], row, 'text')}".strip()


def beir_files(pairs: Sequence[tuple[str, str]], split: str) -> Iterator[tuple[str, bytes]]:
    """Each query with the one document that it should find."""
    documents = {document: number for number, (_, document) in enumerate(pairs)}
    for part, entries in {
        "queries": [{"_id": f"q{number}", "text": query} for number, (query, _) in enumerate(pairs)],
        "corpus": [{"_id": f"d{number}", "text": document} for document, number in documents.items()],
    }.items():
        yield f"{part}.jsonl", "".join(f"{json.dumps(entry, ensure_ascii=False)}\n" for entry in entries).encode()
    rows = [_QRELS, *((f"q{number}", f"d{documents[pair[1]]}", "1") for number, pair in enumerate(pairs))]
    yield f"qrels/{split}.tsv", "".join("\t".join(row) + "\n" for row in rows).encode()
