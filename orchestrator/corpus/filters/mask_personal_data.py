"""Replaces e-mail addresses, phone numbers, public IP addresses, IBANs and card numbers. Names and streets stay."""

from __future__ import annotations

import re

from orchestrator.config.corpus import MaskPersonalData
from orchestrator.corpus.document import Document
from orchestrator.corpus.filtering import Context
from orchestrator.corpus.personal_numbers import (
    replace_cards,
    replace_ibans,
    replace_ip_addresses,
    replace_phone_numbers,
)
from orchestrator.corpus.words import EMAIL

# Most lines hold nothing to mask, and this finds the others far faster than the patterns would.
_SUSPECT = re.compile(r"[0-9][0-9 \u00a0\u202f()./:a-fA-F-]{5,}[0-9a-fA-F]")


def apply(document: Document, settings: MaskPersonalData, context: Context) -> None:
    document.text = mask(document.text, settings)


def mask(text: str, settings: MaskPersonalData) -> str:
    return "\n".join(_mask_line(line, settings) for line in text.split("\n"))


def _mask_line(line: str, settings: MaskPersonalData) -> str:
    if (email := settings.email) is not None and "@" in line:
        line = EMAIL.sub(lambda _: email, line)
    if _SUSPECT.search(line):
        # Numbers with a checksum go first, since a part of one can look like a phone number.
        for replace, replacement in (
            (replace_ibans, settings.iban),
            (replace_cards, settings.card),
            (replace_ip_addresses, settings.ip),
            (replace_phone_numbers, settings.phone),
        ):
            line = line if replacement is None else replace(line, replacement)
    return line
