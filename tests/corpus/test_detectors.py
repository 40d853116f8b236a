"""Language codes with scripts, GlotLID's format, and the detectors that are trained from a sample."""

import re
from pathlib import Path

import pytest
from pydantic import ValidationError

from orchestrator.errors import InputError
from orchestrator.steps.job import Progress
from tests.corpus.helpers import DUTCH, ENGLISH, cleaner, config_of, real_texts, rule_that_drops

LATIN = "Jutros je u luci bilo tiho i čamci su mirno stajali na sivoj vodi."
CYRILLIC = "Јутрос је у луци било тихо и чамци су мирно стајали на сивој води."
# fastText 0.9.2 trained it on a few model-written sentences, with GlotLID's labels and settings but 8 dimensions.
GLOTLID = {"language_model": str(Path(__file__).parent / "glotlid-format.bin")}
_DIALECT = {"het": "et", "een": "ne", "niet": "nie", "dat": "da", "zijn": "zen", "voor": "veur", "naar": "noar"}


def test_codes_of_any_length_and_with_scripts_name_the_same_languages():
    given = ["nld", "srp_Latn", "sr-cyrl", "zho_Hant", "cmn", "nob", "ceb", "fry"]
    assert config_of(languages=given).corpus.languages == [
        "nl",
        "sr_Latn",
        "sr_Cyrl",
        "zh_Hant",
        "zh",
        "no",
        "ceb",
        "fy",
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"languages": ["srp_Latin"]}, "not a known language code|valid language code"),
        ({"languages": ["srp_Ltan"]}, "no ISO 15924 script"),
        ({"languages": ["pap"]}, "language_samples: {pap: FILE}"),
        ({"language_samples": {"../x": "file"}}, "no ISO 639 code"),
    ],
)
def test_a_language_that_could_never_be_found_is_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        config_of(**settings)


def test_glotlid_labels_give_languages_and_scripts():
    clean = cleaner(languages=["srp_Latn", "pap"], **GLOTLID)
    assert clean(LATIN)[1] is clean("E mainta ei e haf tabata trankil i e botonan tabata drumi riba awa.")[1] is None
    assert clean(CYRILLIC)[1] == ("language.script", False, "sr_Cyrl", "Latn")
    assert clean(DUTCH)[1].value == "nl"
    assert cleaner(**GLOTLID)("0x1f 0x2e 77 88 ++++")[0].language == "und"
    assert rule_that_drops(CYRILLIC, languages=["srp"], **GLOTLID) is None


def test_simplified_and_traditional_chinese_are_told_apart():
    texts = ["这个问题我们还没有讨论过，请大家说说自己的看法。", "這個問題我們還沒有討論過，請大家說說自己的看法。"]
    assert [rule_that_drops(text, languages=["zho_Hant"]) for text in texts] == ["language.script", None]
    assert [rule_that_drops(text, languages=["zho_Hans"]) for text in texts] == [None, "language.script"]


def passages(name, count):
    texts = (text[start : start + 900] for text in real_texts(name, 60) for start in range(2000, 12_000, 1000))
    return [text for text in texts if len(text) == 900][:count]


def in_dialect(text):
    """Dutch with a few of its commonest words and one sound respelt by rule. CLD2 takes it for Dutch."""
    return re.sub(r"\w+", lambda word: _DIALECT.get(word[0], word[0].replace("aa", "oa")), text)


@pytest.mark.slow
@pytest.mark.parametrize(("own", "other"), [(100, 100), (20, 200), (100, 0)])
def test_a_sample_of_another_genre_picks_a_language_from_its_neighbour(corpus, tmp_path, own, other):
    (sample := tmp_path / "sample.txt").write_text("\n".join(map(in_dialect, passages("nl-europarl", 220))))
    texts = passages("nl-manifestos", own + other)
    mix = [*map(in_dialect, texts[:own]), *texts[own:], ENGLISH]
    built = corpus(mix, languages=["zea"], language_samples={"zea": str(sample)})
    found = [int(document["url"]) < own for document in built.documents]
    assert sum(found) >= 0.95 * own and sum(found) >= 0.95 * len(found)
    assert "zea" in built.stats["languages"]


def test_a_sample_that_is_too_small_is_refused(corpus, tmp_path):
    (sample := tmp_path / "sample.txt").write_text(DUTCH)
    with pytest.raises(InputError, match="200 kB is enough") as raised:
        corpus([DUTCH], languages=["zea"], language_samples={"zea": str(sample)})
    assert raised.value.key == "corpus.language_samples.zea"


def test_a_wanted_language_of_which_nothing_is_left_is_named(corpus, monkeypatch):
    notes = []
    monkeypatch.setattr(Progress, "note", lambda self, message: notes.append(message))
    corpus([DUTCH], languages=["nld", "fry"])
    assert notes[0].startswith("No document in 'fy' is left")
