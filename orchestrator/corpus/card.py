"""A corpus's dataset card, whose header also tells `datasets.load_dataset` where the documents are.

It is for publishing, so it holds no path, host or text of the corpus.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

import yaml

from orchestrator.config.corpus import CorpusConfig, ListedFilter, source_kind

CARD = "README.md"
_LEAST_LANGUAGE_SHARE = 0.01
_COLUMNS = """\
`id`, `text`, `url`, `language` and `source` describe a document, and `language_score` is the detector's. `cluster_size`
is the number of documents that it stands for: itself and its removed copies. A filter may fill in `line_languages`,
`line_scores`, `annotations` and `quality_score`."""


def dataset_card(corpus: CorpusConfig, stats: dict[str, Any]) -> str:
    common = [
        code for code, count in stats["languages"].items() if count >= _LEAST_LANGUAGE_SHARE * stats["documents_out"]
    ]
    header = {
        "language": [code for code in common if re.fullmatch("[a-z]{2,3}", code) and code != "und"],
        "task_categories": ["text-generation", "fill-mask"],
        "configs": [{"config_name": "default", "data_files": [{"split": "train", "path": "documents/*.parquet"}]}],
    }
    sources = []
    for source, found in zip(corpus.sources, stats["sources"], strict=True):
        kind = source_kind(source.model_dump()).rpartition(":")[2]
        origin = " ".join([kind, *getattr(source, "commoncrawl", ())])
        sources.append((found["name"], origin, found["documents_in"], found["documents_out"], found["bytes_out"]))
    steps = [(entry.name, _settings(entry.settings)) for entry in corpus.dedup]
    steps += [("decontaminate", _settings(corpus.decontaminate))] * bool(corpus.decontaminate)
    steps += [("shuffle_lines", "")] * corpus.shuffle_lines
    profiles = [(tag, one["reference"], _listed(one["thresholds"])) for tag, one in stats.get("profiles", {}).items()]
    parts = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# A corpus of {stats['documents_out']:,} documents",
        f"{stats['bytes_out']:,} bytes of text, which orchestrator kept of {stats['documents_in']:,} documents. "
        "Its licences are those of its sources.",
        '```python\nfrom datasets import load_dataset\n\nload_dataset("path/to/this/folder", split="train")\n```',
        _COLUMNS,
        _table("Sources", ("Source", "Kind", "Documents read", "Kept", "Bytes kept"), sources),
        _table("Languages", ("Language", "Documents"), stats["languages"].items()),
        _table("Filters", ("Applied to", "Filter", "Settings"), _filters(corpus, [row[0] for row in sources])),
        _table("Derived thresholds", ("Language", "Derived from", "In place of the defaults"), profiles),
        _table("After the filters", ("Step", "Settings"), steps),
        _table("Dropped", ("Reason", "Documents"), stats["dropped"].items()),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _filters(corpus: CorpusConfig, names: list[str]) -> list[tuple[str, str, str]]:
    def rows(scope: str, filters: list[ListedFilter]) -> list[tuple[str, str, str]]:
        return [(scope, listed.name, _settings(listed.filter)) for listed in filters]

    found = []
    for index in [None, *(index for index, source in enumerate(corpus.sources) if source.filters is not None)]:
        if index is not None or any(source.filters is None for source in corpus.sources):
            pages, other = (corpus.filters_for(index, web=web) for web in (True, False))
            own = "" if index is None else f" of {names[index]}"
            same = [listed.key for listed in pages] == [listed.key for listed in other]
            found += (
                rows(f"all text{own}", pages)
                if same
                else rows(f"web pages{own}", pages) + rows(f"other text{own}", other)
            )
    return found


def _settings(section: Any) -> str:
    """Only numbers and switches, since a text may be a path or a secret."""

    def is_public(value: Any) -> bool:
        return isinstance(value, int | float) or (
            isinstance(value, dict) and bool(value) and all(isinstance(key, int) for key in value)
        )

    return _listed({name: value for name, value in section or () if is_public(value)})


def _listed(values: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items())


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [
        f"| {' | '.join(f'{cell:,}' if isinstance(cell, int) else as_text(str(cell)) for cell in row)} |"
        for row in rows
    ]
    return (
        "\n".join([f"## {title}\n", f"| {' | '.join(header)} |", "|---" * len(header) + "|", *lines]) if lines else ""
    )


def as_text(text: str) -> str:
    """A user's words stay words in Markdown: no markup, no link and no new cell."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
