"""What `preview` expects, over what a run then gives, on real text.

    python -m benchmarks.corpus_preview

The vocabulary is the default kind's, learnt from at most 8 MB. Small corpora get a small one.
"""

import tempfile
from pathlib import Path

from benchmarks.common import print_table
from orchestrator.config.schema import Config
from orchestrator.pipeline.planning import make_plan
from orchestrator.preview.findings import preview
from tests.support.shared import SHARED
from tests.support.training import execute

CASES = {
    "web/pages-*.warc.gz": 16_000,
    "corpus/en-wikipedia-1.jsonl.gz": 32_000,
    "corpus/nl-manifestos.jsonl.gz": 32_000,
    "corpus/fi-tdt.jsonl.gz": 8000,
    "corpus/ar-wikipedia.jsonl.gz": 8000,
    "corpus/ko-wikipedia.jsonl.gz": 8000,
    "corpus/zh-wikipedia.jsonl.gz": 16_000,
}


def compare(name, vocabulary_size):
    with tempfile.TemporaryDirectory() as store:
        tokenizer = {"vocab_size": vocabulary_size, "sample_bytes": 8_000_000}
        sections = {"corpus": {"sources": [str(SHARED / "data" / name)]}, "tokenizer": tokenizer, "train": {"steps": 1}}
        config = Config.model_validate({"store": store, **sections})
        expected = preview(config)
        execute(config, until="tokens")
        corpus, tokens = (make_plan(config).steps[step].result.summary for step in ("corpus", "tokens"))
        stored = sum(path.stat().st_size for path in Path(store).rglob("*") if path.is_file())
    ratios = [expected[key] / corpus[key] for key in ("documents_out", "bytes_out")]
    ratios += [expected["tokens"] / sum(tokens["tokens"].values()), sum(expected["storage"].values()) / stored]
    return [name, f"{vocabulary_size:,}", *(f"{ratio:.2f}" for ratio in ratios)]


if __name__ == "__main__":
    header = ["Source", "Pieces", "Documents", "Text", "Tokens", "Storage"]
    print_table("Expected over real", header, (compare(*case) for case in CASES.items()))
