import random
from collections import Counter

import pytest

from orchestrator.config.dedup import MinHash as MinHashSettings
from orchestrator.corpus.context import Context
from orchestrator.corpus.dedup.minhash import MinHash
from orchestrator.errors import InputError
from tests.corpus.helpers import DUTCH, ENGLISH

ALPHABETS = {
    "latin": "abcdefghijklmnopqrstuvwxyz",
    "cyrillic": "абвгдежзиклмнопрстуфхцчшщ",
    "arabic": "بتثجحخدذرزسشصضطظعغفقكلمن",
    "devanagari": "कखगचजटडतदनपबमरलसािीुूेो",
    "hangul": "".join(map(chr, range(0xAC00, 0xAD00))),
    "han": "".join(map(chr, range(0x4E00, 0x5600))),
    "thai": "กขคงจฉชซญดตถทธนบปผฝพฟภมยรลวศสหอ",
}


def bands(text, seed=0):
    return set(MinHash("minhash", MinHashSettings(), Context(seed=seed)).hashes(text, None)[0])


def random_words(draw, count, script="latin"):
    return ["".join(draw.choices(ALPHABETS[script], k=1 if script in ("han", "thai") else 5)) for _ in range(count)]


@pytest.mark.parametrize("script", ALPHABETS)
def test_minhash_follows_its_curve(script):
    draw, space, pairs = random.Random(script), "" if script in ("han", "thai") else " ", 150
    method = MinHash("minhash", MinHashSettings(), Context())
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
            matches += (method.hashes(space.join(first), None)[0] == method.hashes(space.join(second), None)[0]).any()
        assert abs(matches - expected) <= 3 * variance**0.5 + 1, (changed, matches, expected)


def test_minhash_ignores_case_marks_and_numbers_but_not_vowel_signs_or_the_seed():
    assert bands("Één café, 12 jaar oud: ΝΑΊ hoor!") == bands("een  CAFE 3456\njaar oud ναι hoor")
    assert bands("كَتَبَ الوَلَدُ") == bands("كتب الولد")
    assert not bands("किताब") & bands("कतब")
    assert not bands(ENGLISH) & bands(ENGLISH, seed=1)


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
        assert survivor in built.documents and int(survivor["url"]) < int(copy["url"])
        assert set(copy["text"].split()) & set(survivor["text"].split())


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
