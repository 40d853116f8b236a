from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.corpus.filters.quality import _lower_ascii
from orchestrator.corpus.words import Ngrams, sentence_starts, split_words
from tests.corpus.helpers import DUTCH, ENGLISH, cleaner, edited, real_texts, rule_that_drops

LINES = ENGLISH.split("\n")
quickly = settings(max_examples=150, deadline=None, derandomize=True)


@pytest.mark.parametrize(
    "words",
    [
        "Mr. Smith 's well - known dog ( a poodle ) costs $ 1,200.50 .",
        "See https://example.org/a-b/c , e.g. the U.S. page ...",
    ],
)
def test_english_is_split_as_fineweb_split_it(words):
    text = words
    for apart, joined in {" '": "'", " - ": "-", "( ": "(", " )": ")", "$ ": "$", " .": ".", " ,": ","}.items():
        text = text.replace(apart, joined)
    assert split_words(text).lengths.tolist() == [len(word) for word in words.split()]


@quickly
@given(st.text() | st.text("a1 .-/:'’)中ก\n"))
def test_every_character_but_white_space_is_in_one_word(text):
    assert split_words(text).lengths.sum() == len("".join(text.split()))


@quickly
@given(st.text() | st.text("aB É\u212a\u0130Σ"))
def test_the_quick_search_for_phrases_sees_all_that_lower_case_has_of_ascii(text):
    assert _lower_ascii(text) == text.lower().encode("ascii", "ignore")


@quickly
@given(st.lists(st.sampled_from(["a", "bb", "ccc"]), max_size=60), st.integers(1, 6))
def test_the_ngram_kernel_matches_plain_python(words, n):
    ngrams = Ngrams(split_words(" ".join(words)))
    grams = [" ".join(words[start : start + n]) for start in range(len(words) - n + 1)]
    top, count = Counter(grams).most_common(1)[0] if grams else ("", 0)
    assert ngrams.commonest(n) == len(top) * count
    seen, start, repeated = set(), 0, 0
    while start < len(grams):
        repeats = grams[start] in seen
        seen.add(grams[start])
        repeated += repeats * (len(grams[start]) - n + 1)
        start += n if repeats else 1
    assert ngrams.repeated(n) == repeated


@pytest.mark.parametrize(
    ("line", "sentences"),
    [
        ('It costs 3.50. "Really?" J. Doe asked.', 3),
        ("你好。他说：“走吧！”好。", 3),
        ("هل جاء؟ نعم.", 2),
        ("यह है। वह है।", 2),
    ],
)
def test_sentences_end_in_any_script(line, sentences):
    assert len(sentence_starts(line)) == sentences


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        ("\n\n".join(LINES + ["Read more."] * 5), "gopher_repetition.max_repeated_paragraphs"),
        ("\n".join(LINES + ["Read more."] * 5), "gopher_repetition.max_repeated_lines"),
        ("\n".join(LINES + LINES[:2]), "gopher_repetition.max_repeated_line_characters"),
        (ENGLISH + " buy now" * 30, "gopher_repetition.max_top_ngram.2"),
        (f"{ENGLISH} {LINES[1]} Also {LINES[3]}", "gopher_repetition.max_repeated_ngrams.5"),
        ("\n".join(LINES[:3]), "gopher_quality.min_words"),
        (ENGLISH + "".join(f" {'w' * (90 + n)}" for n in range(9)), "gopher_quality.max_word_length"),
        (ENGLISH.replace(" the ", " #the ").replace(" a", " #a"), "gopher_quality.max_hashes"),
        ("\n".join(f"• {line}" for line in LINES), "gopher_quality.max_bullet_lines"),
        (ENGLISH.replace(".\n", "…\n"), "gopher_quality.max_ellipsis_lines"),
        (ENGLISH + "".join(f" {n}" for n in range(1000, 1020)), "gopher_quality.min_alphabetic_words"),
        (ENGLISH + "\nLorem ipsum dolor sit amet.", "c4_quality.lorem_ipsum"),
        (ENGLISH + "\nif (x) { return }", "c4_quality.drop_code"),
        ("\n".join(LINES[:4]), "c4_quality.min_sentences"),
        (ENGLISH.replace(".", ""), "fineweb_quality.min_sentence_lines"),
        ("\n".join([*LINES, LINES[0]]), "fineweb_quality.max_repeated_line_characters"),
        (" \n\t", "empty"),
        (ENGLISH, None),
    ],
)
def test_each_kind_of_junk_meets_its_rule(text, rule):
    assert rule_that_drops(text, "fineweb") == rule


