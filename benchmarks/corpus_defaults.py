"""How much of each file of clean text the default settings keep, alone and with the file's language set.

python -m benchmarks.corpus_defaults
"""

import gzip
import json
import tempfile

import pyarrow.compute as pc
import pyarrow.parquet as pq

from orchestrator.config.schema import Config
from orchestrator.corpus.steps import corpus_step
from tests.support.jobs import build
from tests.support.shared import SHARED


def characters_kept(path, **settings):
    config = Config.model_validate({"corpus": {"sources": [str(path)], **settings}})
    with tempfile.TemporaryDirectory() as scratch:
        result = build(corpus_step(config), config, scratch)
        return pc.sum(pc.utf8_length(pq.read_table(f"{result.url}/documents")["text"])).as_py()


def main():
    print("| Text | Documents | Kept | Kept, exact copies aside | The same, with `languages` |")
    for path in sorted(SHARED.glob("data/corpus/*.jsonl.gz")):
        with gzip.open(path) as file:
            texts = [json.loads(line)["text"] for line in file]
        whole, distinct = sum(map(len, texts)), sum(map(len, set(texts)))
        kept, in_language = characters_kept(path), characters_kept(path, languages=[path.name[:2]])
        shares = f"{kept / whole:.1%} | {kept / distinct:.1%} | {in_language / distinct:.1%}"
        print(f"| {path.name.partition('.')[0]} | {len(texts):,} | {shares} |", flush=True)


if __name__ == "__main__":
    main()
