import gzip
import json
from functools import cache

import pytest
import sentencepiece
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from orchestrator.config.tokenizer import TokenizerConfig
from orchestrator.errors import InputError
from orchestrator.tokenization.conversion import convert
from orchestrator.tokenization.documents import read_documents
from orchestrator.tokenization.encoding import Encoder
from orchestrator.tokenization.special import Vocabulary
from orchestrator.tokenization.vocabulary import _LINE, train_sentencepiece
from tests.support.shared import shared_data

PIECES = [
    " ",
    "   ",
    "\n",
    "\r\n",
    "\t",
    "[MASK]",
    "[SEP]",
    "[UNK]",
    "<0x41>",
    "<0x0A>",
    "....",
    "000",
    "the",
    "▅",
    "中",
]
AWKWARD = st.lists(st.sampled_from(PIECES) | st.text(max_size=5), max_size=12).map("".join)


def texts_of(workshop):
    return read_documents(workshop.prepared.result("corpus").files_under("documents/")[0], "text")["text"]


class Model:
    def __init__(self, content):
        self.read = lambda: content


def encoders(text, kind, size):
    """Ours, as the tokens stage uses it, and the converted one."""
    model = train_sentencepiece(text, TokenizerConfig(kind=kind, vocab_size=size))
    converted = Tokenizer.from_str(convert(model).to_str())
    converted.encode_special_tokens = True
    return (
        Encoder(Model(model), Vocabulary(size), 0, 0),
        converted,
        sentencepiece.SentencePieceProcessor(model_proto=model),
    )


@cache
def trained(workshop, kind):
    # Reserved spellings in the text must not lead to pieces that span the converter's cuts.
    return encoders("\n".join(texts_of(workshop)) + "\nsee [MASK] <0x41> [SEP]" * 300, kind, 900)


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
@given(text=AWKWARD)
@example(text="first line\n    indented\n\n")
@example(text=" leading space and unseen 𓀀")
def test_any_text_gets_the_same_ids_in_transformers_and_comes_back_whole(workshop, kind, text):
    ours, converted, processor = trained(workshop, kind)
    ids = ours.encode(text)[:-1].tolist()
    assert converted.encode(text, add_special_tokens=False).ids == ids == processor.encode(text)
    assert not set(ids) & set(ours.vocabulary.special)
    assert converted.decode(ids) == processor.decode(ids) == text.replace("▁", " ")


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_whole_documents_get_the_same_ids(workshop, kind):
    ours, converted, _ = trained(workshop, kind)
    for text in [*texts_of(workshop), "\n".join(texts_of(workshop)), " ".join(texts_of(workshop)).replace("\n", " ")]:
        assert converted.encode(text, add_special_tokens=False).ids == ours.encode(text)[:-1].tolist()


def test_a_script_with_more_characters_than_the_vocabulary_has_room_for():
    with gzip.open(shared_data("corpus/zh-wikipedia.jsonl.gz")) as lines:
        text = "\n".join(json.loads(line)["text"] for line in lines)[:100_000]
    assert len(set(text)) > 2000
    ours, converted, _ = encoders(text, "unigram", 1000)
    ids = ours.encode(text)[:-1]
    assert converted.encode(text, add_special_tokens=False).ids == ids.tolist()
    assert converted.decode(ids.tolist()) == text
    assert ours._boundaries.word_starts(ids).sum() > len(text) / 3


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_a_vocabulary_larger_than_the_text_allows_names_a_size_that_works(workshop, kind):
    text = "\n".join(texts_of(workshop))[:5000]
    with pytest.raises(InputError, match="32000 is more than the text allows") as caught:
        train_sentencepiece(text, TokenizerConfig(kind=kind))
    most = int(str(caught.value).partition("at most ")[2].split()[0])
    assert encoders(text, kind, most)[2].vocab_size() == most


def test_the_same_text_gives_the_same_model(workshop):
    text, settings = "\n".join(texts_of(workshop)), TokenizerConfig(vocab_size=500)
    assert train_sentencepiece(text, settings) == train_sentencepiece(text, settings)


@given(st.lists(st.tuples(st.sampled_from("a \n"), st.integers(1, 1500)), max_size=6))
def test_long_lines_are_cut_and_nothing_is_lost(runs):
    text = "".join(character * count for character, count in runs)
    lines = _LINE.findall(text)
    assert "".join(lines) == text.replace("\n", "")
    assert all(len(line) <= 1000 for line in lines)


def test_the_sample_comes_from_the_whole_corpus(workshop, tmp_path):
    for name, word in {"a": "aardvark", "z": "zucchini"}.items():
        lines = (json.dumps({"text": f"{word} {number * 7919} and {word}"}) for number in range(3000))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    settings = (
        f"corpus.sources=[{tmp_path}/a.jsonl, {tmp_path}/z.jsonl]",
        "tokenizer={vocab_size: 320, sample_bytes: 9000}",
    )
    result = workshop.train(*settings, until="tokenizer").result("tokenizer")
    assert result.summary["sample_bytes"] == pytest.approx(9000, rel=0.2)
    assert {"▁aardvark", "▁zucchini"} <= set(Tokenizer.from_file(f"{result.url}/tokenizer.json").get_vocab())
