"""ELMo reads words by their spelling, and neither direction sees the word that it predicts."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import orchestrator
from orchestrator.contrib.elmo.modeling import PADDING, WORD_END, WORD_START, ElmoConfig, ElmoModel, Speller
from orchestrator.data.packing import Rows
from orchestrator.models.forward import Learner
from orchestrator.objectives.base import objective_of
from orchestrator.tokenization.text import SPELLINGS, Vocabulary
from tests.recipes.helpers import SHRUNK

PIECES = [*SPELLINGS.values(), "the", "cat", "c", "##at", "##s", "é", "sat", "##"]
THE, CAT, C, AT, S, ACUTE, SAT, HASHES = range(5, 13)
SPECIAL = list(range(5))


@pytest.fixture(scope="module")
def learner():
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "cell_size": 24, "filters": [4, 4, 8], "word_width": 12}
    return Learner(ElmoModel(ElmoConfig(vocab_size=13, pieces=PIECES, special_ids=SPECIAL, **shape)), elmo()).eval()


def elmo():
    objective = objective_of(orchestrator.load("elmo", SHRUNK), Vocabulary(13))
    vars(objective)["speller"] = Speller(PIECES, SPECIAL, 12)
    return objective


def batch_of(*texts):
    tokens = np.array([[*text, *[0] * (8 - len(text))] for text in texts])
    rows = Rows(tokens, tokens > 0, np.array([len(text) for text in texts]), np.zeros(len(texts), np.uint64))
    return {name: torch.from_numpy(values) for name, values in elmo().batch(rows).items()}


@given(st.lists(st.lists(st.integers(5, 12), min_size=1, max_size=9), min_size=1, max_size=3))
def test_words_are_spelt_as_their_pieces_say(texts):
    speller, pieces = Speller(PIECES, SPECIAL, 8), np.array([[2, *text, *[0] * (9 - len(text))] for text in texts])
    words = speller.words(pieces, pieces > 0)
    for text, spelt, count in zip(texts, speller.spell(pieces, pieces > 0, words), words.counts, strict=True):
        joined = "".join(PIECES[piece][2:] if piece in (AT, S) else f" {PIECES[piece]}" for piece in text)
        expected = [[WORD_START, *word.encode()[:6], WORD_END] for word in joined.split()]
        assert [word[word != PADDING].tolist() for word in spelt[1:count]] == expected


def test_a_word_has_one_vector_however_it_is_cut_and_whatever_pads_it(learner):
    whole = learner.model(torch.tensor([[2, THE, CAT, SAT, 3]]), output_hidden_states=True).hidden_states
    ids = torch.tensor([[2, THE, C, AT, SAT, 3, 0, 0], [2, CAT, CAT, CAT, CAT, CAT, CAT, 3]])
    cut = learner.model(ids, ids > 0, output_hidden_states=True).hidden_states
    assert len(whole) == 3
    torch.testing.assert_close([layer[0, :6] for layer in cut], [layer[0, [0, 1, 2, 2, 3, 4]] for layer in whole])


def test_the_loss_of_a_worked_example(learner):
    batch = batch_of([THE, CAT, S, SAT], [])  # "cats" is no piece, so it is predicted as [UNK].
    assert batch["labels"].tolist() == [THE, 1, SAT, 3, 2, THE, 1, SAT]
    states = learner.model(batch["input_ids"][:1, :6]).last_hidden_state[0, [0, 1, 2, 4, 5]]
    logits = learner.softmax(torch.cat([states[:-1, :8], states[1:, 8:]]))
    expected = torch.nn.functional.cross_entropy(logits, batch["labels"], reduction="sum")
    torch.testing.assert_close(learner(batch)["tokens"], expected)


@pytest.mark.parametrize("word", range(1, 5))
def test_no_direction_sees_its_target(learner, word):
    text = [THE, CAT, SAT, THE]
    before = learner.objective.logits(learner, batch_of(text))
    text[word - 1] = ACUTE
    moved = ~torch.isclose(learner.objective.logits(learner, batch_of(text)), before, atol=1e-6).all(1)
    forwards, backwards = range(1, 6), range(5)  # The word that each row of logits predicts.
    assert moved.tolist() == [*(target > word for target in forwards), *(target < word for target in backwards)]
