"""Lists folders and expands globs."""

from __future__ import annotations

import fnmatch
import glob
import itertools
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from orchestrator.store.filesystem import Details, connect, is_local, retry
from orchestrator.store.s3 import S3Path, is_s3

_CLUTTER = ("__MACOSX", "lost+found")


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER


@dataclass(frozen=True)
class Listing:
    """fsspec's `find` and `glob`, like the standard library's, take a listing that failed for an empty folder.

    Here a failure is retried or raised, so that no file is ever left out unnoticed.
    """

    url: str

    def __truediv__(self, name: str) -> Listing:
        return Listing(f"{self.url.removesuffix('/')}/{name}")

    @retry
    def details(self) -> Details | None:
        """None when nothing is there. fsspec's own `exists` says so in an outage too."""
        if is_s3(self.url):
            return S3Path(self.url).details()
        filesystem, path = connect(self.url)
        try:
            return filesystem.info(path)
        except (FileNotFoundError, NotADirectoryError):
            if is_local(self.url) and os.path.islink(path):
                return {"type": "file"}  # A broken link, whose reader will say so.
            return None

    def is_file(self) -> bool:
        return (self.details() or {}).get("type") == "file"

    @retry
    def has_appeared(self) -> bool:
        """As `is_file`, where we have looked before. NFS remembers that a name was missing, but reads a folder anew."""
        if not is_local(self.url):
            return self.is_file()
        folder, name = os.path.split(connect(self.url)[1])
        try:
            return name in os.listdir(folder)
        except FileNotFoundError:
            return False

    @retry
    def entries(self) -> dict[str, Details]:
        """What lies directly in this folder, by name. Links are followed."""
        if is_s3(self.url):
            return dict(S3Path(self.url).entries("/"))
        filesystem, root = connect(self.url)
        try:
            found = _by_name(filesystem.ls(root, detail=True), root)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        for name in [name for name, details in found.items() if details.get("islink") and is_local(self.url)]:
            found[name] = (self / name).details() or found[name]
            if os.path.commonpath([target := os.path.realpath(f"{root}/{name}"), os.path.realpath(root)]) == target:
                del found[name]  # A link to a folder above it would be followed for ever.
        return found

    def files(self, skip: Callable[[Listing], bool] = lambda listing: False) -> dict[str, Details]:
        """All files in this folder and below it, by relative name, but for the files and folders to `skip`."""
        if is_s3(self.url):
            return {name: details for name, details in S3Path(self.url).entries("") if not self._skips(name, skip)}
        found: dict[str, Details] = {}
        for name, details in self.entries().items():
            if skip(self / name):
                continue
            if details["type"] == "directory":
                found |= {f"{name}/{inner}": file for inner, file in (self / name).files(skip).items()}
            elif details["type"] == "file":
                found[name] = details
        return found

    def glob(self, skip: Callable[[Listing], bool]) -> dict[str, Details]:
        """The files that this URL matches, and those in the folders that it matches, by URL.

        As in a shell, a wildcard matches no hidden name. A part that exists as it is written is no pattern.
        """

        def passed_over(listing: Listing) -> bool:
            return is_hidden(listing.url.rpartition("/")[2]) or skip(listing)

        def expand(place: Listing, parts: list[str], details: Details | None) -> dict[str, Details]:
            if details is None or skip(place) or (parts and details["type"] != "directory"):
                return {}
            if not parts and details["type"] == "directory":
                return {(place / name).url: file for name, file in place.files(passed_over).items()}
            if not parts:
                return {place.url: details}
            part, *rest = parts
            if part == "**" and not rest:
                return expand(place, [], details)
            if not glob.has_magic(part):
                return expand(place / part, rest, (place / part).details())
            entries = place.entries()
            if part in entries:
                return expand(place / part, rest, entries[part])
            found = expand(place, rest, details) if part == "**" else {}
            for name in fnmatch.filter(entries, part):
                if not is_hidden(name) or part.startswith("."):
                    found |= expand(place / name, parts if part == "**" else rest, entries[name])
            return found

        root = self.root()
        return expand(root, [part for part in self.url[len(root.url) :].split("/") if part], root.details())

    def holds_more_than(self, count: int) -> bool:
        """Looks no further than that, on a disk or in S3. Elsewhere it cannot tell, and says no."""
        found = _walk(self.url) if is_local(self.url) else S3Path(self.url).entries("") if is_s3(self.url) else ()
        return next(itertools.islice(found, count, None), None) is not None

    def root(self) -> Listing:
        """This URL up to its first part with a wildcard."""
        wildcard = re.search(r"[*?[]", self.url)
        folder = self.url[: self.url.rindex("/", 0, wildcard.start()) + 1] if wildcard else self.url
        return Listing(folder if folder == "/" or folder.endswith("://") else folder.rstrip("/"))

    def _skips(self, name: str, skip: Callable[[Listing], bool]) -> bool:
        parts = name.split("/")
        return any(skip(self / "/".join(parts[:end])) for end in range(1, len(parts) + 1))


def _walk(folder: str) -> Iterator[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            yield entry.path
            if entry.is_dir():
                yield from _walk(entry.path)


def _by_name(entries: list[Details], root: str) -> dict[str, Details]:
    named = {details["name"].strip("/").removeprefix(root.strip("/")).lstrip("/"): details for details in entries}
    return {name: details for name, details in named.items() if name}
