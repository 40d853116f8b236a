"""The formats by name: how each is read, and which of its columns play which part."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from orchestrator.config.evaluate import LIKELIHOOD_KINDS, TaskConfig
from orchestrator.corpus.sources.formats.columnar import is_arrow
from orchestrator.evaluation.data import nested, plain, tables
from orchestrator.evaluation.data.files import File, Record

Names = tuple[str, ...]


@dataclass(frozen=True)
class Format:
    container: str | None = None
    """The kind of file. None where a data set is published in several."""
    text: Names = ()
    labels: Names = ("label",)
    """The names that the label's column may have."""
    score: str | None = None
    """The column for `regression`, where there is a label too."""
    options: Names = ()
    mentions: Names = ()
    columns: Names = ()
    """For a file that has no header."""
    metrics: Names = ()
    symmetric: bool = False
    template: str | None = None
    kinds: Names = ()
    """Where its columns have common names, the kinds of task for which they mean this format."""


_PAIR, _ENDINGS = ("sentence1", "sentence2"), ("ending0", "ending1", "ending2", "ending3")
_STSB = ("genre", "file", "year", "index", "score", *_PAIR, tables.MORE_COLUMNS)
_COQA = "{story}\n\n{dialogue}Q: {question}\nA:"
_ROUGE = ("rouge1", "rouge2", "rougeL")
_OF_PARAPHRASES = ("accuracy", "f1")

FORMATS = {
    **{name: Format(name) for name in ("csv", "tsv", "jsonl", "json", "parquet", "arrow", "text", "lines")},
    "conll": Format("conll", ("word",), ("tag",)),
    "conllu": Format("conllu", ("form",), ("upos",)),
    "mrpc": Format(None, ("#1 String", "#2 String"), ("Quality",), metrics=_OF_PARAPHRASES, symmetric=True),
    "qqp": Format(None, ("question1", "question2"), ("is_duplicate", "label"), metrics=_OF_PARAPHRASES, symmetric=True),
    "stsb": Format(None, _PAIR, ("score",), columns=_STSB, kinds=("regression",)),
    "mnli": Format(None, _PAIR, ("gold_label",)),
    "xnli": Format(None, _PAIR, ("gold_label",)),
    "rte": Format(None, _PAIR),
    "qnli": Format(None, ("question", "sentence")),
    "sst2": Format(None, ("sentence",)),
    "cola": Format(None, ("sentence",), columns=("source", "label", "mark", "sentence"), metrics=("matthews",)),
    "sick": Format(
        None, ("sentence_A", "sentence_B"), ("entailment_judgment", "entailment_label"), "relatedness_score"
    ),
    "swag": Format(None, ("sent1", "sent2"), options=_ENDINGS),
    "codah": Format(None, ("prompt",), options=_ENDINGS, columns=("category", "prompt", *_ENDINGS, "label")),
    "race": Format(None, ("article", "question"), ("answer",), options=("options",)),
    "commonsenseqa": Format(None, ("stem",), options=("options",), template="Q: {stem}\nA:"),
    "coqa": Format(None, ("story",), ("answers",), metrics=("f1",), template=_COQA, kinds=("prompt",)),
    "squad": Format(None, ("question", "context"), ("answers",), template="{context}\n\nQ: {question}\nA:"),
    "fewrel": Format(None, ("text",), ("relation",), mentions=("head", "tail")),
    "tacred": Format(None, ("text",), ("relation",), mentions=("head", "tail")),
    "openentity": Format(None, ("sent",), ("labels",), mentions=("entity",)),
    "triples": Format(None, ("head", "tail"), ("relation",), columns=("head", "relation", "tail")),
    "scitldr": Format(None, ("source",), ("target",), metrics=_ROUGE, template="{source}\nTL;DR:", kinds=("prompt",)),
    "cnndm": Format("story", ("text",), ("reference",), metrics=_ROUGE, template="{text}\nTL;DR:"),
    "lambada": Format(None, ("text",), kinds=LIKELIHOOD_KINDS),
}
"""Where no format is named, the first whose columns a file has."""

