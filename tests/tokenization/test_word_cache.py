import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.tokenization import word_cache
from orchestrator.tokenization.encoder import open_encoder
from tests.tokenization.helpers import AWKWARD, documents, marker

SETTINGS = [
    ("wordpiece", {}),
    ("wordpiece", {"lowercase": True, "strip_accents": True}),
    ("byte_bpe", {}),
    ("word_bpe", {}),
]


def assert_as_whole(encoder, text):
    assert isinstance(encoder._encode, word_cache.WordCache)
    assert all(map(np.array_equal, encoder(text), encoder._encode_whole(text)))


@pytest.mark.parametrize(("kind", "settings"), SETTINGS)
@given(st.lists(AWKWARD | st.text("a.'s \n\t\x1c\x00\xa0\u0301"), max_size=4))
def test_cached_words_give_the_ids_and_offsets_of_the_whole_text(kind, settings, texts):
    for text in texts:
        assert_as_whole(marker(kind, **settings).encoder, text)


@pytest.mark.parametrize("room", [30, 3000])
def test_a_full_cache_starts_again(monkeypatch, room):
    monkeypatch.setattr(word_cache, "_MOST_PIECES", room)
    marking = marker("byte_bpe")
    encoder = open_encoder(marking.files, marking.vocabulary)
    for text in documents("de-news", 15_000):
        for part in (text, text[:40], "x" * 200, *text.split("\n")):
            assert_as_whole(encoder, part)
