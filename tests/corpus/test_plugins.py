"""A source, a filter and a tokenizer from outside the package, each written against `orchestrator.plugins` alone."""

import sys

import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer

from orchestrator.config.schema import Config
from orchestrator.corpus.steps import corpus_step
from orchestrator.errors import InputError
from tests.corpus.helpers import config_of
from tests.support.jobs import build

PLUGIN = """
from collections import Counter

from orchestrator.plugins import Filter, InputFile, Record, Source, TokenizerKind, at_most


class Counting(Source):
    up_to: int

    def find_inputs(self, context):
        return [InputFile("numbers", self.up_to, "first edition")]

    def records(self, file, span):
        for number in range(1, self.up_to + 1):
            yield Record("text", b"word " * number, f"number {number}")


class Short(Filter):
    max_words: int = 2

    def apply(self, document, context):
        yield at_most("max_words", len(document.text.split()), self.max_words)


class WholeWords(TokenizerKind):
    keeps_spaces = False

    def train(self, text):
        from tokenizers import Tokenizer, models, pre_tokenizers

        words = [word for word, _ in Counter(self.normalize(text).split()).most_common()]
        tokenizer = Tokenizer(models.WordLevel(self.vocabulary(words, text), "[UNK]"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        return tokenizer


class OwnIds(TokenizerKind):
    def train(self, text):
        from tokenizers import Tokenizer, models

        return Tokenizer(models.WordLevel({"word": 0}, "word"))
"""
CORPUS = {"sources": [{"kind": "own_text:Counting", "up_to": 5}], "filters": [{"own_text:Short": {"max_words": 3}}]}


@pytest.fixture(autouse=True)
def plugin(tmp_path, monkeypatch):
    (path := tmp_path / "own_text.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("orchestrator.registry._plugins", {})
    yield path
    sys.modules.pop("own_text", None)


def tokenizer_of(**settings):
    return Config.model_validate({"tokenizer": settings}).tokenizer


def test_a_source_and_a_filter_build_a_corpus_from_a_stored_config(tmp_path):
    config = Config.model_validate_json(config_of(**CORPUS, dedup=[]).model_dump_json())
    result = build(corpus_step(config), config, tmp_path)
    (file,) = result.files_under("documents/")
    assert pq.read_table(file.url)["text"].to_pylist() == ["word " * number for number in (1, 2, 3)]
    assert result.summary["dropped"] == {"Short.max_words": 2}


def test_their_code_enters_the_fingerprints(plugin):
    def settings():
        step = corpus_step(config_of(**CORPUS))
        return step.needs[0].settings, step.settings, tokenizer_of(kind="own_text:WholeWords").identity("")

    before = settings()
    assert settings() == before
    plugin.write_text(f"{PLUGIN}\n# Edited.\n")
    assert all(old != new for old, new in zip(before, settings(), strict=True))


def test_a_tokenizer_gets_the_special_tokens_and_the_normaliser():
    text = " ".join(f"W{number}" for number in range(400))
    files = tokenizer_of(kind="own_text:WholeWords", vocab_size=300, lowercase=True).learn_files(text)
    encoded = Tokenizer.from_buffer(files["tokenizer.json"]).encode("W1 W399")
    assert encoded.tokens == ["[CLS]", "w1", "[UNK]", "[SEP]"]


def test_a_tokenizer_with_other_ids_is_refused():
    with pytest.raises(InputError, match="should take its ids"):
        tokenizer_of(kind="own_text:OwnIds").learn_files("word")
