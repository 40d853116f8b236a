import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.config.corpus import Dedup
from orchestrator.config.corpus import MinHash as MinHashSettings
from orchestrator.corpus.dedup import METHODS, DedupMethod, Keys, MinHashDedup
from orchestrator.corpus.document import Document, to_table
from orchestrator.corpus.filtering import Context
from orchestrator.corpus.words import folded_words, loose_folding, shingles
from orchestrator.errors import InputError
from tests.corpus.helpers import DUTCH, ENGLISH

ALPHABETS = {
    "latin": "abcdefghijklmnopqrstuvwxyz",
    "cyrillic": "абвгдежзиклмнопрстуфхцчшщ",
    "arabic": "بتثجحخدذرزسشصضطظعغفقكلمن",
    "devanagari": "कखगचजटडतदनपबमरलसािीुूेो",
    "hangul": "".join(map(chr, range(0xAC00, 0xAD00))),
    "han": "".join(map(chr, range(0x4E00, 0x5600))),
    "thai": "ภาษา เสียง โรงเรียน หนังสือ ประเทศ อาหาร ทะเล ภูเขา ตลาด ดนตรี กีฬา เมือง สมุด กระดาษ เก้าอี้ ฤดู".split(),  # noqa: SIM905
}


def bands(text, seed=0):
    keys = MinHashDedup("minhash", MinHashSettings(), Context(seed=seed)).hashes(text, None)[0]
    return {keys[start : start + 16] for start in range(0, len(keys), 16)}


def random_words(draw, count, script="latin"):
    return ["".join(draw.choices(ALPHABETS[script], k=1 if script in ("han", "thai") else 5)) for _ in range(count)]


@pytest.mark.parametrize("script", ALPHABETS)
@pytest.mark.slow
def test_minhash_follows_its_curve(script):
    draw, space, pairs = random.Random(script), "" if script in ("han", "thai") else " ", 150
    for changed in (2, 4, 7, 10, 14, 20):
        matches = expected = variance = 0
        for _ in range(pairs):
            first = random_words(draw, 200, script)
            second = list(first)
            for index in draw.sample(range(200), changed):
                second[index] = random_words(draw, 1, script)[0]
            a, b = ({tuple(words[start : start + 5]) for start in range(196)} for words in (first, second))
            chance = 1 - (1 - (len(a & b) / len(a | b)) ** 8) ** 14
            expected, variance = expected + chance, variance + chance * (1 - chance)
            matches += bool(bands(space.join(first)) & bands(space.join(second)))
        assert abs(matches - expected) <= 3 * variance**0.5 + 1, (changed, matches, expected)


def test_minhash_ignores_case_punctuation_and_optional_marks_but_not_vowel_signs_or_the_seed():
    assert bands("Één café, 12 jaar oud: ΝΑΊ hoor!") == bands("e\u0301én  CAFÉ 12\njaar oud ναί hoor")
    assert bands("كَتَبَ الوَلَدُ") == bands("كتب الولد")
    assert not bands("किताब") & bands("कतब")
    assert not bands(ENGLISH) & bands(ENGLISH, seed=1)


def test_normalising_does_not_make_different_texts_alike(corpus):
    draw = random.Random(0)
    rows = ["".join(f"\n{month} {draw.randrange(999)} {draw.random():.2f}" for month in range(12)) for _ in range(2)]
    texts = [f"Rainfall and sunshine by month{table}" for table in rows]
    texts += ["Der Zug fährt um 8 Uhr", "Der Zug fährt um 17 Uhr", "x = a + b", "x = a - b", "-5 °C", "5 °C"]
    texts += ["Tôi mua dưa", "Tôi mua dừa", "Él sí", "El si", "Это мой", "Это мои"]
    assert corpus(texts, dedup=["exact", "minhash"]).texts == texts


def test_short_texts_whose_runs_agree_in_32_bits_share_no_band():
    words = [f"w{number}" for number in range(400_000)]
    low = shingles(folded_words(" ".join(words), loose_folding())[0], 1).astype(np.uint32)
    order = np.argsort(low)
    twins = np.flatnonzero(np.diff(low[order]) == 0)
    assert len(twins)
    for index in twins:
        assert not bands(words[order[index]]) & bands(words[order[index + 1]])


@pytest.mark.parametrize("name", METHODS)
def test_both_halves_of_a_key_depend_on_the_text(name):
    method = METHODS[name](name, getattr(Dedup.model_validate(name), name), Context())
    keys = method.keys(to_table([Document("", ENGLISH, "http://a/"), Document("", DUTCH, "http://b/")]), 0)
    assert len({*keys.key.tolist(), *keys.check.tolist()}) == 2 * len(keys.key) >= 4


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), max_size=20))
def test_keys_match_only_if_both_halves_do(halves):
    key, check = np.array(halves, np.uint64).reshape(-1, 2).T
    keys = Keys(key, check, np.arange(len(halves)), np.zeros(len(halves), np.uint32))
    found = DedupMethod("exact", None, Context()).find_matches(keys).to_pylist()
    expected = {index: halves.index(pair) for index, pair in enumerate(halves) if halves.index(pair) < index}
    assert {row["position"]: row["original"] for row in found} == expected


