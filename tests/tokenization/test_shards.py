import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import transformers

import orchestrator
from orchestrator.data.shards import Shard, parts_of
from orchestrator.tokenization.build import read_documents
from orchestrator.tokenization.encoder import Boundaries
from tests.support.training import execute


def documents_in(tokens, split):
    for part in parts_of(tokens, split):
        shard = Shard(part.file.read())
        starts = shard.document_starts[(shard.document_starts >= part.start) & (shard.document_starts < part.stop)]
        yield from (ids.tolist() for ids in np.split(shard.tokens[: part.stop], starts)[1:])


def test_every_document_is_in_exactly_one_split_and_decodes_to_its_text(workshop):
    prepared = workshop.prepared
    tokenizer = transformers.AutoTokenizer.from_pretrained(prepared.stages["tokenizer"]["url"])
    decoded = {}
    for split in ("train", "validation"):
        documents = list(documents_in(prepared.result("tokens"), split))
        assert all(ids[-1] == tokenizer.sep_token_id for ids in documents)
        decoded[split] = [tokenizer.decode(ids[:-1]) for ids in documents]
    files = prepared.result("corpus").files_under("documents/")
    texts = [text for file in files for text in read_documents(file, "text")["text"]]
    assert sorted(decoded["train"] + decoded["validation"]) == sorted(texts)
    assert set(decoded["train"]).isdisjoint(decoded["validation"])
    assert 0.02 < len(decoded["validation"]) / len(texts) < 0.1


def test_shards_are_compact_safetensors_and_the_counts_are_the_training_splits(workshop):
    tokens = workshop.prepared.result("tokens")
    files = tokens.files_under("train/")
    ids = np.concatenate([safetensors.numpy.load(file.read())["tokens"] for file in files])
    assert sum(file.size for file in files) < 2.4 * len(ids)
    counts = safetensors.numpy.load(tokens.files["pieces.safetensors"].read())["counts"]
    assert np.array_equal(counts, np.bincount(ids, minlength=600))


@pytest.mark.parametrize(("count", "held_out"), [(1, 0), (2, 1), (10, 1)])
def test_a_tiny_corpus_still_trains_and_validates_when_it_can(workshop, tmp_path, count, held_out):
    (tmp_path / "few.jsonl").write_text("\n".join(json.dumps({"text": f"document {n}"}) for n in range(count)))
    origin = workshop.prepared.stages["tokenizer"]["url"]
    settings = (f"corpus.sources=[{tmp_path}/few.jsonl]", f"tokenizer.from={origin}", "tokens.validation_share=1e-9")
    summary = workshop.train(*settings, until="tokens").result("tokens").summary
    assert summary["documents"] == {"train": count - held_out, "validation": held_out}


def split(spelling):
    pieces = spelling.split("|")
    starts = Boundaries(["[SEP]", *pieces], [0]).word_starts(np.arange(1, len(pieces) + 1))
    return ["".join(group) for group in np.split(np.array(pieces), np.flatnonzero(starts))[1:]]


@pytest.mark.parametrize(
    ("spelling", "words"),
    [
        ("An|▁un|believ|able|▁day|.", ["An", "▁unbelievable", "▁day", "."]),
        ("a|▁|z|ebra|\n|next|▁|\n", ["a", "▁zebra", "\n", "next", "▁", "\n"]),
        ("中文|没|有|<0xE7>|<0xA9>|<0xBA>|。", ["中文", "没", "有", "<0xE7><0xA9><0xBA>", "。"]),
        ("▁caf|<0xC3>|<0xA9>|s|<0x09>|x", ["▁caf<0xC3><0xA9>s", "<0x09>", "x"]),
        ("▁한국|어|는|▁الع|ربية", ["▁한국어는", "▁العربية"]),
    ],
)
def test_words(spelling, words):
    assert split(spelling) == words


def test_the_stored_boundaries_are_read_at_any_offset(workshop):
    tokenizer = transformers.AutoTokenizer.from_pretrained(workshop.prepared.stages["tokenizer"]["url"])
    shard = Shard(parts_of(workshop.prepared.result("tokens"), "train")[0].file.read())
    boundaries = Boundaries(tokenizer.convert_ids_to_tokens(range(600)), range(5))
    for start, stop in [(0, 5), (3, 203), (17, 24), (1000, 1999)]:
        assert np.array_equal(shard.word_starts(start, stop), boundaries.word_starts(shard.tokens)[start:stop])
    assert shard.sentence_starts(0, len(shard.tokens))[shard.document_starts].all()


def test_the_first_releases_tokenizer_and_tokens_are_made_again_bit_for_bit(tmp_path):
    old = Path(__file__).parents[1] / "formats/version-1"
    outcome = execute(orchestrator.load(old / "config.yaml", {"store": tmp_path}), until="tokens")
    for stage in ("tokenizer", "tokens"):
        result = outcome.result(stage)
        (stored,) = (old / "store" / stage).iterdir()
        for name in set(result.files) - {"samples.json"}:
            assert result.files[name].read() == (stored / name).read_bytes()
