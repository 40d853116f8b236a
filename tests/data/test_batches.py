import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import orchestrator
from orchestrator.data.packing import PackedSequences, Rows
from orchestrator.data.sampling import mix
from orchestrator.data.shards import Shard, parts_of
from orchestrator.objectives.base import objective_of
from orchestrator.store.cache import FileCache
from orchestrator.tokenization.text import Vocabulary

IDS = Vocabulary(600)


def objective(*overrides):
    return objective_of(orchestrator.load("quickstart", ["objective=null", *overrides]), IDS)


def random_rows(seed, count=16, width=62, full=False):
    generator = np.random.default_rng(seed)
    tokens = generator.integers(5, IDS.size, (count, width))
    tokens[generator.random(tokens.shape) < 0.03] = IDS.sep
    lengths = np.full(count, width) if full else generator.integers(0, width + 1, count)
    return Rows(tokens, generator.random(tokens.shape) < 0.6, lengths, mix(seed, np.arange(count)))


def epoch_rows(sequences, epoch=0):
    return sequences.rows(sequences.examples(np.arange(sequences.epoch_size) + epoch * sequences.epoch_size))


def original(batch):
    tokens = batch["input_ids"].copy()
    tokens.ravel()[batch["positions"]] = batch["labels"]
    return tokens


@pytest.mark.parametrize("unit", ["subword", "word"])
def test_the_rate_and_the_80_10_10_split(unit):
    batch = objective(f"objective.unit={unit}").batch(random_rows(0, 4000, 126, full=True))
    shown, labels = batch["input_ids"].ravel()[batch["positions"]], batch["labels"]
    assert len(labels) / (original(batch) >= 5).sum() == pytest.approx(0.15, abs=0.002)
    assert (shown == IDS.mask).mean() == pytest.approx(0.8, abs=0.006)
    assert (shown == labels).mean() == pytest.approx(0.1, abs=0.005)
    assert set(shown[shown != IDS.mask].tolist()) == set(range(5, IDS.size))
    by_place = np.bincount(batch["positions"] % 128)[2:126] / 4000
    assert 0.11 < by_place.min() < by_place.max() < 0.18


@given(st.integers(0, 2**32), st.sampled_from(["subword", "word"]))
def test_specials_and_padding_are_never_masked_and_words_go_whole(seed, unit):
    rows = random_rows(seed)
    batch = objective(f"objective.unit={unit}").batch(rows)
    assert (batch["labels"] >= 5).all()
    chosen = np.zeros(batch["input_ids"].shape, bool)
    chosen.ravel()[batch["positions"]] = True
    for row, (tokens, length) in enumerate(zip(original(batch), rows.lengths, strict=True)):
        assert tokens.tolist() == [IDS.cls, *rows.tokens[row, :length], IDS.sep] + [IDS.pad] * (62 - length)
        assert batch["attention_mask"][row].sum() == length + 2
        for place in range(1, length if unit == "word" else 0):
            if not rows.word_starts[row, place] and IDS.sep not in rows.tokens[row, place - 1 : place + 1]:
                assert chosen[row, place] == chosen[row, place + 1]


@given(st.integers(0, 2**32))
def test_a_rows_mask_does_not_depend_on_its_neighbours(seed):
    rows, masked = random_rows(seed), objective("objective.unit=word")
    alone = masked.batch(Rows(*(values[5:6] for values in rows)))
    assert np.array_equal(alone["input_ids"][0], masked.batch(rows)["input_ids"][5])


def test_validation_scores_only_mask_positions():
    batch = objective().batch(random_rows(0), validation=True)
    assert np.array_equal(batch["positions"], np.flatnonzero(batch["input_ids"] == IDS.mask))


@pytest.fixture
def packed(workshop, tmp_path):
    parts = parts_of(workshop.prepared.result("tokens"), "validation")
    stream = np.concatenate([Shard(part.file.read()).tokens[part.start : part.stop] for part in parts])

    def pack(chosen, seed=0):
        return PackedSequences(parts, np.ones(len(parts)), chosen.cut(32), seed, FileCache(tmp_path, 1 << 30))

    return parts, stream, pack


def test_masks_change_with_the_epoch_and_the_seed_and_recur_on_resuming(packed):
    masked = objective()

    def masks(epoch, seed):
        sequences = packed[2](masked, seed)
        batch = masked.batch(epoch_rows(sequences, epoch))
        return {
            text.tobytes(): shown.tobytes() for text, shown in zip(original(batch), batch["input_ids"], strict=True)
        }

    first = masks(0, 0)
    assert masks(0, 0) == first
    for other in (masks(1, 0), masks(0, 1)):
        assert other.keys() == first.keys()
        assert np.mean([other[text] == first[text] for text in first]) < 0.05


def test_an_epoch_of_next_tokens_predicts_every_token_once(packed):
    (parts, stream, pack), causal = packed, objective("model.architecture=gpt2")
    sequences = pack(causal)
    batch = causal.batch(epoch_rows(sequences))
    pairs = zip(batch["input_ids"].ravel()[batch["positions"]].tolist(), batch["labels"].tolist(), strict=True)
    last_of_part = np.cumsum([part.stop - part.start for part in parts]) - 1
    expected = [(stream[place], stream[place + 1]) for place in range(len(stream)) if place not in last_of_part]
    assert sorted(pairs) == sorted(expected)
    assert len(batch["labels"]) > batch["input_ids"].size - 32 * len(parts)