def test_short_and_wordless_texts_are_not_copies_of_each_other(corpus):
    texts = ["yes", "no", "!!!", "???", "👍", "👎"]
    assert corpus([*texts, "Yes!"], dedup=["minhash"]).texts == texts


def test_the_first_copy_survives_and_the_others_name_it(corpus):
    near = ENGLISH.replace("harbour", "port")
    built = corpus([DUTCH, ENGLISH, near], [near, DUTCH], dedup=["exact", "minhash"])
    assert built.texts == [DUTCH, ENGLISH]
    dutch, english = (document["id"] for document in built.documents)
    assert {(row["source"], row["reason"], row["survivor_source"], row["survivor_id"]) for row in built.duplicates} == {
        ("source-0", "duplicate.minhash", "source-0", english),
        ("source-1", "duplicate.exact", "source-0", english),
        ("source-1", "duplicate.exact", "source-0", dutch),
    }


@pytest.mark.parametrize("seed", range(3))
def test_sharded_deduplication_matches_one_pass_in_memory(corpus, tiny_shards, seed):
    """Texts drift, so that copies form chains over many shards."""
    draw = random.Random(seed)
    families, texts = [random_words(draw, 60) for _ in range(6)], []
    for _ in range(70):
        words = draw.choice(families)
        if draw.random() < 0.7:
            words[draw.randrange(60)] = random_words(draw, 1)[0]
        texts.append(" ".join(words))
    seen, survivors = set(), []
    for text in texts:
        survivors += [] if bands(text) & seen else [text]
        seen |= bands(text)
    built = corpus(texts, dedup=["exact", "minhash"])
    assert built.texts == survivors
    assert len({row["id"] for row in built.duplicates}) == len(built.duplicates) == len(texts) - len(survivors)
    by_id = {document["id"]: document for document in corpus(texts).documents}
    for row in built.duplicates:
        copy, survivor = by_id[row["id"]], by_id[row["survivor_id"]]
        assert survivor["text"] in survivors and int(survivor["url"]) < int(copy["url"])
        assert set(copy["text"].split()) & set(survivor["text"].split())
    copies = Counter(row["survivor_id"] for row in built.duplicates)
    assert [row["cluster_size"] for row in built.documents] == [1 + copies[row["id"]] for row in built.documents]


def test_all_copies_of_an_earlier_corpus_go(corpus, tiny_shards):
    others = [corpus(["unrelated", "unrelated"]), corpus([*"abcdefg", ENGLISH])]
    texts = [ENGLISH, DUTCH, ENGLISH, ENGLISH.replace("harbour", "port")]
    built = corpus(texts, dedup=["exact", "minhash"], dedup_against=[other.url for other in others])
    assert built.texts == [DUTCH]
    survivors = [(row["survivor_corpus"], row["survivor_id"]) for row in built.duplicates]
    assert survivors == [(1, others[1].documents[-1]["id"])] * 3


def test_an_earlier_corpus_must_be_finished(corpus, tmp_path):
    with pytest.raises(InputError, match="holds no finished corpus") as raised:
        corpus([ENGLISH], dedup=["exact"], dedup_against=str(tmp_path))
    assert raised.value.key == "corpus.dedup_against.0"


def test_urls(corpus):
    urls = [
        "http://a.example/x?b=1&c=2",
        "https://WWW.a.example/x/?c=2&utm_source=y&b=1#top",
        "http://a.example/X",
        None,
        None,
    ]
    built = corpus([{"text": str(index), "url": url} for index, url in enumerate(urls)], dedup=["url"])
    assert built.texts == ["0", "2", "3", "4"]
    assert corpus([{"text": "a"}, {"text": "a"}], dedup=["url"]).texts == ["a", "a"]


def test_lines_match_one_pass_in_memory(corpus, tiny_shards):
    draw = random.Random(0)
    texts = ["\n".join(f"line {draw.randrange(90)}" for _ in range(3)) for _ in range(60)]
    seen = Counter()
    left = ["\n".join(line for line in text.split("\n") if seen.update([line]) or seen[line] == 1) for text in texts]
    built = corpus(texts, dedup=["line"])
    assert built.texts == list(filter(None, left))
    assert built.stats["dropped"] == {"duplicate.line": left.count("")}
    assert built.stats["edited"] == {"duplicate.line": sum("" != a != b for a, b in zip(left, texts, strict=True))}
    assert {row["survivor_id"] for row in built.duplicates} <= {document["id"] for document in built.documents}


def test_paragraphs(corpus):
    assert corpus(["a\nb\n\nc", "a\n\n a\nb \n \nd"], dedup=["paragraph"]).texts == ["a\nb\n\nc", "a\n\nd"]


def test_spans_of_three_sentences(corpus):
    texts = [
        "One. Two. Three. Four.",
        "New. Two.\nTHREE.  Four. More.\n\nOne. Two.",
        "甲。乙。丙。",
        "丁。甲。乙。丙。",
    ]
    assert corpus(texts, dedup=["span"]).texts == [texts[0], "New.\nMore.\n\nOne. Two.", texts[2], "丁。"]
