"""`trimmed_wordpiece`: a pretrained model's pieces, trimmed to a text and extended."""

import re
from functools import cache

import pytest
import transformers
from tokenizers import Tokenizer

from tests.support.hub import hub_model
from tests.tokenization.helpers import documents, settings_of

CASED, UNCASED, BYTES, SENTENCEPIECE = (
    "google-bert/bert-base-cased",
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
)


@cache
def published(name):
    return transformers.AutoTokenizer.from_pretrained(hub_model(name)).backend_tokenizer


def learn(text, size, name=None):
    settings = settings_of("trimmed_wordpiece" if name else "wordpiece", vocab_size=size)
    return Tokenizer.from_buffer(settings.learn_files(text, name and published(name))["tokenizer.json"])


def ends(tokenizer, text):
    return [stop for _, stop in tokenizer.encode(text, add_special_tokens=False).offsets]


@pytest.mark.parametrize("name", [CASED, UNCASED, BYTES, SENTENCEPIECE])
def test_names_are_cut_where_the_model_cut_them_and_the_text_still_gets_shorter(name):
    text = "\n".join(documents("nl-wikipedia"))
    trimmed, afresh, names = learn(text, 3000, name), learn(text, 3000), set(re.findall(r" [A-Z][a-z]{3,}\b", text))

    def kept(tokenizer):
        return sum(set(ends(tokenizer, one)) <= {1, *ends(published(name), one)} for one in names) / len(names)

    # WordPiece takes the longest piece first, which BPE's merges often do not.
    assert kept(trimmed) > (0.7 if name == BYTES else 0.9) > kept(afresh) + 0.15
    assert len(ends(trimmed, text)) < len(ends(published(name), text))


def test_a_text_too_short_for_the_vocabulary_keeps_pieces_that_it_never_uses():
    tokenizer = learn("The quick brown fox jumps over a lazy dog.", 3000, CASED)
    assert tokenizer.get_vocab_size() == 3000
    assert tokenizer.encode("John went home", add_special_tokens=False).tokens == ["John", "went", "home"]


def test_a_script_that_the_model_lacks_is_learnt_afresh():
    ethiopic = {letter: 0x1200 + letter - ord("a") for letter in range(ord("a"), ord("z") + 1)}
    text = "\n".join(documents("nl-wikipedia")).lower().translate(ethiopic)
    assert len(ends(learn(text, 1500, CASED), text)) < 1.2 * len(ends(learn(text, 1500), text))
