"""The user's own files: finding them, telling data from what lies beside it, and identifying them by content.

An object store would identify a copy that was uploaded for a cluster by its ETag. The upload's manifest keeps the
originals' digests, so that a run has the same fingerprints there as on the machine that the files came from.
"""

from __future__ import annotations

import glob
import io
import json
import os
import re
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import IO, Any

from platformdirs import user_cache_path

from orchestrator.errors import InputError, StoppedError
from orchestrator.store.filesystem import Details, at_commit, first_contact, is_local, retry, scheme_of
from orchestrator.store.folder import Folder, checksum, checksum_of_stream, to_json
from orchestrator.store.listing import Listing
from orchestrator.store.remote import CHUNK_BYTES, RemoteFile, is_http, read_range

FILES, MANIFEST = "files", "upload.json"
_FORMAT = 1
_UPLOADED = re.compile(rf"(.*?/uploads/[0-9a-f]{{32}})/{FILES}/(.+)", re.DOTALL)


def describe(store: str, files: Mapping[str, tuple[int, str]]) -> tuple[Folder, dict[str, Any]]:
    """The folder for files with these sizes and digests by name, and the manifest to write there last."""
    entries = {name: {"size": size, "digest": digest} for name, (size, digest) in sorted(files.items())}
    return Folder(store) / f"uploads/{checksum(to_json(entries))}", {"format": _FORMAT, "files": entries}


def is_upload(url: str) -> bool:
    return _UPLOADED.fullmatch(url) is not None


def original_digest(url: str, size: int | None) -> str | None:
    """None for a file that is no upload, or no longer has the size that was uploaded."""
    match = _UPLOADED.fullmatch(url)
    try:
        entry = _entries(match[1]).get(match[2]) if match else None
    except FileNotFoundError:
        return None
    return entry["digest"] if entry and entry["size"] == size else None


@lru_cache(maxsize=32)
def _entries(folder: str) -> dict[str, Any]:
    manifest = Folder(folder).read_json(MANIFEST)
    if manifest is None:
        raise FileNotFoundError(folder)  # Raised, so that it is not cached.
    if manifest["format"] > _FORMAT:
        raise InputError(f"{folder} was uploaded by a later release: upgrade orchestrator")
    return manifest["files"]


# Smaller files are hashed faster than a cache entry of their own is looked up and kept.
_CACHE_HASHES_FROM_BYTES = 8 << 20
# A file system's clock ticks coarsely: a file this fresh may change again under the same time stamp.
_SETTLED_AFTER_SECONDS = 2


@dataclass(frozen=True)
class InputFile:
    url: str
    size: int
    digest: str
    """A hash of the content, or an object's ETag."""
    name: str = field(default="", compare=False)
    """Its name within a folder or a glob, only where that reaches the step's result. It then enters the fingerprint."""

    @retry
    def is_unchanged(self) -> bool:
        """Whether the file at `url` still has this content."""
        try:
            if is_local(self.url):
                return _still_matches(self, _stamp(Path(self.url)))
            if is_http(self.url):
                return _identify_on_server(self.url, wait=True) == self
            details = Listing(self.url).details()
            return details is not None and _identify(self.url, details) == self
        except FileNotFoundError:
            return False


def open_input(url: str, *, wait: bool = False) -> IO[bytes]:
    """Opens a file for reading. It can seek wherever the server allows that, and reads ride out outages.

    Opening fails within seconds when there is no answer. Pass `wait` where the address is known to be right.
    """
    if is_local(url):
        return open(url, "rb")
    file = RemoteFile(url)
    file.connect(wait)
    return io.BufferedReader(file, CHUNK_BYTES)