def test_a_failure_has_its_value_and_threshold_and_null_turns_a_rule_off():
    _, failure = cleaner({"gopher_quality": {"min_words": 16}})(LINES[0])
    assert failure == ("gopher_quality.min_words", False, 15, 16)
    assert rule_that_drops(LINES[0], {"gopher_quality": {"min_words": None}}) is None


def test_c4_removes_lines_and_citations():
    junk = ["Home", "Please enable JavaScript to go on.", "Read our Privacy Policy first.", "a " * 3 + "x" * 1001 + "."]
    text = "\n".join([*junk, "A heading with no stop", ENGLISH.replace("water.", "water.[12][edit]")])
    assert edited(text, "c4") == ENGLISH
    assert edited(text, {"c4_quality": {"sentence_lines_only": False}}) == f"A heading with no stop\n{ENGLISH}"


@pytest.mark.parametrize("preset", ["fineweb", "gopher", "c4", "finbert", "oscar"])
@pytest.mark.parametrize(
    "name", ["nl-books", "de-news", "fr-novels", "it-novels", "fi-tdt", "ar-wikipedia", "zh-wikipedia", "ko-wikipedia"]
)
def test_prose_is_not_lost_to_rules_made_for_english(name, preset):
    long_enough = [text for text in real_texts(name, 160) if len(sentence_starts(text)) >= 8][:40]
    if name == "fi-tdt":  # It has one sentence on each line, which OSCAR takes for a menu in any language.
        long_enough = [text.replace("\n", " ") for text in long_enough]
    clean = cleaner(preset, languages=[name[:2]])
    failures = Counter(failure.rule for text in long_enough if (failure := clean(text)[1]))
    assert failures.total() <= 0.2 * len(long_enough), failures


def test_languages_without_stop_words_or_full_stops_survive():
    thai = (
        "ชาวประมงออกเรือตั้งแต่เช้ามืดเพื่อหาปลาในทะเล เมื่อกลับถึงฝั่งพวกเขานำปลาไปขายที่ตลาดใกล้หมู่บ้าน "
        "เด็กนักเรียนมักแวะมาดูเรือหลังเลิกเรียนทุกวัน ครูเล่าให้ฟังเรื่องพายุใหญ่เมื่อหลายสิบปีก่อน "
        "ผู้เฒ่าในชุมชนยังจำเหตุการณ์นั้นได้เป็นอย่างดี ปัจจุบันมีประภาคารแห่งใหม่ตั้งอยู่บนเนินเขาสูง"
    )
    russian = (
        "Утром в гавани было тихо, и лодки неподвижно стояли на серой воде. Старик дошёл до конца причала с корзиной "
        "сетей. Он рыбачил здесь сорок лет и знал каждый камень у берега. Когда выглянуло солнце, из деревни пришли "
        "дети посмотреть на его работу. Они спрашивали о штормах, а он рассказывал про ночь, когда погас маяк."
    )
    assert rule_that_drops(thai, "fineweb", "c4", languages=["th"]) is None
    assert rule_that_drops(russian, "fineweb", "c4", languages=["ru"]) is None


@pytest.mark.parametrize(
    ("addition", "rule"),
    [
        ("", None),
        ("ABC " * 30, "max_upper_case"),
        ("123 " * 15, "max_digits"),
        ("(!)" * 12, "max_punctuation"),
        ("щука " * 3, "max_foreign_letters"),
    ],
)
def test_finbert_ratios(addition, rule):
    assert rule_that_drops(f"{DUTCH} {addition}", "finbert") == (rule and f"character_ratios.{rule}")


@pytest.fixture(scope="module")
def lenient_cleaners():
    off = {"min_words": 0, "min_word_length": None, "min_alphabetic_words": None}
    filters = ["gopher_repetition", {"gopher_quality": off}, {"c4_quality": {"min_sentences": 0, "min_line_words": 0}}]
    filters += ["fineweb_quality", {"character_ratios": {"min_sentences": 0}}, {"long_lines": {"long_line_length": 0}}]
    filters += ["language_by_line", {"lines_in_language": {"long_line_length": 0}}, "annotations", "fix_unicode"]
    return [cleaner(entry) for entry in [*filters, "mask_personal_data", "normalize_tweets", "normalize_arabic"]]


@quickly
@given(st.text() | st.text("a1 .@#\n\r\x00\x1c\x85\ufffe中"))
def test_no_text_makes_a_filter_fail_or_leave_a_blank_document(lenient_cleaners, text):
    for clean in lenient_cleaners:
        document, failure = clean(text)
        assert failure or document.text.strip()
        assert not failure or not isinstance(failure.value, np.generic)  # It has to go into JSON.
