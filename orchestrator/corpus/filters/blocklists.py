"""The filters that drop pages by a list of addresses or words. Lists are held as hashes: UT1's have millions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from xxhash import xxh3_64_intdigest

from orchestrator.config.corpus import Files, Filter
from orchestrator.corpus.filters import Check
from orchestrator.corpus.inputs import read_entries

if TYPE_CHECKING:
    import numpy as np

    from orchestrator.corpus.document import Document
    from orchestrator.corpus.filtering import Context


_DEEPEST_PATH = 32


class UrlBlocklist(Filter):
    """Drops pages from listed domains, their subdomains and listed addresses."""

    lists: Files
    """Text files with one entry on each line, where `#` starts a comment."""

    def apply(self, document: Document, context: Context) -> Iterator[Check]:
        entry = listed_as(document.url, context.once(load_addresses, self.lists))
        yield Check("listed", not entry, entry)


def load_addresses(lists: list[str], context: Context) -> np.ndarray:
    import numpy as np

    # The last field, because a hosts file puts an IP address in front.
    entries = (entry.split("#")[0].split()[-1] for entry in read_entries(context.files(lists)))
    return np.sort(np.fromiter((xxh3_64_intdigest(_normal(entry).encode()) for entry in entries), np.uint64))


def listed_as(url: str | None, addresses: np.ndarray) -> str | None:
    """The entry that covers an address: its host, a domain above that, or the start of its path."""
    import numpy as np

    from orchestrator.corpus.words import are_among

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


class WordBlocklist(Filter):
    """Drops text that holds a listed word or phrase, in any case. A part of a longer word does not count."""

    lists: Files
    """Text files with one entry on each line, where `#` starts a comment."""

    def apply(self, document: Document, context: Context) -> Iterator[Check]:
        import numpy as np

        from orchestrator.corpus.words import BREAK, are_among, case_folding, folded_words, shingles

        words, starts, ends, _ = folded_words(document.text, case_folding(BREAK))
        for length, phrases in context.once(_load_phrases, self.lists).items():
            for start in np.flatnonzero(are_among(shingles(words, length), phrases)):
                yield Check("listed", False, document.text[starts[start] : ends[start + length - 1]])


def _load_phrases(lists: list[str], context: Context) -> dict[int, np.ndarray]:
    """The hashes of the phrases, by their number of words."""
    import numpy as np

    from orchestrator.corpus.words import BREAK, case_folding, folded_words, shingles

    phrases = defaultdict(list)
    for entry in read_entries(context.files(lists)):
        words = folded_words(entry, case_folding(BREAK))[0]
        if len(words):
            phrases[len(words)].append(shingles(words, len(words)))
    return {length: np.unique(np.concatenate(phrases[length])) for length in sorted(phrases)}
