import os
import signal
from contextlib import nullcontext, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import extraction
from orchestrator.corpus.sources import wikitext
from orchestrator.corpus.sources.main_text import extract_fast
from orchestrator.corpus.sources.records import Drop
from orchestrator.corpus.sources.sandbox import Sandbox
from tests.corpus.sources.helpers import extract_bytes, page, response, sentence
from tests.support.shared import shared_data

each_extractor = pytest.mark.parametrize("extractor", ["fast", "precise"])
STORY = [f"{sentence(number)} Nobody in the village had seen the water so high before." for number in range(4)]


@each_extractor
def test_the_article_is_kept_and_what_surrounds_it_is_not(extractor):
    paragraphs = "".join(f"<p>{text.replace('river', '<a href=/r>river</a>')}</p>" for text in STORY)
    html = f"""<html><head><title>Site</title><script>var a = "</head><body>";</script></head>
    <body class="has-sidebar"><ul><li><a href="/">Home</a><li><a href="/news">News</a></ul>
    <article>{paragraphs}<div class="share-buttons">Share this story with your friends.</div></article>
    <div id="comments"><p>{"I have an opinion about this bridge, and here it is. " * 30}</p></div>
    <footer><p>All rights are reserved by the publisher of this fine and entirely made-up newspaper.</p></footer>"""
    assert extract_bytes(html.encode(), {"extractor": extractor}).texts == ["\n".join(STORY)]


def test_the_comments_of_a_forum_are_its_content():
    posts = f"<p>{STORY[0]}</p>" + "".join(f"<div class=comment><p>{text}</p></div>" for text in STORY[1:])
    assert extract_fast(f"<div>{posts}</div>") == STORY[0]
    assert extract_fast(f"<div itemtype=http://schema.org/DiscussionForumPosting>{posts}</div>") == "\n".join(STORY)


def test_an_application_is_read_as_without_scripts_but_not_for_a_mere_notice():
    assert extract_fast(f"<div id=app></div><noscript><p>{'<p>'.join(STORY)}</noscript>") == "\n".join(STORY)
    assert extract_fast("<div id=app></div><noscript>This page works only with JavaScript.</noscript>") == ""


def test_a_page_without_an_article_keeps_its_short_entries():
    entries = [f"Oak stool number {number}, in stock." for number in range(40)]
    listed = "".join(f"<div>{entry}</div>" for entry in entries)
    assert extract_fast(f"<div><p>{STORY[0]}</p></div><div>{listed}</div>").split("\n") == [STORY[0], *entries]


@each_extractor
def test_text_after_a_premature_end_tag_is_kept(extractor):
    html = f"<html><body><div></div></body></html><article><p>{'</p><p>'.join(STORY)}</p></article>"
    assert extract_bytes(html.encode(), {"extractor": extractor}).texts == ["\n".join(STORY)]


@each_extractor
@pytest.mark.parametrize(
    "ruby",
    [
        "<ruby>漁師<rt>りょうし</rt></ruby>",
        "<ruby><rb>漁師</rb><rp>（</rp><rt>りょうし</rt><rp>）</rp></ruby>",
        "<ruby>漁<rt>りょう</rt>師<rt>し</rt><rtc>fisher</rtc></ruby>",
        "<RUBY><rb>漁<rt>りょう<rb>師<rt>し</RUBY>",
    ],
)
def test_readings_above_words_are_left_out(extractor, ruby):
    text = "港の{}は毎朝早く船を出して、昼までに戻ってきます。村の子どもたちは桟橋でその帰りを待っています。"
    html = f"<html><meta charset=utf-8><body><article><p>{text.format(ruby)}</p><p>{STORY[0]}</p></article></html>"
    assert extract_bytes(html.encode(), {"extractor": extractor}).texts == [f"{text.format('漁師')}\n{STORY[0]}"]


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("Il a {{formatnum:3100}} âmes, à {{unité|620|m}} d'ici.", "Il a 3100 âmes, à 620 m d'ici."),
        ("Sur {{Unité|12|km|2}}, le {{date|4|mai|1890}}.", "Sur 12 km², le 4 mai 1890."),
        ("It is {{convert|3|to|5|km|mi|0}} long, {{cvt|6|ft|2|in|m}} deep.", "It is 3 to 5 km long, 6 ft 2 in deep."),
        ("Or {{lang|de|''[[Burg|Burgen]]''}}, {{nowrap|1=a = {{frac|1|2}}}}.", "Or Burgen, a = 1/2."),
        ("Het dorp is oud. Het telt {{inwoners|Ee}} zielen. Er is een kerk.", "Het dorp is oud. Er is een kerk."),
        ("Il est né. Il meurt à l'{{âge|1|2}}. {{Nom|Jean}} le suit. Fin.", "Il est né. Fin."),
        ("村は古い。人口は{{人口|村}}人である。寺がある。", "村は古い。寺がある。"),
        ("The area is <math>r^2</math> here. It grows.", "It grows."),
        ("Ely ({{IPAc-en|i|l|i}}; old) is a city.", "Ely is a city."),
        (
            "It is old{{odd|a}}, and {{sfn|Ott|2001}}small.{{odd}} {{odd}} It has a mill.",
            "It is old, and small. It has a mill.",
        ),
        ("{{Infobox\n|a=1\n}}寺は{{ruby|古|ふる}}く<ruby>静<rt>しず</rt></ruby>かだ。", "寺は古く静かだ。"),
    ],
)
def test_a_template_leaves_its_value_or_takes_its_sentence_along(source, text):
    assert wikitext.extract(source) == text


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.sampled_from(list(wikitext._TEMPLATES)), st.lists(st.sampled_from(["", "1", "to", "m", "e=2", "{{x}}"])))
def test_no_arguments_break_a_template(name, arguments):
    text = wikitext.extract(f"First. Then {{{{{'|'.join([name, *arguments])}}}}} came. Last.")
    assert text.startswith("First.") and text.endswith("Last.") and not {*text} & {*"{}|\ufffc"}


