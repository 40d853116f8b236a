import json

import numpy as np
import pytest

from orchestrator.data.packing import Cut, PackedSequences
from orchestrator.data.sampling import SHARDS_PER_WINDOW
from orchestrator.data.shards import Part, pack_shard
from orchestrator.store.cache import FileCache
from orchestrator.store.folder import Folder

pytestmark = pytest.mark.slow


def test_a_corpus_larger_than_the_cache_streams_and_starts_before_it_has_all_arrived(bucket, tmp_path):
    parts, flags = [], np.ones(40, bool)
    for number in range(3 * SHARDS_PER_WINDOW):
        content = pack_shard(np.arange(40, dtype=np.uint16) + 40 * number, np.zeros(1), flags, flags)
        parts.append(Part(Folder(bucket).write(str(number), content), 0, "en", 0, 40))

    def sequences(name, shards):
        cache = FileCache(tmp_path / name, shards * parts[0].file.size)
        return PackedSequences(parts, np.ones(len(parts)), Cut(10), 0, cache)

    def copies(name):
        return len(list(tmp_path.glob(f"{name}/*.copy")))

    roomy, cramped = sequences("roomy", 1000), sequences("cramped", 2)
    roomy.rows(roomy.examples(np.arange(8)))
    assert 0 < copies("roomy") <= 8
    batches = np.arange(roomy.epoch_size).reshape(-1, 32)
    streamed = np.concatenate([cramped.rows(cramped.examples(batch)).tokens for batch in batches])
    assert copies("cramped") == 2
    assert np.array_equal(streamed, np.concatenate([roomy.rows(roomy.examples(batch)).tokens for batch in batches]))
    assert sorted(streamed.ravel()) == list(range(40 * len(parts)))


@pytest.mark.parametrize(("weight", "expected"), [(1, 20), (3, 40)])
def test_a_sources_weight_reaches_training(workshop, tmp_path, weight, expected):
    # With its [SEP] the document has 300 tokens, which fill 10 sequences.
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "x" + "\n" * 297 + "x"}))
    sources = f"corpus.sources=[{tmp_path}/a.jsonl, {{path: {tmp_path}/a.jsonl, weight: {weight}}}]"
    origin = f"tokenizer.from={workshop.prepared.stages['tokenizer']['url']}"
    outcome = workshop.train(sources, origin, "train={epochs: 1, batch_size: 1}")
    assert outcome.column("step")[-1] == expected


def test_each_rank_fetches_few_of_a_windows_shards(bucket, tmp_path):
    parts, flags = [], np.ones(4000, bool)
    for number in range(2 * SHARDS_PER_WINDOW):
        content = pack_shard(np.full(4000, number, np.uint16), np.zeros(1), flags, flags)
        parts.append(Part(Folder(bucket).write(str(number), content), 0, "en", 0, 4000))
    for rank in (0, 3):
        sequences = PackedSequences(parts, np.ones(len(parts)), Cut(4), 0, FileCache(tmp_path / str(rank), 1 << 30))
        for first in range(0, sequences.epoch_size // 2 - 1024, 1024):
            examples = sequences.examples(np.arange(first, first + 1024))
            sequences.rows(type(examples)(*(np.array_split(values, 8)[rank] for values in examples)))
            sequences.fetch_ahead(first + 1024)
        assert 2 <= len(list(tmp_path.glob(f"{rank}/*.copy"))) <= 4


@pytest.mark.parametrize(("rehydrate", "expected"), [("false", 20), ("true", 40), ("{2: 4}", 50)])
def test_a_documents_copies_can_weigh_in_training(workshop, tmp_path, rehydrate, expected):
    lines = [json.dumps({"text": letter + "\n" * 297 + letter}) for letter in "xyyy"]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    settings = [f"corpus.sources=[{tmp_path}/a.jsonl]", "corpus.dedup=[exact]", f"tokens.rehydrate={rehydrate}"]
    origin = f"tokenizer.from={workshop.prepared.stages['tokenizer']['url']}"
    outcome = workshop.train(*settings, origin, "tokens.validation_share=0", "train={epochs: 1, batch_size: 1}")
    assert outcome.column("step")[-1] == expected
