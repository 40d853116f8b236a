"""What each step gives for fixed inputs, beside its version.

If an output changes, the store would serve old results as new ones: raise that step's `version`, and record both here.
"""

import json

import pyarrow.parquet as pq
import pytest
import xxhash

import orchestrator
from orchestrator.pipeline.planning import make_plan
from tests.support.training import execute

CONFIG = """
store: store
corpus:
  sources:
    - {path: "demo://pages.warc", max_bytes: 150kB}
    - {path: "demo://speeches.jsonl", max_bytes: 100kB}
  extractor: fast
tokenizer: {kind: bpe, vocab_size: 500}
tokens: {validation_share: 0.1}
model: {size: tiny, dropout: 0, config: {hidden_size: 32}}
objective: {unit: word, sentence_task: sop}
train: {steps: 4, batch_size: 4, sequence_length: 32, learning_rate: 1e-2, precision: fp32, log_every: 1}
evaluate:
  tasks:
    text: {kind: perplexity, test: "demo://century-test.jsonl", limit: 4}
"""


def digest(value):
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def documents(result):
    tables = (pq.read_table(file.url, columns=["id", "text", "url"]) for file in result.files_under("documents/"))
    return digest([table.to_pylist() for table in tables])


def vocabulary(result):
    return digest(json.loads(result.files["tokenizer.json"].read())["model"])


def shards(result):
    return digest([file.checksum for folder in ("train/", "validation/") for file in result.files_under(folder)])


def losses(result):
    return [json.loads(line)["loss"] for line in result.files["metrics.jsonl"].read().splitlines()]


def bits_per_byte(result):
    return result.summary["tests"][""]["metrics"]["bits_per_byte"]


GOLDEN = {
    "extract-0": (6, documents, "0910909be5e68bec"),
    "extract-1": (6, documents, "754e61f6258fc08c"),
    "corpus": (5, documents, "8c4bddb93fb2f30d"),
    "tokenizer": (3, vocabulary, "8a9d73b129906505"),
    "tokens": (3, shards, "a04be7def83883b8"),
    "train": (2, losses, pytest.approx([6.953001, 6.906328, 6.819245, 6.826918], rel=1e-4)),
    "evaluate.model.text.0": (3, bits_per_byte, pytest.approx(4.036642, rel=1e-4)),
}


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    (file := tmp_path_factory.mktemp("golden") / "golden.yaml").write_text(CONFIG)
    return make_plan(execute(orchestrator.load(file), until="evaluate").config).steps


@pytest.mark.parametrize("name", GOLDEN)
def test_a_step_gives_what_its_version_stands_for(steps, name):
    version, read, output = GOLDEN[name]
    assert (steps[name].step.version, read(steps[name].result)) == (version, output)