_UNNAMED = (
    Format(None, ("premise", "hypothesis")),
    Format(None, ("tokens",), ("tags", "ner_tags", "labels", "label")),
    Format(None, ("text",), ("label", "labels", "reference", "score")),
)
_USUAL_COLUMNS = {name for layout in (*FORMATS.values(), *_UNNAMED) for name in (*layout.text, *layout.labels)}
_BY_SUFFIX = {"csv": "table", "tsv": "table", "json": "json", "jsonl": "json"}


def read_records(
    file: File, references: File | None, name: str | None, task: TaskConfig
) -> Iterator[tuple[Record, Format]]:
    """Each record, with the format that tells its columns' parts once the task's own keys are laid over it."""
    container = "lines" if references else (name and FORMATS[name].container) or _container_of(file, task)
    named = FORMATS[name] if name else FORMATS.get({"story": "cnndm"}.get(container, container), Format())
    if container == "conll" and task.columns:
        named = replace(named, text=(task.columns[0],), labels=(task.columns[-1],))
    found = None
    for record in _records(file, references, container, _with_own_keys(named, task), task):
        found = found or _with_own_keys(named if named.text else _recognise(record, task), task)
        yield record, found


def _records(file: File, references: File | None, container: str, layout: Format, task: TaskConfig) -> Iterator[Record]:
    match container:
        case "json" | "jsonl":
            return nested.read_json(file)
        case "parquet":
            return tables.read_parquet(file)
        case "arrow":
            return tables.read_arrow(file)
        case "conll":
            return plain.read_conll(file, task.columns)
        case "conllu":
            return plain.read_conllu(file)
        case "text":
            return plain.read_text(file)
        case "lines":
            return plain.read_lines(file, references)
        case "story":
            return plain.read_story(file)
    parts = (*layout.labels, *layout.options, *layout.mentions, *re.findall(r"\{([^{}]+)\}", layout.template or ""))
    usual = {*parts, *(() if layout.text else _USUAL_COLUMNS)}
    return tables.read_table(file, layout.columns, layout.text, usual, task.quotes)


def _container_of(file: File, task: TaskConfig) -> str:
    if file.data.startswith(b"PAR1\x15"):
        return "parquet"
    if is_arrow(file.data):
        return "arrow"
    if _BY_SUFFIX.get(file.suffix) == "json" or re.match(r'\s*(\{\s*"|\[\s*\{)', file.text):
        return "json"
    if task.kind == "tagging":
        first = next((line for line in file.lines if line.strip() and not line.startswith("#")), "")
        return "conllu" if file.suffix == "conllu" or (first.count("\t") == 9 and first[0] == "1") else "conll"
    if file.suffix in _BY_SUFFIX or task.columns:
        return "table"
    if task.kind == "prompt" and plain.HIGHLIGHT.search(file.text):
        return "story"
    return {"perplexity": "text", "last_word": "lines"}.get(task.kind, "table")


def _recognise(record: Record, task: TaskConfig) -> Format:
    present = {name.lower() for name in record.fields}

    def fits(layout: Format) -> bool:
        needed = (*layout.text, *layout.options, *layout.mentions)
        labels = [task.label] if task.label else layout.labels
        labelled = task.kind in LIKELIHOOD_KINDS or any(label.lower() in present for label in labels)
        same_text = not task.text or tuple(task.text) == layout.text
        return bool(needed) and all(name.lower() in present for name in needed) and labelled and same_text

    def merit(layout: Format) -> tuple[int, int]:
        suits = 0 if not layout.kinds else 1 if task.kind in layout.kinds else -1
        return suits, len(layout.options + layout.mentions)  # A question with options is no mere labelled sentence.

    # Line-aligned files may as well be translations as summaries.
    candidates = [layout for layout in (*FORMATS.values(), *_UNNAMED) if layout.container != "story"]
    return max(filter(fits, candidates), key=merit, default=_UNNAMED[-1])


def _with_own_keys(layout: Format, task: TaskConfig) -> Format:
    labels = (layout.score,) if layout.score and task.kind == "regression" else layout.labels
    return replace(
        layout,
        text=tuple(task.text) or layout.text,
        labels=(task.label,) if task.label else labels,
        options=tuple(task.options) or (() if task.choices else layout.options),
        mentions=tuple(task.mentions) or layout.mentions,
        columns=tuple(task.columns) or layout.columns,
        template=task.template or layout.template,
    )
