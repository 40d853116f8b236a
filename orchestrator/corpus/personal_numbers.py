"""Finds numbers that point to a person. Each pattern starts at a boundary and is bounded, so none is quadratic."""

from __future__ import annotations

import ipaddress
import re

_PHONE = re.compile(
    r"""(?=[+(0-9])(?<![A-Za-z0-9_+/=-])(?<![0-9][.,])(?:
        \+[1-9][0-9]{0,2}(?:[ .-]?\([0-9]{1,4}\))?(?:[ ./-]?[0-9]){6,12}      # international
        | (?:1[ .-])?(?:\([2-9][0-9]{2}\)[ ]?|[2-9][0-9]{2}[.-])[0-9]{3}[ .-][0-9]{4}  # North American
        | (?<![0-9][ ])(?:\(0[1-9][0-9]{0,3}\)|0[1-9][0-9]{0,3})  # national, with the trunk prefix 0
          [ ./-]{0,3}[0-9]{2,8}(?:[ .-][0-9]{2,5}){0,3}
    )(?![A-Za-z0-9_%]|[.,:-][0-9])""",
    re.VERBOSE,
)
_DATE = re.compile(r"\d\d[./-]\d\d[./-](?:19|20)\d\d\b")

_GAP = r"[ \u00a0\u202f-]"
_IBAN = re.compile(rf"(?<![A-Za-z0-9])[A-Za-z]{{2}}[0-9]{{2}}(?:{_GAP}?[A-Za-z0-9]){{11,30}}(?![A-Za-z0-9])")
_GROUP = re.compile(r"[A-Za-z0-9]+")
_MD5 = re.compile(r"[0-9a-f]{32}|[0-9A-F]{32}")
_CARD = re.compile(
    rf"""(?=[2-6])(?<![A-Za-z0-9_/=+])(?<![0-9][.,])(?<![0-9]{{4}}{_GAP})(?:
        (?=4|5[1-5]|2[3-6]|22[2-9]|27[0-2]|35|6[0245])[0-9]{{4}}({_GAP}?)[0-9]{{4}}\1[0-9]{{4}}\1[0-9]{{4}}
        | 3[47][0-9]{{2}}({_GAP}?)[0-9]{{6}}\2[0-9]{{5}}  # American Express
    )(?![A-Za-z0-9_]|[.,][0-9]|{_GAP}[0-9]{{4}})""",
    re.VERBOSE,
)

_IP = re.compile(
    r"(?<![A-Za-z0-9_])(?<![0-9]\.)"
    r"(?:[0-9]{1,3}(?:\.[0-9]{1,3}){3}|[23][0-9a-fA-F]{3}(?::[0-9a-fA-F]{0,4}){1,6}:[0-9a-fA-F]{1,4})"
    r"(?![A-Za-z0-9_]|\.[0-9])"
)
# Sections and versions are numbered like this in any language, and only one address in 4,600 is.
_SMALL_PARTS = re.compile(r"(?:[12]?[0-9]|30)(?:\.(?:[12]?[0-9]|30)){3}")
_NUMBERING = re.compile(r"(?:§|\b(?:vers\w{2,5}|wersj\w|верси\w|v\.)|版本|バージョン|버전):?\s?$", re.IGNORECASE)
_NETWORK = re.compile(r"(?<![A-Za-z])(?:ip(?:v4)?|dns|ping|ssh)(?![A-Za-z])|://[0-9]|\.[0-9]+:[0-9]{2}", re.IGNORECASE)


def replace_phone_numbers(text: str, replacement: str) -> str:
    def replace(match: re.Match[str]) -> str:
        is_phone = 9 <= sum(map(str.isdigit, match[0])) <= 15 and not _DATE.match(match[0])
        return replacement if is_phone else match[0]

    return _PHONE.sub(replace, text)


def replace_ibans(text: str, replacement: str) -> str:
    parts, done, start = [], 0, 0
    while match := _IBAN.search(text, start):
        # The match may run on into the next words, so the checksum says where the number ends.
        ends = [group.end() for group in _GROUP.finditer(text, *match.span())]
        start = ends[0]
        if end := next((end for end in reversed(ends) if _is_iban(text[match.start() : end])), None):
            parts += [text[done : match.start()], replacement]
            done = start = end
    return "".join([*parts, text[done:]])


def _is_iban(written: str) -> bool:
    number = "".join(_GROUP.findall(written))
    if len(number) < 15 or sum(map(str.isdigit, number)) < 10 or _MD5.fullmatch(number):
        return False
    if not (number.isupper() or number.islower()):
        return False
    return int("".join(str(int(character, 36)) for character in number[4:] + number[:4])) % 97 == 1


def replace_cards(text: str, replacement: str) -> str:
    return _CARD.sub(lambda match: replacement if _passes_luhn(match[0]) else match[0], text)


def _passes_luhn(written: str) -> bool:
    digits = [int(character) for character in reversed(written) if character.isdigit()]
    return (sum(digits[0::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])) % 10 == 0


def replace_ip_addresses(line: str, replacement: str) -> str:
    """A number such as 4.2.1.3 counts as an address only in a line that is about addresses."""
    found = {match.start(): match[0] for match in _IP.finditer(line) if _is_public(match[0])}
    found = {at: number for at, number in found.items() if not _NUMBERING.search(line, max(at - 12, 0), at)}
    if not found or (all(map(_SMALL_PARTS.fullmatch, found.values())) and not _NETWORK.search(line)):
        return line
    return _IP.sub(lambda match: replacement if match.start() in found else match[0], line)


def _is_public(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_global
    except ValueError:
        return False
