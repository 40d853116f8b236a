import gzip
import itertools
import re

import numpy as np
import pytest
import regex
import rjieba

from orchestrator import registry
from orchestrator.tokenization.encoder import sentence_offsets
from tests.support.shared import shared_data
from tests.tokenization.helpers import documents, groups, marker

KINDS = registry.names("tokenizer")
CORPORA = {
    "ar": "ar-wikipedia",
    "de": "de-news",
    "en": "en-wikipedia-1",
    "fi": "fi-tdt",
    "fr": "fr-novels",
    "it": "it-novels",
    "ko": "ko-wikipedia",
    "nl": "nl-books",
    "zh": "zh-wikipedia",
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("corpus", ["nl-books", "fi-tdt", "ar-wikipedia", "ko-wikipedia"])
def test_words_are_whole_and_single_even_in_a_script_that_the_vocabulary_lacks(kind, corpus):
    words = regex.findall(r"\p{L}+", regex.sub(r"\p{Han}|\p{M}", " ", " ".join(documents(corpus))))[:1500]
    assert groups(marker(kind), " ".join(words), "word_starts") == words


@pytest.mark.parametrize("kind", KINDS)
def test_punctuation_and_line_breaks_part_words(kind):
    found = groups(marker(kind), "Onwaarschijnlijk, zei\nhij  (zachtjes).", "word_starts")
    assert [word for word in found if word[0].isalpha()] == ["Onwaarschijnlijk", "zei", "hij", "zachtjes"]


@pytest.mark.parametrize("kind", KINDS)
def test_chinese_words_are_the_segmenters_or_else_single_characters(kind):
    text = "，".join(re.findall("[\u4e00-\u9fff]+", documents("zh-wikipedia")[0]))[:1000]
    assert groups(marker(kind, "zh-wikipedia", 2000, "jieba", split_cjk=True), text, "word_starts") == rjieba.cut(text)
    assert groups(marker(kind, "zh-wikipedia", 2000, split_cjk=True), text, "word_starts") == list(text)


@pytest.mark.parametrize("kind", ["unigram", "byte_bpe"])
@pytest.mark.parametrize("words", ["ภาษา ไทย เป็น ภาษา ที่ มี ระดับ เสียง", "私 は 毎朝 コーヒー を", "របស់ ប្រទេស កម្ពុជា"])
def test_words_without_spaces_are_masked_whole(kind, words):
    assert groups(marker(kind, segmenter="icu"), words.replace(" ", ""), "word_starts") == words.split()


@pytest.mark.parametrize(
    ("language", "sentences"),
    [
        ("en", ["Dr. J. Doe paid $3.50, e.g. in cash.", '"Why?" she asked.', "It was Doe's.", "Nobody knew!"]),
        ("en", ["Title\n\n", "A line that is\nwrapped by\nMITI and goes\non.", "Next."]),
        ("en", ["A heading\n", "1. First item\n", "2. Second item"]),
        ("nl", ["Dhr. Jansen kwam o.a. met mevr. De Vries.", "Dat was in 1998.", "'Ja,' zei hij."]),
        ("de", ["Am 3. Mai kam z. B. Prof. Meier bzw. Frau Kurz.", "„Gut“, sagte er."]),
        ("fi", ["Hän syntyi 6. Joulukuuta esim. Turussa.", "Sitten satoi ."]),
        ("fr", ["« Oh ! soupira-t-il, voyez ! »", "M. Dupont se tut.", "Pourquoi ?", "Nul ne sait."]),
        ("it", ["Il dott. Rossi partì…", "«Dove?» chiese.", "È tardi."]),
        ("it", ["tutto in minuscolo!", "anche questo.", "fine"]),
        ("ar", ["وصل د. أحمد أمس.", "هل رأيته؟", "نعم ."]),
        ("ko", ["비가 온다.", "값은 3.5이다.", "그렇다."]),
        ("zh", ["他說：「下雨。」", "“我们走！”", "價格是3.5元？", "好"]),
    ],
)
def test_sentences(language, sentences):
    text = ("" if language == "zh" else " ").join(sentences).replace("\n ", "\n")
    for kind in ("unigram", "wordpiece", "byte_bpe"):
        marking = marker(kind, "zh-wikipedia", 2000, split_cjk=True) if language == "zh" else marker(kind)
        assert groups(marking, text, "sentence_starts", language) == [each.strip() for each in sentences]


def treebank(path):
    with gzip.open(shared_data(f"tasks/{path}.conllu.gz"), "rt") as lines:
        return [line[9:].strip() for line in lines if line.startswith("# text = ")]


def agreement(sentences, language):
    """Precision and recall on sentences that end in a mark, run together as one paragraph."""
    sentences = [sentence for sentence in sentences if re.search(r"[.!?]\W{0,2}$", sentence)]
    truth = set(itertools.accumulate(len(sentence) + 1 for sentence in sentences[:-1]))
    found = set(sentence_offsets(" ".join(sentences), language))
    return len(found & truth) / len(found), len(found & truth) / len(truth)


@pytest.mark.parametrize("language", ["en", "nl", "fi"])
def test_sentences_agree_with_treebanks(language):
    sentences = {
        "en": lambda: treebank("ud-en-ewt/en_ewt-ud-test"),
        "nl": lambda: treebank("ud-nl-alpino/nl_alpino-ud-test"),
        "fi": lambda: "\n".join(documents("fi-tdt", 200_000)).split("\n"),
    }[language]()
    precision, recall = agreement(sentences, language)
    print(f"{language}: precision {precision:.3f}, recall {recall:.3f}")
    assert precision > 0.95
    assert recall > (0.85 if language == "en" else 0.95)  # Web English often starts a sentence in lower case.


@pytest.mark.parametrize("language", CORPORA)
def test_real_paragraphs_fall_into_sentences_of_a_usual_length(language):
    paragraphs = [line for text in documents(CORPORA[language]) for line in text.split("\n") if len(line) > 100]
    text = " ".join(paragraphs)
    lengths = np.diff([0, *sentence_offsets(text, language), len(text)])
    assert 25 < np.median(lengths) < 200
    assert (lengths < 6).mean() < 0.02
    assert (lengths > 700).mean() < 0.02


@pytest.mark.parametrize("kind", ["wordpiece", "word_bpe", "byte_bpe"])
def test_the_bytes_of_the_pieces_add_up_to_the_text(kind):
    text, spelt = documents("fr-novels")[0].strip(), np.zeros(900)
    tokens = marker(kind)(text, "fr", spelt).tokens
    sizes = marker(kind).piece_bytes(np.bincount(tokens, minlength=900), spelt)
    assert sizes[tokens].sum() == pytest.approx(len(text.encode()), rel=1e-4)
