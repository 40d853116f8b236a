import gzip

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.errors import InputError
from tests.corpus.helpers import DUTCH, ENGLISH, cleaner, edited, real_texts, rule_that_drops, write_jsonl


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("Mail jan.de-vries+x@mail.example.nl.", "Mail <email>."),
        ("请联系li@example.cn获取", "请联系<email>获取"),
        ("Bel +31 (0)20 123 4567 of 06-12345678.", "Bel <phone> of <phone>."),
        ("Call (212) 555-0142, 1-800-555-0199 or 01 23 45 67 89", "Call <phone>, <phone> or <phone>"),
        ("From 93.184.216.34:80, 1.1.1.1 and 2606:4700::1111.", "From <ip>:80, <ip> and <ip>."),
        ("Het IP-adres is 4.2.1.3.", "Het IP-adres is <ip>."),
        ("Op NL91 ABNA 0417 1643 00 EN NL91ABNA0417164300 t.n.v. Jan", "Op <iban> EN <iban> t.n.v. Jan"),
        ("BE68 5390 0754 7034 DE89 3704 0044 0532 0130 00", "<iban> <iban>"),
        ("fr14\u00a02004\u00a01010\u00a00505\u00a00001\u00a03m02\u00a0606, merci", "<iban>, merci"),
        ("账号GB82WEST12345698765432。", "账号<iban>。"),
        (
            "Card 4111 1111 1111 1111 12/27, 5555555555554444 or 3782-822463-10005.",
            "Card <card> 12/27, <card> or <card>.",
        ),
    ],
)
def test_personal_data_is_masked(text, masked):
    assert edited(text, "mask_personal_data") == masked


@pytest.mark.parametrize(
    "text",
    [
        "On 01.02.2024 10:30 and 2024-02-01 it cost 1 000 000 000 or 1,234,567,890 in 1990-2000.",
        "ISBN 978-0-306-40615-7, version 1.2.3.4.5, at 127.0.0.1, 192.168.1.1 and 999.1.1.1, pi 3.0141592653",
        "Ask @user about std::vector at 12:30:45, a +3.5% rise",
        "Zie paragraaf 4.2.1.3 en 4.2.1.4, Abschnitt 12.1.10.2, § 45.2.1.3, 第3.1.2.1节 and version 2.6.32.5.",
        "Order GB83WEST12345698765432 or 4111 1111 1111 1112, in the years 2001 2002 2003 2005",
    ],
)
def test_what_only_looks_like_personal_data_stays(text):
    assert edited(text, "mask_personal_data") == text


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.from_regex(r"([A-Z]{4}[0-9]{10}|[0-9]{12,26})", fullmatch=True), st.sampled_from(["", " "]))
def test_every_iban_with_a_valid_checksum_is_masked_whole(account, gap):
    digits = "".join(str(int(character, 36)) for character in f"{account}NL00")
    number = f"NL{98 - int(digits) % 97:02d}{account}"
    written = gap.join(number[start : start + 4] for start in range(0, len(number), 4))
    assert edited(f"Naar {written} graag.", "mask_personal_data") == "Naar <iban> graag."


def test_masks_can_be_chosen_or_left_out():
    assert edited("a@b.nl 1.1.1.1", {"mask_personal_data": {"email": r"\1", "ip": None}}) == r"\1 1.1.1.1"


def test_the_sample_of_rejects_is_masked_too(corpus):
    built = corpus([ENGLISH, "{ ask jan@example.nl about it."], filters=["c4", "mask_personal_data"])
    (reject,) = built.rejects("c4_quality.drop_code")
    assert reject["text"] == reject["value"] == "{ ask <email> about it."


def test_unicode_is_repaired_and_good_typography_is_left():
    assert edited("CafÃ© &amp; cre\u0300me\x07 ﬁn\r\n“好，”", "fix_unicode") == "Café & crème fin\n“好，”"


def test_tweets():
    tweet = "@mario Bellissimooo!!! #BuonaScuola il 12/03/2015 alle 9:30, 20% di 5€ e 7: http://t.co/x1 👍🏽 perché?"
    assert edited(tweet, "normalize_tweets") == (
        "<user> bellissimoo ! ! ! <hashtag> buona scuola </hashtag> il <date> alle <time> <percent> di <money> "
        "e <number> <url> 👍🏽 perché ?"
    )
    assert rule_that_drops("...", "normalize_tweets") == "normalize_tweets.nothing_left"


def test_arabic():
    text = "مَرْحَبـــاً @ali، انظر https://example.org/a أو a@example.org"
    assert edited(text, "normalize_arabic") == "مرحبا [مستخدم]، انظر [رابط] أو [بريد]"


LIST = "# Spam\n\nSpam.example\n0.0.0.0 ads.example # hosts\nhttps://www.good.example/bad/\nbücher.example\n"


@pytest.mark.parametrize(
    "saved",
    [
        LIST.encode(),
        LIST.replace("\n", " \r\n").encode("utf-8-sig"),
        LIST.encode("utf-16"),
        LIST.encode("cp1252"),
        gzip.compress(LIST.encode(), mtime=0),
    ],
    ids=["plain", "windows", "utf-16", "cp1252", "gzip"],
)
def test_a_url_blocklist_however_it_was_saved(tmp_path, saved):
    (tmp_path / "list").write_bytes(saved)
    clean = cleaner({"url_blocklist": {"lists": str(tmp_path / "list")}})
    blocked = [
        "http://spam.example",
        "https://me@a.b.SPAM.example.:8080/x?y",
        "http://ads.example/",
        "http://good.example/bad/page",
    ]
    blocked += ["http://xn--bcher-kva.example/"]
    allowed = [
        None,
        "http://notspam.example/",
        "http://good.example/badge",
        "http://a.example/spam.example",
        "http://[",
    ]
    assert [url for url in blocked + allowed if clean(ENGLISH, url)[1]] == blocked