def find_files(
    pattern: str, key: str | None = None, *, without: Collection[str] = (), hashed: bool = True
) -> list[InputFile]:
    """The files that a file name, folder, glob or URL stands for, in sorted order. Hidden files are left out.

    `key` is the config key to blame when there are none. The files and folders in `without` are left out too, unless
    the pattern itself names them or starts inside them. Unless `hashed`, nothing is read and digests are empty.
    """
    try:
        if is_http(pattern) and not hashed:
            with RemoteFile(pattern, request_bytes=1) as remote:
                remote.connect(wait=False)
                files = [InputFile(pattern, remote.size or 0, "")]
        elif not hashed:
            files = [InputFile(url, found.get("size", 0), "") for url, found in _matches(pattern, without).items()]
        elif is_http(pattern):
            files = [_identify_on_server(pattern, wait=False)]
        else:
            matches = _matches(pattern, without)
            local = is_local(pattern)
            files = _identify_all(pattern, matches) if local else [_identify(url, matches[url]) for url in matches]
    except FileNotFoundError as error:
        if is_local(pattern):
            raise InputError(f"{error.filename} cannot be read: it is a broken link, or has just gone", key) from error
        files = []
    except StoppedError:
        raise
    except InputError as error:
        raise InputError(str(error), key) from error
    except Exception as error:  # Each fsspec back end raises its own client's errors.
        place = getattr(error, "filename", None) or pattern
        raise InputError(f"{place} cannot be read: {getattr(error, 'strerror', None) or error}", key) from error
    if not files:
        raise InputError(f"no file matches {pattern}", key)
    return sorted(files, key=lambda file: file.url)


def local_size(pattern: str, without: Collection[str] = ()) -> int:
    """The bytes that `find_files` would have to hash for a local pattern."""
    return sum(details.get("size", 0) for details in _matches(pattern, without).values())


def _matches(pattern: str, without: Collection[str]) -> dict[str, Details]:
    skipped = {place.rstrip("/") for place in without if not f"{pattern}/".startswith(f"{place.rstrip('/')}/")}
    with first_contact(f"{pattern} cannot be read"):
        listing = Listing(at_commit(pattern))
        listing.root().details()
    matches = listing.glob(skip=lambda found: found.url in skipped)
    if matches and scheme_of(pattern) == "hf":  # A gated data set shows its files to all, and its README too.
        with first_contact(f"{pattern} cannot be read"):
            read_range(max(matches, key=lambda url: matches[url]["size"]), 0, 1)
    return matches


def _identify_all(pattern: str, urls: Collection[str]) -> list[InputFile]:
    """The hashes of a pattern's small files are cached together, so that a resume does not read them all again."""
    entry, known = user_cache_path("orchestrator") / "hashes" / checksum(os.fsencode(pattern)), {}
    with suppress(OSError, ValueError):
        known = json.loads(entry.read_bytes())
    files, settled = [], {}
    for url in urls:
        status, stamp = os.stat(url), checksum(os.fsencode(_stamp(Path(url))))
        files.append(InputFile(url, status.st_size, known[stamp]) if stamp in known else _identify_on_disk(Path(url)))
        if time.time() - status.st_ctime > _SETTLED_AFTER_SECONDS:
            settled[stamp] = files[-1].digest
    if len(settled) > 1 and settled != known:
        with suppress(OSError):
            Folder(str(entry.parent)).write(entry.name, json.dumps(settled).encode())
    return files


def _identify_on_disk(path: Path) -> InputFile:
    size = path.stat().st_size
    return InputFile(str(path), size, original_digest(str(path), size) or _content_hash(path))


def _stamp(path: Path) -> str:
    status = path.stat()
    return f"{path}\0{status.st_ino}\0{status.st_size}\0{status.st_mtime_ns}\0{status.st_ctime_ns}"


@lru_cache(maxsize=64)
def _still_matches(file: InputFile, stamp: str) -> bool:
    """`stamp` keys the cache, so that a worker hashes a huge file once and not after each of its pieces."""
    return _identify_on_disk(Path(file.url)) == file


