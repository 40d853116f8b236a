"""What the common templates of running text print. A dump names its templates, and does not expand them."""

from __future__ import annotations

import re
from collections.abc import Callable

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
