"""Drops pages by their address. Lists are held as hashes, since UT1's have millions of entries."""

from __future__ import annotations

from collections.abc import Iterator
from urllib.parse import urlsplit

import numpy as np
from xxhash import xxh3_64_intdigest

from orchestrator.config.corpus import Blocklist
from orchestrator.corpus.document import Check, Document
from orchestrator.corpus.filtering import Context
from orchestrator.corpus.inputs import read_entries
from orchestrator.corpus.words import are_among

_DEEPEST_PATH = 32


def apply(document: Document, settings: Blocklist, context: Context) -> Iterator[Check]:
    entry = listed_as(document.url, context.once(load_addresses, settings.lists))
    yield Check("listed", not entry, entry)


def load_addresses(lists: list[str], context: Context) -> np.ndarray:
    # The last field, because a hosts file puts an IP address in front.
    entries = (entry.split("#")[0].split()[-1] for entry in read_entries(context.files(lists)))
    return np.sort(np.fromiter((xxh3_64_intdigest(_normal(entry).encode()) for entry in entries), np.uint64))


def listed_as(url: str | None, addresses: np.ndarray) -> str | None:
    """The entry that covers an address: its host, a domain above that, or the start of its path."""
    address = _normal(url or "")
    host, *folders = address.partition("?")[0].split("/", _DEEPEST_PATH)
    labels = host.split(".")[-_DEEPEST_PATH:]
    candidates = [".".join(labels[start:]) for start in range(len(labels))]
    candidates += ["/".join([host, *folders[: depth + 1]]) for depth in range(len(folders))] + [address]
    hashes = np.array([xxh3_64_intdigest(candidate.encode()) for candidate in candidates], np.uint64)
    listed = are_among(hashes, addresses)
    return candidates[listed.argmax()] if url and listed.any() else None


def _normal(address: str) -> str:
    host, rest = address.lower(), ""
    if not host.isascii() or any(mark in host for mark in "/:?"):
        try:
            parts = urlsplit(host if "://" in host else f"//{host}")
            rest = parts.path.rstrip("/") + (f"?{parts.query}" if parts.query else "")
            host = (parts.hostname or "").encode("idna").decode()
        except ValueError:
            return host
    return host.removeprefix("*").strip(".").removeprefix("www.") + rest
