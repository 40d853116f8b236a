"""Extraction quality and speed on real pages with gold main text, beside the libraries as they come.

    python benchmarks/extraction.py [--data FOLDER] [--half tuning|held-out] [--only NAME ...]

The thresholds of `fast` were tuned on one half of the hosts, so scores are also shown for each half.
"""

from __future__ import annotations

import argparse
import gzip
import json
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from statistics import fmean
from typing import Any
from urllib.parse import urlsplit

import trafilatura
import xxhash
from resiliparse.extract.html2text import extract_plain_text

from orchestrator.corpus.sources.decoding import decode_page
from orchestrator.corpus.sources.formats import Options, open_content
from orchestrator.corpus.sources.formats.web import payload
from orchestrator.corpus.sources.main_text import extract_fast
from orchestrator.corpus.sources.records import Drop, Record
from orchestrator.corpus.sources.sandbox import EXTRACTORS

DATA = Path(__file__).resolve().parents[2] / "shared" / "data" / "web"
HALVES = ("tuning", "held-out")

Gold = dict[str, Any]
Outcomes = list[tuple[Gold, str]]

CONTENDERS: dict[str, Callable[[str], str | None]] = {
    "fast": extract_fast,
    "precise": resolve_name(EXTRACTORS["precise"]),
    "resiliparse": partial(extract_plain_text, main_content=True, alt_texts=False, list_bullets=False, comments=False),
    "trafilatura": partial(trafilatura.extract, fast=True, include_comments=False),
}


def half_of(gold: Gold) -> str:
    return HALVES[xxhash.xxh3_64_intdigest((urlsplit(gold["url"]).hostname or "").removeprefix("www.").encode()) % 2]


def pages(data: Path) -> Iterator[tuple[Gold, str]]:
    with gzip.open(data / "extraction-gold.jsonl.gz") as lines:
        golds = {gold["record_id"]: gold for gold in map(json.loads, lines)}
    for path in sorted(data.glob("pages-*.warc.gz")):
        with path.open("rb") as file:
            format, content = open_content(file, Options())
            for record in format.read(content):
                assert isinstance(record, Record), record
                yield golds[record.labels["warc-record-id"]], decode_page(payload(record).body)


def f1(precision: float, recall: float) -> float:
    return 2 * precision * recall / (precision + recall) if precision + recall else 0.0


def snippet_f1(outcomes: Outcomes) -> float:
    """Over all pages, of the snippets that must and must not be in the text."""
    found: Counter[str] = Counter()
    for gold, text in outcomes:
        flat = " ".join(text.split())
        for label in ("with", "without"):
            found[label] += sum(" ".join(snippet.split()) in flat for snippet in gold[label])
    return f1(found["with"] / max(found.total(), 1), found["with"] / sum(len(gold["with"]) for gold, _ in outcomes))


def overlap(wanted: str, text: str, size: int) -> tuple[int, int, int]:
    """The numbers of runs of `size` words that are in both, in the text, and wanted."""
    words = [re.findall(r"\w+", side) for side in (text, wanted)]
    ours, theirs = (Counter(zip(*(side[start:] for start in range(size)), strict=False)) for side in words)
    return (ours & theirs).total(), ours.total(), theirs.total()


def zyte_f1(outcomes: Outcomes) -> float:
    """Of the pages' mean precision and mean recall on runs of four words."""
    counts = [overlap(gold["text"], text, 4) for gold, text in outcomes]
    precision = fmean(both / ours for both, ours, _ in counts if ours)
    return f1(precision, fmean(both / theirs for both, _, theirs in counts if theirs))


def wcxb_f1(outcomes: Outcomes) -> float:
    """The mean of the pages' F1 on words."""
    counts = [overlap((gold["text"] or "").lower(), text.lower(), 1) for gold, text in outcomes]
    return fmean(2 * both / (ours + theirs) if ours + theirs else 1 for both, ours, theirs in counts)


METRICS = {"trafilatura-eval": snippet_f1, "zyte-articles": zyte_f1, "wcxb-dev": wcxb_f1}


def scores(outcomes: Outcomes) -> list[float]:
    return [metric([pair for pair in outcomes if pair[0]["source"] == name]) for name, metric in METRICS.items()]


def text_of(extract: Callable[[str], str | None], html: str) -> str:
    try:
        return extract(html) or ""
    except Drop:
        return ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--half", choices=HALVES)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    arguments = parser.parse_args()
    if not (arguments.data / "extraction-gold.jsonl.gz").exists():
        parser.error(f"{arguments.data} has no extraction-gold.jsonl.gz")
    outcomes: dict[str, Outcomes] = {name: [] for name in arguments.only}
    seconds = dict.fromkeys(arguments.only, 0.0)
    extract_fast("Loads the kernel.")
    for gold, html in pages(arguments.data):
        # Page by page, so that a busy spell on the machine slows every contender alike.
        for name in arguments.only if arguments.half in (None, half_of(gold)) else ():
            start = time.process_time()
            outcomes[name].append((gold, text_of(CONTENDERS[name], html)))
            seconds[name] += time.process_time() - start
    print(f"{'extractor':12}{'pages/s':>8}  {'hosts':9}{'pages':>6}{'snippets':>9}{'Zyte':>9}{'WCXB':>9}")
    for name, results in outcomes.items():
        for half in [arguments.half] if arguments.half else ["all", *HALVES]:
            chosen = [pair for pair in results if half in ("all", half_of(pair[0]))]
            figures = "".join(f"{score:9.3f}" for score in scores(chosen))
            print(f"{name:12}{len(results) / seconds[name]:8.0f}  {half:9}{len(chosen):6}{figures}")


if __name__ == "__main__":
    main()
