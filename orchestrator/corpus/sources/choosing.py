"""Which files of a folder, a glob or an archive are data, and which only lie beside it. Names alone decide."""

from __future__ import annotations

import glob
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from orchestrator.store.inputs import InputFile, is_upload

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
    """Chooses among the files that `pattern` has matched. It opens nothing, and a file that is named is always read.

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
