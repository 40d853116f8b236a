"""Long lists in the store, as trees of pages. Whoever holds one has only its top, and reads the pages that it needs."""

from __future__ import annotations

import json
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, islice
from typing import Any

from orchestrator.store.folder import Folder, StoredFile

PAGE = 256
"""The most entries in a page, or at the top of a list."""

Reference = dict[str, Any]
"""A file's `name` within its step, its `size` and its `checksum`. It survives moving the store."""


def store(output: Folder, name: str, data: bytes | bytearray) -> Reference:
    file = output.write(name, data)
    return {"name": name, "size": file.size, "checksum": file.checksum}


def locate(url: str, reference: Reference) -> StoredFile:
    return StoredFile(f"{url.rstrip('/')}/{reference['name']}", reference["size"], reference["checksum"])


def paged(entries: Iterable[Any], output: Folder, name: str) -> list[Any]:
    """The top of a list of JSON values: those themselves if they are few, or else references to pages of them."""
    remaining = iter(entries)
    page, following, top = list(islice(remaining, PAGE)), list(islice(remaining, PAGE)), list[Any]()
    if not following:
        return page
    while page:
        reference = store(output, f"{name}-{len(top)}.json", json.dumps(page).encode())
        top.append({"page": reference, "entries": sum(map(_count, page))})
        page, following = following, list(islice(remaining, PAGE))
    return paged(top, output, f"{name}-of")


def _is_page(entry: Any) -> bool:
    return isinstance(entry, dict) and "page" in entry


def _count(entry: Any) -> int:
    return entry["entries"] if _is_page(entry) else 1


@dataclass(frozen=True)
class Pages(Sequence[Any]):
    url: str
    """Of the step whose files the pages are."""
    top: list[Any]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        if not 0 <= index < len(self):
            raise IndexError(index)
        place = bisect_right(self._starts, index) - 1
        entry = self.top[place]
        return self._open(entry)[index - self._starts[place]] if _is_page(entry) else entry

    def __iter__(self) -> Iterator[Any]:
        for entry in self.top:
            yield from self._open(entry) if _is_page(entry) else [entry]

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(map(_count, self.top))]

    def _open(self, entry: dict[str, Any]) -> Pages:
        return _read_page(self.url, locate(self.url, entry["page"]))


@lru_cache(maxsize=16)
def _read_page(url: str, file: StoredFile) -> Pages:
    return Pages(url, json.loads(file.read()))


def spread(items: Sequence[Any], most: int) -> list[Any]:
    """Up to so many, from all over the list."""
    count = min(most, len(items))
    return [items[number * len(items) // count] for number in range(count)]
