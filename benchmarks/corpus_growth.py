"""What adding 5% to a finished corpus costs, beside building it all again. Times are CPU seconds in one process.

    python -m benchmarks.corpus_growth [MEGABYTES]

The text is varied copies of Wikipedia articles, cleaned with `fineweb` and a derived profile. One in ten of the new
documents is a copy of an old one, so that every old shard's counts change and it has to be written again.
"""

import random
import sys
import tempfile
import time
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.corpus_scaling import write_input
from orchestrator.config.schema import Config
from tests.support.training import execute


def build(store, sources, **settings):
    corpus = {"sources": [*map(str, sources)], "filters": ["fineweb"], "profiles": "derived", **settings}
    began = time.process_time()
    url = execute(Config.model_validate({"store": str(store), "corpus": corpus}), "corpus").stages["corpus"]["url"]
    return time.process_time() - began, url


def main(megabytes="80"):
    with tempfile.TemporaryDirectory() as scratch:
        old, new = Path(scratch, "old.jsonl"), Path(scratch, "new.jsonl")
        lines = write_input(old, int(megabytes) * 1_050_000).read_text().splitlines(keepends=True)
        added, draw, size = [], random.Random(0), 0
        while size < int(megabytes) * 50_000:
            added.append(draw.choice(lines) if len(added) % 10 == 0 else lines.pop())
            size += len(added[-1])
        old.write_text("".join(lines))
        new.write_text("".join(added))
        build(f"{scratch}/grown", [old])
        growing, grown = build(f"{scratch}/grown", [old, new])
        rebuilding, rebuilt = build(f"{scratch}/rebuilt", [old, new], profiles_from=f"{grown}/profiles.json")
        is_same = pq.read_table(f"{grown}/documents") == pq.read_table(f"{rebuilt}/documents")
        share = new.stat().st_size / old.stat().st_size
    print(f"Adding {share:.1%} takes {growing:.1f} s, {growing / rebuilding:.1%} of a rebuild's {rebuilding:.1f} s.")
    print("The documents are the same in every column." if is_same else "THE DOCUMENTS DIFFER.")


if __name__ == "__main__":
    main(*sys.argv[1:])
