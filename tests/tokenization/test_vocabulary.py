import json
from functools import cache

import pytest
import sentencepiece
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from orchestrator import registry
from orchestrator.errors import InputError
from orchestrator.tokenization.build import _LINE, language_weights
from orchestrator.tokenization.conversion import files_for_model
from orchestrator.tokenization.text import IDEOGRAPH
from tests.tokenization.helpers import AWKWARD, documents, learnt, marker, settings_of

KINDS = registry.names("tokenizer")
UNCASED = {"lowercase": True, "strip_accents": True, "sentinels": 3}
MODEL_TYPES = [
    "bert",
    "roberta",
    "albert",
    "camembert",
    "flaubert",
    "modernbert",
    "openai-gpt",
    "gpt2",
    "gpt_neo",
    "llama",
    "electra",
    "distilbert",
    "xlnet",
    "t5",
    "reformer",
]


@cache
def saved(content):
    tokenizer = Tokenizer.from_buffer(content)
    tokenizer.encode_special_tokens = True
    return tokenizer


def load(files, folder, model_type="bert"):
    for name, content in (files | {"config.json": json.dumps({"model_type": model_type}).encode()}).items():
        (folder / name).write_bytes(content)
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("kind", ["unigram", "bpe", "byte_bpe"])
@settings(deadline=None)
@given(text=AWKWARD)
@example(text="first line\n    indented\n\n")
@example(text=" leading space and unseen 𓀀")
def test_any_text_comes_back_whole(kind, text):
    files, ids = learnt(kind), marker(kind).encoder(text).ids.tolist()
    tokenizer = saved(files["tokenizer.json"])
    assert tokenizer.encode(text, add_special_tokens=False).ids == ids
    assert min(ids, default=5) >= 5
    assert tokenizer.decode(ids) == (text if kind == "byte_bpe" else text.replace("▁", " "))


@pytest.mark.parametrize("kind", KINDS)
@settings(deadline=None, max_examples=50)
@given(text=AWKWARD)
@pytest.mark.slow
def test_any_text_gets_the_same_ids_when_saved_and_no_special_token(kind, text):
    marking = marker(kind, **UNCASED)
    marked = marking(text, "nl")
    ids = marked.tokens[:-1].tolist()
    assert saved(learnt(kind, **UNCASED)["tokenizer.json"]).encode(text, add_special_tokens=False).ids == ids
    assert set(ids) & set(marking.vocabulary.special) <= {marking.vocabulary.unk}
    assert marked.word_starts[marked.sentence_starts].all()
    assert marked.sentence_starts[0]


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_whole_documents_get_the_same_ids_from_both_files(kind):
    files, texts = learnt(kind, **UNCASED), documents("nl-wikipedia")
    processor = sentencepiece.SentencePieceProcessor(model_proto=files["tokenizer.model"])
    for text in [*texts, "\n".join(texts), " ".join(texts).replace("\n", " ")]:
        ids = marker(kind, **UNCASED).encoder(text).ids.tolist()
        assert saved(files["tokenizer.json"]).encode(text, add_special_tokens=False).ids == ids
    assert processor.encode("In BELGIË") == processor.encode("in belgie")


@pytest.mark.parametrize("kind", KINDS)
def test_transformers_has_the_exact_size_the_casing_the_sentinels_and_the_segments(kind, tmp_path):
    tokenizer = load(files_for_model(learnt(kind, **UNCASED), False, 64, segments=True), tmp_path)
    assert len(tokenizer) == 900
    assert sorted(tokenizer.all_special_ids) == list(marker(kind, **UNCASED).vocabulary.special)
    assert tokenizer("In BELGIË").input_ids == tokenizer("in belgie").input_ids
    assert tokenizer("<extra_id_0> <extra_id_2> [MASK]").input_ids == [2, 899, 897, 4, 3]
    pair, first = tokenizer("de stad", "het land"), len(tokenizer("de stad").input_ids)
    assert pair.token_type_ids == [0] * first + [1] * (len(pair.input_ids) - first)