def test_code_keeps_its_lines_and_comments():
    code = 'if a:\n    b()  <span class="comment"># why</span>'
    assert extract_bytes(page(f"{STORY[0]}</p><pre>{code}</pre><p>{STORY[1]}")).texts == [
        f"{STORY[0]}\nif a:\n    b()  # why\n{STORY[1]}"
    ]


@each_extractor
@pytest.mark.parametrize(
    "html",
    ["<div>" * 90_000, "<b>x" * 500, "<table>" + "<tr><td>1</td></tr>" * 200_000, "word " * 2_000_000],
    ids=["very-deep", "deep", "rows", "bytes"],
)
def test_caps_decide(extractor, html):
    result = extract_bytes(response(html.encode()) + response(page(STORY[0])), {"extractor": extractor})
    assert (result.texts, result.dropped) == ([STORY[0]], {"too_large": 1})


@each_extractor
def test_an_absurd_column_span(extractor):
    table = f'</p><table><tr><td colspan="9007199254740991">{STORY[1]}</td></tr><tr><td>a</td><td>b</td></tr></table>'
    assert STORY[0] in extract_bytes(page(STORY[0] + table), {"extractor": extractor}).texts[0]


@pytest.mark.parametrize(
    ("html", "text"),
    [
        (
            "<P TITLE='a>b'>1 < 2 &amp &lt;&notin;&#x41;&#150;&bogus;&nbsp; x<!-- <p>no --> é😀.",
            "1 < 2 & <∉A–&bogus; x é😀.",
        ),
        ("<ul><li>One<li>Two<br>lines</ul><table><tr><td>a<td>b<tr><td>c</table>", "One\nTwo\nlines\na b\nc"),
        ("<p>Seen.<script>'</p><p>'</SCRIPT><p style='color:red; display : none'>Not.<svg/><p hidden>No.", "Seen."),
    ],
)
def test_markup_is_read_as_a_browser_reads_it(html, text):
    assert extract_fast(html) == text


MARKUP = "< </ > /> <p <td <tr <table <ul <a <pre <br <nav <script <!-- --> href= class=ad & &# 9 ' word é \xff"


@settings(max_examples=2000)
@given(
    st.lists(st.sampled_from([*MARKUP.split(), " ", "<td>", "</td>", "<br>", "<b>", "<td>x"]), max_size=40),
    st.booleans(),
)
def test_no_markup_breaks_the_fast_extractor(parts, is_utf8):
    with suppress(UnicodeError) if not is_utf8 else nullcontext():
        assert "\0" not in extract_fast("".join(parts).encode("utf-8" if is_utf8 else "latin-1"))


@pytest.fixture
def sandbox():
    sandbox = Sandbox("tests.corpus.sources.misbehaving:extract", cpu_seconds=0.2)
    yield sandbox
    sandbox.close()


@pytest.mark.parametrize(
    ("page", "reason"), [("crash", "extraction_failed"), ("hang", "timeout"), ("grow", "extraction_failed")]
)
def test_a_page_that_breaks_the_extractor_costs_only_itself(sandbox, page, reason):
    with pytest.raises(Drop) as drop:
        sandbox(page)
    assert drop.value.reason == reason
    assert sandbox("fine").isdigit()


def test_a_child_that_is_killed_from_outside_costs_no_page(sandbox):
    child = sandbox("fine")
    os.kill(int(child), signal.SIGKILL)
    assert sandbox("fine") != child


def test_an_extractor_that_cannot_start_is_not_blamed_on_pages():
    with pytest.raises(RuntimeError, match="does not start"):
        Sandbox("no_such_module:extract")("fine")


@pytest.mark.slow
def test_fast_meets_its_f1_on_the_held_out_hosts():
    outcomes = [
        (gold, extraction.text_of(extraction.CONTENDERS["fast"], html))
        for gold, html in extraction.pages(shared_data("web"))
        if extraction.half_of(gold) == "held-out"
    ]
    precise = [0.922, 0.950, 0.825]
    assert all(ours >= theirs - 0.01 for ours, theirs in zip(extraction.scores(outcomes), precise, strict=True))
