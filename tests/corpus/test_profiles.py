"""Profiles that are derived from the sources, and the words of scripts without spaces."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.corpus.profiles import PROFILES_FILE
from orchestrator.corpus.scripts import script_of
from orchestrator.corpus.steps import corpus_step
from orchestrator.corpus.words import folded_words, loose_folding, spell_words, split_words
from orchestrator.errors import InputError
from orchestrator.evaluation.metrics import match_answer
from orchestrator.export.model_card import profile_table
from orchestrator.steps.job import Progress
from tests.corpus.helpers import DUTCH, config_of, write_jsonl
from tests.corpus.junk import articles, junk_from
from tests.support.jobs import build

WEB = {"filters": ["fineweb"]}


def profiles_of(result):
    return json.loads(result.files[PROFILES_FILE].read())["languages"]


@pytest.mark.parametrize(
    "words",
    [
        "ภาษา|ไทย|เป็น|ภาษา|ที่|มี|ระดับ|เสียง",
        "ជា|របស់|ប្រទេស|កម្ពុជា",
        "စကား|သည်|ဖြစ်သည်",
        "私|は|毎朝|コーヒー|と|新聞|を|iPad|で",
        "བོད་|སྐད་|ཡིན",
        "𠀀|中华|人民|共和国",
    ],
)
def test_filters_and_minhash_find_the_words_of_scripts_without_spaces(words):
    text, expected = words.replace("|", ""), words.replace("་", "").split("|")
    assert spell_words(text, split_words(text)) == expected
    _, starts, ends, _ = folded_words(text, loose_folding())
    assert [text[start:end] for start, end in zip(starts, ends, strict=True)] == expected


@given(st.text("a .ก้าไทย中国のー𠀀\ud800\n"))
def test_any_mix_of_scripts_is_split_without_loss(text):
    assert "".join(spell_words(text, split_words(text))) == "".join(text.split())


def test_thai_answers_are_compared_by_word():
    assert match_answer(["ภาษาไทย"], "ภาษาอังกฤษ") == (0, 0.5)


def test_a_text_has_the_script_of_most_of_its_letters():
    texts = {"Добар дан, dear": "Cyrl", "これは iPad です": "Hani", "한국어 text 입니다만요": "Hang", "12 + 3": "Zyyy"}
    assert {text: script_of(text) for text in texts} == texts


@pytest.mark.parametrize(
    ("language", "tag", "word"), [("hi", "hi_Deva", "के"), ("th", "th_Thai", "ที่"), ("tr", "tr_Latn", "ve")]
)
def test_articles_stay_and_junk_goes_though_it_is_most_of_the_corpus(corpus, language, tag, word):
    real = articles(f"{language}-xquad")
    junk = [page for pages in junk_from(real, 20, seed=1).values() for page in pages]
    built = corpus(real + junk, languages=[language], **WEB)
    kept = [int(document["url"]) < len(real) for document in built.documents]
    assert sum(kept) >= 0.9 * len(real) and kept.count(False) <= 0.05 * len(junk)
    entry = profiles_of(built.result)[tag]
    assert entry["reference"] == "confident pages" and word in entry["profile"]["stop_words"].split()[:5]
    assert word in profile_table(built.stats["profiles"]).rows[0][-1]
    assert len(corpus(real + junk, languages=[language], profiles="built_in", **WEB).documents) > len(real) + 20


def test_clean_sources_are_the_reference_where_there_are_any(tmp_path):
    real = articles("tr-xquad")
    spam = junk_from(real, 15)["keyword prose"]
    sources = [{"path": write_jsonl(tmp_path / "web.jsonl", real[:2] + spam), **WEB}]
    config = config_of([*sources, write_jsonl(tmp_path / "books.jsonl", real[2:])], languages=["tr"])
    result = build(corpus_step(config), config, tmp_path)
    assert profiles_of(result)["tr_Latn"]["reference"] == "clean sources"
    assert result.summary["sources"][0]["documents_out"] == 2


def test_a_threshold_that_the_user_sets_wins_and_a_stored_profile_can_be_edited(corpus, tmp_path):
    real = articles("tr-xquad")
    lengths = {"filters": [{"fineweb": {"gopher_quality": {"min_words": 400}}}]}
    assert {reject["threshold"] for reject in corpus(real, **lengths).rejects("gopher_quality.min_words")} == {400}
    stored = json.loads(corpus(real, **WEB).result.files[PROFILES_FILE].read())
    stored["languages"]["tr_Latn"]["profile"]["thresholds"]["gopher_quality"]["min_words"] = 401
    (file := tmp_path / "edited.json").write_text(json.dumps(stored))
    rejects = corpus(real, profiles_from=str(file), **WEB).rejects("gopher_quality.min_words")
    assert {reject["threshold"] for reject in rejects} == {401}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", "no corpus's profiles.json"),
        ('{"format": 2, "languages": {}}', "upgrade orchestrator"),
        ('{"format": 1, "languages": {"tr_Latn": {"profile": {"density": NaN}}}}', "tr_Latn.density"),
        ('{"format": 1, "languages": {"tr": {"profile": {}}}}', "such as sr_Latn"),
        ('{"format": 1, "languages": {"tr_Latn": {"profile": {"thresholds": {"keywords": {"x": 1}}}}}}', "keywords.x"),
    ],
)
def test_a_wrong_file_of_profiles_is_refused_before_any_work(tmp_path, content, message):
    (file := tmp_path / "profiles.json").write_text(content)
    with pytest.raises(InputError, match=message):
        corpus_step(config_of(profiles_from=str(file))).check()


def test_too_little_prose_is_pointed_out(corpus, monkeypatch):
    notes = []
    monkeypatch.setattr(Progress, "note", lambda self, message: notes.append(message))
    assert PROFILES_FILE not in corpus([DUTCH] * 12, languages=["nl"], **WEB).result.files
    assert "Too little prose in nl_Latn" in notes[0]