def test_a_word_blocklist_matches_whole_words_and_phrases(tmp_path):
    (tmp_path / "list").write_text("ass\nGrey Water\n赌博\n")
    clean = cleaner({"word_blocklist": {"lists": str(tmp_path / "list")}})
    found = [
        failure and failure.value for _, failure in map(clean, ["An ASS!", ENGLISH, "网上赌博网站", "A grey class"])
    ]
    assert found == ["ASS", "grey water", "赌博", None]


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"PK\x03\x04" + bytes(range(256)) * 4, "is not a text file"), (b"# None\n", "has no entries")],
    ids=["zip", "empty"],
)
def test_a_useless_list_is_refused(tmp_path, content, cause):
    (tmp_path / "list").write_bytes(content)
    with pytest.raises(InputError, match=f"list: it {cause}") as raised:
        cleaner({"url_blocklist": {"lists": str(tmp_path / "list")}})(ENGLISH)
    assert raised.value.key == "corpus.filters.0.url_blocklist.lists.0"


@pytest.fixture
def own_filter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return (tmp_path / "mine.py").write_text


def test_a_python_filter_keeps_edits_and_drops(own_filter, corpus):
    own_filter(
        "def keep(document, longest):\n"
        "    if document.language == 'nl':\n"
        "        return '../is Dutch'\n"
        "    document.text = document.text.upper()\n"
        "    return len(document.text) <= longest\n"
    )
    built = corpus([DUTCH, ENGLISH, "hi"], filters=[{"python": {"function": "mine:keep", "arguments": {"longest": 9}}}])
    assert built.texts == ["HI"]
    assert built.stats["dropped"] == {"python._is_Dutch": 1, "python.keep": 1}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def keep(document):\n    return 1 / 0", "mine.py: line 2: keep failed on document 1: ZeroDivisionError"),
        ("def keep(document): pass", "return True, False or a reason, not None"),
        ("def keeps(document): pass", "did you mean 'keeps'"),
        ("def keep(document):\n    document.text += chr(0xD800)\n    return True", "surrogates not allowed"),
        ("def keep(:", "cannot be imported: SyntaxError"),
    ],
)
def test_a_faulty_python_filter_is_an_input_error(own_filter, source, message):
    own_filter(source)
    with pytest.raises(InputError, match=message):
        cleaner({"python": "mine:keep"})(ENGLISH)


@pytest.mark.slow
def test_the_classifier_finds_trusted_text_in_the_sources_and_resamples_by_pareto(tmp_path, corpus):
    abstracts, wire = real_texts("en-biomedical", 500), real_texts("en-news-reuters", 600)
    trusted = corpus(abstracts[:400]).url
    raw = wire + abstracts[400:]
    scored = corpus(raw, filters=[{"quality_classifier": {"trusted": trusted, "pareto": None}}]).documents
    scores = [document["quality_score"] for document in scored]
    assert sum(score < 0.2 for score in scores[:600]) > 570
    assert sum(score > 0.5 for score in scores[600:]) > 70
    files = write_jsonl(tmp_path / "trusted.jsonl", abstracts[:400])
    kept = corpus(raw, filters=[{"quality_classifier": {"trusted": files, "pareto": 2}}]).documents
    chances = [(2 - score) ** -2 for score in scores]
    assert abs(len(kept) - sum(chances)) < 3 * sum(chance * (1 - chance) for chance in chances) ** 0.5
    assert sum(int(document["url"]) >= 600 for document in kept) > 50


def test_the_classifier_keeps_the_chosen_share_of_what_reaches_it(tmp_path, corpus):
    abstracts, wire = real_texts("en-biomedical", 500), real_texts("en-news-reuters", 900)
    classifier = {"trusted": write_jsonl(tmp_path / "trusted.jsonl", abstracts[:400]), "keep_share": 0.25}
    built = corpus(wire + abstracts[400:], filters=["gopher_quality", {"quality_classifier": classifier}])
    kept, dropped = len(built.documents), built.stats["dropped"]["quality_classifier.keep_share"]
    assert kept + dropped < 800 and kept / (kept + dropped) == pytest.approx(0.25, abs=0.01)
    reaching = corpus(abstracts[400:], filters=["gopher_quality"]).texts
    assert len(set(reaching) & set(built.texts)) >= 0.95 * len(reaching) > 40


@pytest.mark.parametrize(
    ("texts", "message"), [([ENGLISH], "needs 20 documents"), ([], "found 0"), ([{"body": "a"}], "no field 'text'")]
)
def test_trusted_text_that_cannot_train_a_classifier(tmp_path, corpus, texts, message):
    with pytest.raises(InputError, match=message):
        corpus([ENGLISH], filters=[{"quality_classifier": {"trusted": write_jsonl(tmp_path / "t.jsonl", texts)}}])


def test_unicode_repair_of_a_long_text_loses_nothing():
    assert edited("naÃ¯ve\r\n" * 900 + "x" * 5000, "fix_unicode") == "naïve\n" * 900 + "x" * 5000
