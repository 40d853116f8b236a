from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.data.sampling import SHARDS_PER_WINDOW, Sampler, mix, part_weights
from orchestrator.data.shards import Part
from orchestrator.store.folder import StoredFile

SIZES = st.lists(st.integers(0, 30), min_size=1, max_size=40).filter(any)


def parts_for(sizes, languages="a", per_shard=1):
    return [
        Part(StoredFile(str(index // per_shard), 0, ""), index, languages[index % len(languages)], 0, size)
        for index, size in enumerate(sizes)
    ]


def order_for(sizes, weights=None, seed=0, per_shard=1):
    return Sampler(parts_for(sizes, per_shard=per_shard), np.array(sizes), np.array(weights or [1] * len(sizes)), seed)


def listed(order, positions):
    return list(zip(*(values.tolist() for values in order.at(np.array(positions))), strict=True))


def test_the_generator_is_splitmix64():
    assert mix(0).tolist() == [0xE220A8397B1DCDAF]


@given(SIZES, st.integers(0, 2**63 - 1), st.integers(0, 1000), st.integers(1, 3))
def test_an_epoch_has_every_example_once(sizes, seed, epoch, per_shard):
    order = order_for(sizes, seed=seed, per_shard=per_shard)
    found = listed(order, range(epoch * sum(sizes), (epoch + 1) * sum(sizes)))
    assert sorted(found) == [(part, number, epoch) for part, size in enumerate(sizes) for number in range(size)]


@given(SIZES, st.lists(st.integers(0, 5000), min_size=1, max_size=20))
def test_an_example_depends_on_its_position_alone(sizes, positions):
    assert listed(order_for(sizes), positions) == [listed(order_for(sizes), [position])[0] for position in positions]


def test_epochs_and_seeds_shuffle_differently():
    examples = [
        [example[:2] for example in listed(order_for([50, 50], seed=seed), range(start, start + 100))]
        for seed, start in [(0, 0), (0, 100), (1, 0)]
    ]
    assert examples[0] != examples[1] != examples[2] != examples[0]


def test_batches_are_well_mixed_and_still_need_few_shards_at_a_time():
    order = order_for([200] * 160)
    parts, numbers, _ = order.at(np.arange(order.epoch_size))
    assert {len(set(batch)) for batch in parts.reshape(-1, 320).tolist()} == {SHARDS_PER_WINDOW}
    for values in (parts, numbers):
        assert abs(np.corrcoef(values, np.arange(len(values)))[0, 1]) < 0.15
    assert set(order.parts_after(0)) == set(parts[3200:6400].tolist())


def test_weights_repeat_or_thin_a_source_and_no_visit_is_made_twice():
    order = order_for([100, 100, 100], [1, 2.5, 0.5])
    assert Counter(part for part, _, _ in listed(order, range(400))) == {0: 100, 1: 250, 2: 50}
    visits = {0: 2, 1: 5, 2: 1}
    expected = [(part, number, visit) for part in range(3) for number in range(100) for visit in range(visits[part])]
    assert sorted(listed(order, range(800))) == expected


def test_the_many_repeats_of_a_rare_language_do_not_crowd_out_the_rest():
    order = order_for([200] * 63 + [1], [1] * 63 + [200])
    parts = order.at(np.arange(order.epoch_size)).parts
    assert {len(set(window)) for window in parts.reshape(4, -1).tolist()} == {SHARDS_PER_WINDOW}


def test_the_language_exponent_gives_mberts_shares():
    sizes = np.array([60_000, 1000, 40_000])
    amounts = part_weights(parts_for(sizes, languages="ab"), [], 0.7) * sizes
    assert amounts.sum() == pytest.approx(sizes.sum())
    assert amounts[1] / amounts.sum() == pytest.approx(1000**0.7 / (1000**0.7 + 100_000**0.7))
    assert amounts[0] / amounts[2] == pytest.approx(1.5)