@pytest.mark.parametrize("kind", ["unigram", "wordpiece", "byte_bpe"])
def test_the_models_type_does_not_change_the_ids(kind, tmp_path):
    text = " Één  [MASK] zin,\n中文 " + documents("nl-wikipedia")[0][:500]
    for model_type in MODEL_TYPES:
        tokenizer = load(files_for_model(learnt(kind), True, 512), tmp_path, model_type)
        assert tokenizer(text, split_special_tokens=True).input_ids == marker(kind).encoder(text).ids.tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_chinese_has_more_characters_than_the_vocabulary_has_room_for(kind):
    text = "\n".join(documents("zh-wikipedia"))
    assert len(set(text)) > 2000
    tokenizer = saved(learnt(kind, "zh-wikipedia", 2000, split_cjk=True)["tokenizer.json"])
    assert tokenizer.get_vocab_size() == 2000
    assert max(len(IDEOGRAPH.findall(tokenizer.decode([number]))) for number in range(2000)) == 1
    assert (marker(kind, "zh-wikipedia", 2000, split_cjk=True).encoder(text).ids == 1).mean() < 0.05


@pytest.mark.parametrize("kind", ["unigram", "bpe_wordpiece", "word_bpe"])
def test_a_text_of_ideographs_alone_fills_the_vocabulary_with_them(kind):
    text = "".join(IDEOGRAPH.findall("".join(documents("zh-wikipedia"))))
    files = settings_of(kind, vocab_size=1500, split_cjk=True).learn_files(text)
    assert saved(files["tokenizer.json"]).get_vocab_size() == 1500


@pytest.mark.parametrize("kind", KINDS)
def test_a_vocabulary_larger_than_the_text_allows_names_a_size_that_works(kind):
    text = "\n".join(documents("nl-wikipedia"))[:5000]
    with pytest.raises(InputError, match="32000 is more than the text allows") as caught:
        settings_of(kind).learn_files(text)
    most = int(str(caught.value).partition("at most ")[2].split()[0])
    assert saved(settings_of(kind, vocab_size=most).learn_files(text)["tokenizer.json"]).get_vocab_size() == most


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_the_same_text_gives_the_same_files(kind):
    assert learnt(kind) == learnt.__wrapped__(kind)


@given(st.lists(st.tuples(st.sampled_from("a \n"), st.integers(1, 1500)), max_size=6))
def test_long_lines_are_cut_and_nothing_is_lost(runs):
    text = "".join(character * count for character, count in runs)
    lines = _LINE.findall(text)
    assert "".join(lines) == text.replace("\n", "")
    assert all(len(line) <= 1000 for line in lines)


@pytest.mark.slow
def test_the_sample_comes_from_the_whole_corpus(workshop, tmp_path):
    for name, word in {"a": "aardvark", "z": "zucchini"}.items():
        lines = (json.dumps({"text": f"{word} {number * 7919} and {word}"}) for number in range(3000))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    overrides = (
        f"corpus.sources=[{tmp_path}/a.jsonl, {tmp_path}/z.jsonl]",
        "tokenizer={vocab_size: 320, sample_bytes: 9000}",
    )
    result = workshop.train(*overrides, until="tokenizer").result("tokenizer")
    assert result.summary["sample_bytes"] == pytest.approx(9000, rel=0.2)
    assert {"▁aardvark", "▁zucchini"} <= set(Tokenizer.from_file(f"{result.url}/tokenizer.json").get_vocab())


def test_language_shares_follow_the_exponent():
    sizes = {"en": 900, "fi": 100}
    shares = {name: sizes[name] * weight / 1000 for name, weight in language_weights(sizes, 0.5).items()}
    assert shares == pytest.approx({"en": 0.75, "fi": 0.25})


@pytest.mark.slow
def test_the_exponent_helps_the_small_language_and_the_stage_reports_it(workshop, tmp_path):
    texts = documents("nl-books", 300_000) + documents("fi-tdt", 20_000)
    (tmp_path / "two.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    store = workshop.new_store()

    def languages(exponent):
        overrides = (
            f"corpus.sources=[{tmp_path}/two.jsonl]",
            f"tokenizer={{kind: wordpiece, vocab_size: 900, language_exponent: {exponent}}}",
        )
        return workshop.train(*overrides, store=store, until="tokenizer").result("tokenizer").summary["languages"]

    natural, even = languages(1), languages(0)
    assert even["fi"]["pieces_per_word"] < 0.9 * natural["fi"]["pieces_per_word"]
    assert even["nl"]["pieces_per_word"] > natural["nl"]["pieces_per_word"] > 1
    assert even["fi"]["unknown_rate"] <= natural["fi"]["unknown_rate"] < 0.02
