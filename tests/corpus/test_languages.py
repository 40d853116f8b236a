import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from orchestrator.corpus.languages import code_of_label, guess_with_cld2
from orchestrator.errors import InputError
from tests.corpus.helpers import DUTCH, ENGLISH, cleaner, lid176, real_texts, rule_that_drops

NORWEGIAN = "Jeg har ikke vært hjemme på mange år, men nå skal vi reise tilbake og besøke noen venner i byen."
MENU = "Home\nContact\n"


@pytest.fixture(params=["cld2", "fasttext"])
def model(request):
    return {"language_model": str(lid176())} if request.param == "fasttext" else {}


def test_real_text_gets_its_language_and_a_score(model):
    clean = cleaner(**model)
    for name in (
        "en-books",
        "nl-books",
        "de-news",
        "fr-novels",
        "it-novels",
        "fi-tdt",
        "ar-wikipedia",
        "zh-wikipedia",
        "ko-wikipedia",
    ):
        labels = [clean(text)[0].label for text in real_texts(name, 20)]
        assert sum(language == name[:2] and 0.65 <= score <= 1 for language, score in labels) >= 18, name


def test_only_wanted_languages_are_kept(model):
    clean = cleaner(languages=["no", "nl"], **model)
    assert clean(DUTCH)[1] is clean(NORWEGIAN)[1] is None
    assert clean(ENGLISH)[1] == ("language.other", False, "en", "no, nl")


def test_a_threshold_can_differ_by_language():
    mixed = f"{DUTCH}\n{ENGLISH}"
    assert rule_that_drops(mixed, languages=["nl"], web=True) == "language.min_score"
    assert rule_that_drops(mixed, {"language": {"min_score_of": {"nl": 0.5}}}, languages=["nl"]) is None
    assert rule_that_drops(mixed, {"language": {"min_score": 0.9}}, languages=["nl"]) == "language.min_score"


@pytest.mark.parametrize("character", ["\x00", "\x07", "\x7f", "\x9f", "\ufdd0", "\uffff", "\U0001fffe"])
def test_characters_that_cld2_refuses(character):
    assert guess_with_cld2(DUTCH.replace(",", character))[0].language == "nl"


def test_a_long_text_is_not_judged_by_its_start():
    assert guess_with_cld2(ENGLISH * 10 + DUTCH * 50)[0].language == "nl"


def test_labels_become_iso_codes():
    labels = {"als": "gsw", "als_Latn": "sq", "nld_Latn": "nl", "nob_Latn": "no", "cmn_Hani": "zh", "arb_Arab": "ar"}
    labels |= {"ceb": "ceb", "fil_Latn": "tl", "nno_Latn": "nn", "sh": "sh"}
    assert {label: code_of_label(f"__label__{label}") for label in labels} == labels


def test_a_model_is_fetched_from_a_url():
    handler = partial(SimpleHTTPRequestHandler, directory=lid176().parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            clean = cleaner(language_model=f"http://127.0.0.1:{server.server_port}/{lid176().name}")
            assert clean(DUTCH)[0].language == "nl"
        finally:
            server.shutdown()


@pytest.mark.parametrize("size", [0, 30, 5000, 500_000, -1])
def test_a_model_that_was_cut_short_is_refused(tmp_path, size):
    (tmp_path / "model").write_bytes(lid176().read_bytes()[:size])
    with pytest.raises(InputError, match=r"model: .*fastText model") as raised:
        cleaner(language_model=str(tmp_path / "model"))(DUTCH)
    assert raised.value.key == "corpus.language_model"


def test_a_language_that_the_model_lacks_is_refused():
    with pytest.raises(InputError, match="no label for 'nl-BE'; did you mean 'nl'") as raised:
        cleaner(language_model=str(lid176()), languages=["en", "nl-BE"])(DUTCH)
    assert raised.value.key == "corpus.languages.1"
    with pytest.raises(InputError, match="no label for 'pap'; use a model that has it"):
        cleaner(language_model=str(lid176()), languages=["pap"])(DUTCH)


def test_oscar_trims_the_ends_only_and_annotates(model):
    first, *rest = DUTCH.split("\n")
    body = "\n".join([first, "Lees meer", *rest])
    document, failure = cleaner("oscar", **model)(f"{MENU}{body}\n{MENU}")
    assert (failure, document.text, document.language, document.annotations) == (None, body, "nl", [])
    assert cleaner("oscar", **model)(first)[0].annotations == ["tiny"]
    assert rule_that_drops(f"{first}\n{MENU * 30}{first}", "oscar") == "long_lines.min_long_line_characters"
    assert rule_that_drops("12 + 34 = 46; " * 20, "oscar") == "language_by_line.unidentified"


def test_annotations(tmp_path):
    (tmp_path / "adult").write_text("adult.example\n")
    clean = cleaner({"annotations": {"adult_lists": str(tmp_path / "adult"), "drop": ["footer"]}})
    document, failure = clean(MENU * 3 + DUTCH, "https://www.adult.example/a")
    assert (document.annotations, failure) == (["short_sentences", "header", "adult"], None)
    assert clean(f"{DUTCH}\n{MENU}")[1].rule == "annotations.footer"
    assert clean("1 + 1 = 2")[1].rule == "annotations.tiny_and_noisy"


def test_an_even_mix_is_multilingual_and_an_uneven_one_is_not(model):
    mixed = f"{DUTCH}\n{ENGLISH}"
    assert rule_that_drops(mixed, "language_by_line", languages=["mul"], **model) is None
    assert rule_that_drops(mixed, "language_by_line", languages=["nl"], **model) == "language_by_line.other"
    assert rule_that_drops(f"{DUTCH}\n{DUTCH}\n{mixed}", "language_by_line", languages=["nl"], **model) is None


def test_oscar2019_keeps_long_lines_in_the_language(model):
    clean = cleaner("oscar2019", languages=["nl"], **model)
    foreign = ENGLISH.replace("\n", " ")
    assert clean(f"{MENU}{foreign}\n{DUTCH}")[0].text == DUTCH
    assert clean(foreign)[1].rule == "lines_in_language.other"
    assert clean(MENU)[1].rule == "lines_in_language.long_line_length"


def test_line_labels_stay_with_their_lines_through_deduplication(corpus):
    english, dutch = ENGLISH.split("\n"), DUTCH.split("\n")
    texts = [dutch[0], "\n".join([dutch[0], english[1], "", dutch[1]])]
    first, second = corpus(texts, filters=[{"language": {"label_lines": True}}], dedup=["line"]).documents
    assert (first["line_languages"], second["line_languages"]) == (["nl"], ["en", "und", "nl"])
    assert [score > 0.9 for score in second["line_scores"]] == [True, False, True]
