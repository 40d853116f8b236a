"""The filters that rewrite text: Unicode repair, masking of personal data, and normalisation of tweets and Arabic."""

from __future__ import annotations

import ipaddress
import re
from typing import TYPE_CHECKING, Literal

import regex

from orchestrator.config.corpus import Filter

if TYPE_CHECKING:
    from orchestrator.corpus.document import Document
    from orchestrator.corpus.filtering import Context


# Some repairs take quadratic time, so they get short stretches, which end at a space or a line break where possible.
_STRETCH = re.compile(r".{1,2000}(?:[ \n]|\Z)|.{2000}", re.DOTALL)


class FixUnicode(Filter):
    """Repairs mojibake, HTML entities, ligatures and line breaks with ftfy, and removes control characters."""

    normal_form: Literal["NFC", "NFKC"] | None = "NFC"
    """The Unicode normal form of the result."""

    def apply(self, document: Document, context: Context) -> None:
        import ftfy

        # Curly quotes and full-width punctuation are how many languages are rightly written.
        repairs = ftfy.TextFixerConfig(
            uncurl_quotes=False, fix_character_width=False, normalization=self.normal_form, explain=False
        )
        document.text = "".join(ftfy.fix_text(stretch, repairs) for stretch in _STRETCH.findall(document.text))


# Most lines hold nothing to mask, and this finds the others far faster than the patterns would.
_SUSPECT = re.compile(r"[0-9][0-9 \u00a0\u202f()./:a-fA-F-]{5,}[0-9a-fA-F]")


class MaskPersonalData(Filter):
    """Replaces e-mail addresses, phone numbers, public IP addresses, IBANs and card numbers. Names and streets stay."""

    email: str | None = "<email>"
    """What stands in for an e-mail address. `null` leaves them."""
    phone: str | None = "<phone>"
    """What stands in for a phone number."""
    ip: str | None = "<ip>"
    """What stands in for a public IP address."""
    iban: str | None = "<iban>"
    """What stands in for an international bank account number with a valid checksum."""
    card: str | None = "<card>"
    """What stands in for a payment card's number with a valid checksum."""

    def apply(self, document: Document, context: Context) -> None:
        document.text = self.redact(document.text)

    def redact(self, text: str) -> str:
        return "\n".join(map(self._mask_line, text.split("\n")))

    def _mask_line(self, line: str) -> str:
        if (email := self.email) is not None and "@" in line:
            from orchestrator.corpus import words

            line = words.EMAIL.sub(lambda _: email, line)
        if _SUSPECT.search(line):
            # Numbers with a checksum go first, since a part of one can look like a phone number.
            for replace, replacement in (
                (replace_ibans, self.iban),
                (replace_cards, self.card),
                (replace_ip_addresses, self.ip),
                (replace_phone_numbers, self.phone),
            ):
                line = line if replacement is None else replace(line, replacement)
        return line


# Each pattern starts at a boundary and is bounded, so none takes quadratic time.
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


_NUMBER = r"(?<![\w.,])\d++(?:[.,]\d++)*+"
_QUANTITIES = {
    "date": regex.compile(r"\b(?:\d{1,2}[/.-]\d{1,2}[/.-]\d{2,4}|\d{4}-\d\d-\d\d)\b"),
    "time": regex.compile(r"\b(?:[01]?\d|2[0-3]):[0-5]\d(?::[0-5]\d)?\b"),
    "percent": regex.compile(rf"{_NUMBER} ?%"),
    "money": regex.compile(rf"\p{{Sc}} ?{_NUMBER}|{_NUMBER} ?\p{{Sc}}"),
    "number": regex.compile(r"\b\d++(?:[.,]\d++)*+\b"),
}
_HASHTAG = regex.compile(r"(?<![\w&])#(\w+)")
_HASHTAG_WORD = regex.compile(r"\p{Lu}+(?![\p{Ll}\p{M}])|\p{Lu}?[\p{Ll}\p{Lo}\p{M}]+|\p{Lu}|\d+")
_KEPT = regex.compile(
    r"</?[a-z]+>|[\p{L}\p{N}][\p{L}\p{M}\p{N}]*|[!?]|(?=\p{Extended_Pictographic}|\p{Regional_Indicator})\X"
)
_STRETCHED = regex.compile(r"(\p{L})\1{2,}")


class NormalizeTweets(Filter):
    """Lower-cases, and puts tags for addresses, users, numbers and hashtags, as AlBERTo did (Polignano et al. 2019)."""

    def apply(self, document: Document, context: Context) -> None:
        document.text = "\n".join(filter(None, map(_normalize_tweet, document.text.split("\n"))))


def _normalize_tweet(line: str) -> str:
    from orchestrator.corpus.words import EMAIL, MENTION, URL

    line = MENTION.sub(" <user> ", EMAIL.sub(" <email> ", URL.sub(" <url> ", line)))
    line = replace_phone_numbers(line, " <phone> ")
    for tag, pattern in _QUANTITIES.items():
        line = pattern.sub(f" <{tag}> ", line)
    line = _HASHTAG.sub(lambda tag: f" <hashtag> {' '.join(_HASHTAG_WORD.findall(tag[1]))} </hashtag> ", line)
    return _STRETCHED.sub(r"\1\1", " ".join(_KEPT.findall(line.lower())))


_DIACRITICS_AND_TATWEEL = re.compile("[\u064b-\u0652\u0640]")


class NormalizeArabic(Filter):
    """Strips diacritics and tatweel, and puts placeholders for addresses and users.

    It follows AraBERT (Antoun et al. 2020), whose Farasa segmentation is left out.
    """

    def apply(self, document: Document, context: Context) -> None:
        from orchestrator.corpus.words import EMAIL, MENTION, URL

        text = _DIACRITICS_AND_TATWEEL.sub("", document.text)
        for pattern, placeholder in ((URL, "[رابط]"), (EMAIL, "[بريد]"), (MENTION, "[مستخدم]")):
            text = pattern.sub(placeholder, text)
        document.text = text
