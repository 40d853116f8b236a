"""What web cleaning keeps of real articles and drops of junk, in each language, with derived and built-in profiles.

    python -m benchmarks.corpus_languages [NAME ...]

The junk is made by a program from the articles' own words, and there are as many pages of it as articles. No language
is set, so that only the quality rules drop anything, and the profile is derived from that very mix.
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq

from orchestrator.config.schema import Config
from orchestrator.corpus.steps import corpus_step
from tests.corpus.junk import KINDS, articles, junk_from
from tests.support.jobs import build

NAMES = (
    *("ar-wikipedia", "ar-xquad", "de-news", "en-news-abc", "en-wikipedia-1", "fi-tdt", "fr-novels", "hi-xquad"),
    *("it-novels", "ko-wikipedia", "nl-books", "nl-wikipedia", "th-xquad", "tr-xquad", "zh-wikipedia", "zh-xquad"),
)
MOST = 400


def clean(pages, **settings):
    """The kept characters and the kept pages, by kind."""
    with tempfile.TemporaryDirectory() as scratch:
        records = (json.dumps({"text": text, "url": kind}) + "\n" for kind, texts in pages.items() for text in texts)
        (file := Path(scratch, "pages.jsonl")).write_text("".join(records))
        corpus = {"sources": [str(file)], "filters": ["fineweb"], "dedup": [], **settings}
        config = Config.model_validate({"corpus": corpus})
        rows = pq.read_table(f"{build(corpus_step(config), config, scratch).url}/documents").to_pylist()
    return sum(len(row["text"]) for row in rows if row["url"] == "article"), Counter(row["url"] for row in rows)


def main(*names):
    print("| Text | Articles | Profile | Text kept | Articles kept | Junk dropped |", " | ".join(KINDS), "|")
    for name in names or NAMES:
        real = articles(name)[:MOST]
        count = max(len(real) // len(KINDS), 25)
        pages = {"article": real, **junk_from(real, count)}
        for profiles in ("derived", "built_in"):
            characters, kept = clean(pages, profiles=profiles)
            dropped = [1 - kept[kind] / count for kind in KINDS]
            shares = [
                characters / sum(map(len, real)),
                kept["article"] / len(real),
                sum(dropped) / len(KINDS),
                *dropped,
            ]
            print(f"| {name} | {len(real)} | {profiles} |", " | ".join(f"{share:.0%}" for share in shares), "|")


if __name__ == "__main__":
    main(*sys.argv[1:])