def _content_hash(path: Path) -> str:
    status, stamp = path.stat(), _stamp(path)
    entry = user_cache_path("orchestrator") / "hashes" / checksum(os.fsencode(stamp))
    cacheable = status.st_size >= _CACHE_HASHES_FROM_BYTES and time.time() - status.st_ctime > _SETTLED_AFTER_SECONDS
    if cacheable:
        with suppress(OSError):
            if len(digest := entry.read_text()) == len(entry.name):
                return digest
    with path.open("rb") as stream:
        digest = checksum_of_stream(stream)
    if cacheable:
        with suppress(OSError):
            entry.parent.mkdir(parents=True, exist_ok=True)
            entry.write_text(digest)
    return digest


def _identify_on_server(url: str, wait: bool) -> InputFile:
    with RemoteFile(url, request_bytes=1) as file:
        file.connect(wait)
        return _identify(url, {"ETag": file.etag, "size": file.size})


def _identify(url: str, details: dict[str, Any]) -> InputFile:
    tags = (details[name] for name in ("ETag", "etag", "blob_id") if details.get(name))
    tag = original_digest(url, details.get("size")) or next(tags, None)
    if tag and details.get("size") is not None:
        return InputFile(url, details["size"], str(tag).strip('"'))
    with RemoteFile(url) as file, io.BufferedReader(file, CHUNK_BYTES) as stream:
        digest = checksum_of_stream(stream)
        return InputFile(url, file.tell(), digest)


HELD_OUT = "a held-out split"
_STORED = "in a store"
_NOTE = r"(\.[a-z]{2}([-_][A-Za-z]{2})?)?(\.(?i:md|markdown|txt|rst|html?|rtf|pdf))?"
_SHARD = r"\d+-of-\d+(-\w+)?\.(arrow|parquet)"
_BY_NAME = {
    "hidden": r"(\.[^/]+|__MACOSX|__pycache__|CVS)(/.*)?|Thumbs\.db|[dD]esktop\.ini",
    "an editor's copy": r"~\$[^/]+|[^/]+~",
    "a README": rf"((?i:read_?me|leesmij|liesmich|lisez-?moi|leeme|leggimi)|README[-_][\w-]+){_NOTE}",
    "a licence": rf"((?i:licen[cs]e)|LICEN[CS]E[-_][\w.-]+|COPYING|COPYRIGHT|NOTICE){_NOTE}",
    "a project's notes": rf"(AUTHORS|CHANGELOG|CITATION|CONTRIBUTING){_NOTE}|CITATION\.(cff|bib)",
    "a config": r"[^/]+\.(?i:ya?ml)",
    "checksums": r"(?i:(md5|sha\d+|check)sums?(\.txt)?|[^/]+\.(md5|sha1|sha256|sha512|crc))",
    "a data set's metadata": r"(dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow|_(common_)?metadata",
    HELD_OUT: rf"(test|validation|valid|dev)(/data)?-{_SHARD}",
}
_RULES = {reason: re.compile(rf"(?:.*/)?(?:{pattern})", re.DOTALL) for reason, pattern in _BY_NAME.items()}
_HUB_REVISION = re.compile(r"^(hf://[^@]*)@(refs/\w+/)?[^/]+")
_STORE_MARK = re.compile(r"(.*/)?runs/[^/]+/lock\.json")
_STORE_PART = re.compile(r"(runs/[^/]+|[\w-]+/[0-9a-f]{20,32})/")
_OF_RECORDS = re.compile(r"\.(jsonl?|ndjson|[ct]sv|parquet|arrow|feather|warc|wet|arc)(\.\w+)?$", re.IGNORECASE)


@dataclass(frozen=True)
class FileSelection:
    files: list[InputFile]
    """A file whose documents are named after it has its `name`."""
    passed_over: dict[str, str]
    """The reason for each, by its name within the source."""

    def describe(self) -> str:
        """The files that were passed over, in one line."""
        by_reason: dict[str, list[str]] = {}
        for name, reason in self.passed_over.items():
            by_reason.setdefault(reason, []).append(name)
        parts = [
            f"{names[0]}{f' and {len(names) - 1:,} more' if names[1:] else ''} ({reason})"
            for reason, names in by_reason.items()
        ]
        return ", ".join(parts)


