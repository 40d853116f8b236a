"""Replaces e-mail addresses, phone numbers and public IP addresses. Names and street addresses stay."""

from __future__ import annotations

import ipaddress
import re

from orchestrator.config.edits import MaskPersonalData
from orchestrator.corpus.context import Context
from orchestrator.corpus.document import Document
from orchestrator.corpus.patterns import EMAIL, replace_phone_numbers

_IP = re.compile(
    r"(?<![A-Za-z0-9_])(?<![0-9]\.)"
    r"(?:[0-9]{1,3}(?:\.[0-9]{1,3}){3}|[23][0-9a-fA-F]{3}(?::[0-9a-fA-F]{0,4}){1,6}:[0-9a-fA-F]{1,4})"
    r"(?![A-Za-z0-9_]|\.[0-9])"
)
# Most lines hold nothing to mask, and this finds the others far faster than the patterns would.
_SUSPECT = re.compile(r"[0-9][0-9 ()./:a-fA-F-]{5}[0-9 ()./:a-fA-F-]*[0-9a-fA-F]")


def apply(document: Document, settings: MaskPersonalData, context: Context) -> None:
    document.text = mask(document.text, settings)


def mask(text: str, settings: MaskPersonalData) -> str:
    return "\n".join(_mask_line(line, settings) for line in text.split("\n"))


def _mask_line(line: str, settings: MaskPersonalData) -> str:
    email, phone, ip = settings.email, settings.phone, settings.ip
    if email is not None and "@" in line:
        line = EMAIL.sub(lambda _: email, line)
    if not _SUSPECT.search(line):
        return line
    if ip is not None:
        line = _IP.sub(lambda match: ip if _is_public(match[0]) else match[0], line)
    return line if phone is None else replace_phone_numbers(line, phone)


def _is_public(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_global
    except ValueError:
        return False
