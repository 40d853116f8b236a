"""The prose of a wiki page, and what its common templates print.

A formula, or a template whose text is not known, leaves a gap. The sentence or the brackets round a gap go too.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

import mwparserfromhell
import regex
from mwparserfromhell.nodes import ExternalLink, Heading, HTMLEntity, Tag, Template, Text, Wikilink
from mwparserfromhell.wikicode import Wikicode

from orchestrator.corpus.sources.html import RUBY_NOTES

Arguments = list[str]
Named = dict[str, str]

_NOTE = re.compile(
    r"(v?cite|citation needed|citeer|sfn|harv|efn|refn|ref\b|référence|refnec|note|flagicon|anchor|ancre).*"
    r"|要出典|来源请求|r|rp|cn|fact|clarify|bron\?|,"
)
_SIGNS = {"nbsp": " ", "ndash": "–", "mdash": "—", "mdashb": "—", "snd": " – ", "spaced ndash": " – ", "·": " · "}
_SIGNS |= {"'": "'", "'s": "'s", "=": "=", "!": "|", "e": "e", "er": "er", "re": "re", "1er": "1er", "1re": "1re"}
_RANGES = {"to", "and", "or", "by", "x", "×", "-", "–"}
_UNITS = {"C": "°C", "F": "°F", "km2": "km²", "m2": "m²", "m3": "m³", "sqmi": "sq mi", "sqft": "sq ft"}
_POWERS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def printed(name: str, arguments: Arguments, named: Named) -> str | None:
    """The text that stands for a template, which is empty for a note, or None if that is not known."""
    function, colon, value = name.partition(":")
    name = function.strip().lower().replace("_", " ")
    if colon and name == "formatnum":
        return value.strip()
    if name in _SIGNS:
        return _SIGNS[name]
    # A dated template with no text of its own is a remark for editors.
    if _NOTE.fullmatch(name) or (not arguments and "date" in named):
        return ""
    show = _TEMPLATES.get("nowrap" if name.startswith("lang-") else name)
    return show(arguments, named) if show and arguments else None


def _conversion(arguments: Arguments, named: Named) -> str | None:
    """The value or the range as it was given, without its conversion."""
    end = 1
    while end + 1 < len(arguments) and arguments[end] in _RANGES:
        end += 2
    # Two units make one value, as in 6 ft 2 in.
    if end + 2 < len(arguments) and arguments[end + 1].isdigit() and arguments[end + 2].isalpha():
        end += 2
    if end == len(arguments):
        return None
    return " ".join([*arguments[:end], _UNITS.get(arguments[end], arguments[end])])


def _quantity(arguments: Arguments, named: Named) -> str:
    """A number, and then units, each of which an exponent may follow."""
    text = arguments[0] + "".join(f" {word} {named[word]}" for word in ("à", "et", "ou", "–", "×") if word in named)
    if "e" in named:
        text += f" × 10{named['e'].translate(_POWERS)}"
    for unit in filter(None, [*arguments[1:], named.get("u") or named.get("ul")]):
        text += unit.translate(_POWERS) if re.fullmatch(r"-?\d", unit) else f" {unit}"
    return text


def _value(arguments: Arguments, named: Named) -> str:
    return _quantity([" ± ".join(arguments[:2])], named)


def _fraction(arguments: Arguments, named: Named) -> str:
    *whole, numerator, denominator = arguments if len(arguments) > 1 else ["1", *arguments]
    return " ".join([*whole, f"{numerator}/{denominator}"])


def _date(arguments: Arguments, named: Named) -> str:
    parts = arguments[:3] if re.fullmatch(r"\d{0,2}|1er|[^\d\s]+", arguments[0]) else arguments[:1]
    return ("/" if all(map(str.isdigit, parts)) else " ").join(filter(None, parts))


def _first(arguments: Arguments, named: Named) -> str | None:
    return next(filter(None, arguments), None)


_TEMPLATES: dict[str, Callable[[Arguments, Named], str | None]] = {
    **dict.fromkeys(("convert", "cvt", "convertir", "converter"), _conversion),
    **dict.fromkeys(("unité", "nombre", "nb", "nau", "unidad", "esd"), _quantity),
    **dict.fromkeys(("frac", "sfrac", "fraction", "bruch"), _fraction),
    **dict.fromkeys(("date", "date-", "date de naissance", "date de décès"), _date),
    **dict.fromkeys(("nowrap", "nobr", "nobreak", "nts", "small", "smaller", "sc", "smallcaps", "em", "var"), _first),
    **dict.fromkeys(("abbr", "abréviation", "ill", "lien", "flag", "nihongo", "japonais", "ruby", "読み仮名"), _first),
    **dict.fromkeys(("ipa", "math", "mvar", "quote", "citation", "angbr", "仮リンク", "link-en"), _first),
    **dict.fromkeys(("lang", "langue", "langx"), lambda arguments, _: _first(arguments[1:], {})),
    **dict.fromkeys(("transl", "transliteration", "script"), lambda arguments, _: arguments[-1]),
    "val": _value,
    "chem": lambda arguments, _: "".join(arguments),
    "as of": lambda arguments, named: f"{'as' if named.get('lc') else 'As'} of {arguments[0]}",
}


_NOT_PROSE = {
    "ref",
    "references",
    "table",
    "gallery",
    "timeline",
    "imagemap",
    "score",
    "graph",
    "mapframe",
    *RUBY_NOTES,
}
_FORMULAS = {"math", "chem", "ce"}
# The name of a namespace differs by language, but a title in prose has a space after its colon.
_NAMESPACED = re.compile(r"[^:]{1,30}:(\S|.*\.\w{3,4}$)|(?i:category|file|image):")
_LEFTOVERS = re.compile(r"__[A-Z_]+__|'{2,5}| ?\([ ,;]*\)")

_GAP = "\ufffc"
_STOP = r"""\p{Sentence_Terminal}[\p{Pe}\p{Pf}"']*"""
# A footnote clings to a word or a mark, and a hatnote comes before a whole sentence.
_FOOTNOTE = regex.compile(rf"""(?<=[\p{{Cased}}\p{{Pe}}.,;!?"”»]){_GAP}++(?![\p{{L}}\p{{N}}])""")
_HATNOTE = regex.compile(rf"(?<=(?:^|{_STOP})\s?){_GAP}[\s{_GAP}]*+(?=\p{{Lu}})")
_BRACKETS_WITH_GAP = re.compile(rf" ?[(（](?=[^()（）]*{_GAP})[^()（）]*[)）]")
_SENTENCE_START = regex.compile(rf"(?<={_STOP}\s)(?<!\b\p{{Lu}}\.\s)(?!\p{{Ll}})|(?<=[。！？][」』”]?)(?![」』”])")


def extract(wikitext: str) -> str:
    text = _LEFTOVERS.sub("", _text(mwparserfromhell.parse(wikitext, skip_style_tags=True)))
    lines = (_without_gaps(" ".join(line.split())) for line in text.split("\n"))
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip()


def _without_gaps(line: str) -> str:
    if _GAP not in line:
        return line
    line = _BRACKETS_WITH_GAP.sub("", _HATNOTE.sub("", _FOOTNOTE.sub("", line)))
    return "".join(sentence for sentence in _SENTENCE_START.split(line) if _GAP not in sentence).strip()


def _text(code: Wikicode) -> str:
    return "".join(_prose(code))


def _prose(code: Wikicode) -> Iterator[str]:
    for node in code.nodes:
        if isinstance(node, Text):
            yield node.value
        elif isinstance(node, HTMLEntity):
            yield node.normalize()
        elif isinstance(node, Template):
            yield _expanded(node)
        elif isinstance(node, Wikilink):
            # A link to another project, such as [[wikt:word|word]], is prose; a file's caption is not.
            title = str(node.title).strip()
            if not _NAMESPACED.match(title) or (title[0].islower() and node.text and "." not in title):
                yield from _prose(node.text or node.title)
        elif isinstance(node, Heading | ExternalLink) and node.title:
            yield from _prose(node.title)
        elif isinstance(node, Tag) and (name := str(node.tag).lower()) in _FORMULAS:
            yield _GAP
        elif isinstance(node, Tag) and name not in _NOT_PROSE:
            yield from ["\n"] if name == "br" else _prose(node.contents) if node.contents else []


def _expanded(template: Template) -> str:
    values = {str(parameter.name).strip(): _text(parameter.value).strip() for parameter in template.params}
    arguments = [value for name, value in values.items() if name.isdigit()]
    if (text := printed(_text(template.name), arguments, values)) is not None:
        return text
    # One that is spread over lines is a box, and no part of a sentence.
    return "" if "\n" in template else _GAP