def why_not_data(name: str) -> str | None:
    """`name` is relative to a folder or an archive."""
    return next((reason for reason, rule in _RULES.items() if rule.fullmatch(name)), None)


def choose_files(
    pattern: str, found: Sequence[InputFile], in_use: Mapping[str, str] | None = None, with_held_out: bool = False
) -> FileSelection:
    """Chooses among the files that `pattern` has matched. Names alone decide, and a file that is named is always read.

    `in_use` has the paths and globs that the config needs for something else, by their keys.
    """
    root = pattern = _plain(pattern)
    by_url = {_plain(file.url): file for file in found}
    while root and not all(url.startswith(f"{root}/") for url in by_url):
        root = root.rpartition("/")[0]
    is_glob = root != pattern
    if list(by_url) == [pattern] or (is_glob and len(found) == 1 and not glob.has_magic(pattern)):
        return FileSelection(list(found), {})
    by_name = {url[len(root) :].removeprefix("/"): file for url, file in by_url.items()}

    passed_over = _in_programs_folders(by_name)
    for key, place in (in_use or {}).items():
        if not _covers(place := _plain(place), pattern):
            covered = (name for name in by_name if _covers(place, f"{root}/{name}"))
            passed_over |= dict.fromkeys(covered, f"used by {key}")
    by_rule = {name: reason for name in by_name if name not in passed_over and (reason := why_not_data(name))}
    by_rule = {name: reason for name, reason in by_rule.items() if not (with_held_out and reason == HELD_OUT)}
    # A glob such as `*.yaml` or `**/README.md` asks for just those. Uploaded for a cluster, it has become a folder.
    may_ask = is_glob or any(is_upload(file.url) for file in found[:1])
    if not (may_ask and len(by_rule) + len(passed_over) == len(by_name) and len(set(by_rule.values())) == 1):
        passed_over = by_rule | passed_over

    chosen = {name: file for name, file in by_name.items() if name not in passed_over}
    # A name enters the fingerprint, so a file has one only where it may end up in the ids.
    is_lone = is_glob and len(chosen) == 1
    files = [file if is_lone or _OF_RECORDS.search(name) else replace(file, name=name) for name, file in chosen.items()]
    return FileSelection(files, passed_over)


def _plain(url: str) -> str:
    """Files on the hub are found at a commit, whichever revision the pattern names."""
    return _HUB_REVISION.sub(r"\1", url).rstrip("/")


def _in_programs_folders(names: Collection[str]) -> dict[str, str]:
    """Stores and virtual environments, which are known by a file in them."""
    folders = {mark[1] or "": _STORED for name in names if (mark := _STORE_MARK.fullmatch(name))}
    folders |= {name.removesuffix("pyvenv.cfg"): "in a virtual environment" for name in names if "/pyvenv.cfg" in name}
    found = {name: why for folder, why in folders.items() if folder for name in names if name.startswith(folder)}
    if "" in folders:  # The source's folder is itself a store.
        found |= {name: _STORED for name in names if _STORE_PART.match(name)}
    if "manifest.json" in names and any(fnmatchcase(name, "documents/*.parquet") for name in names):
        found |= {name: "beside a corpus's documents" for name in names if not name.startswith("documents/")}
    return found


def _covers(place: str, url: str) -> bool:
    """Whether a path or a glob stands for `url`, or for a folder that holds it."""
    if f"{url}/".startswith(f"{place}/"):
        return True
    if not glob.has_magic(place):
        return False
    if "**" in place:
        return fnmatchcase(url, place.replace("**/", "*"))
    parts, wanted = PurePosixPath(url).parts, PurePosixPath(place).parts
    return len(parts) >= len(wanted) and all(map(fnmatchcase, parts, wanted))
