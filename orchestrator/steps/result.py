"""A finished step: a folder whose manifest, written last, lists every file with its checksum."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from orchestrator.errors import DamagedError, InputError
from orchestrator.store.folder import Folder, StoredFile

MANIFEST = "manifest.json"
MANIFEST_FORMAT = 1


def check_format(url: str, found: Any, newest: int) -> None:
    """Refuses a stored file from a later release, which this one would misread."""
    if not isinstance(found, int) or found > newest:
        raise InputError(f"{url} has format {found}, and this release reads up to {newest}: upgrade orchestrator")


def describe_files(files: Mapping[str, StoredFile]) -> dict[str, Any]:
    """Files as a manifest lists them: by relative name, so that a store can be moved."""
    return {name: {"size": files[name].size, "checksum": files[name].checksum} for name in sorted(files)}


def locate_files(folder: Folder, described: Mapping[str, Any]) -> dict[str, StoredFile]:
    return {
        name: StoredFile(folder.url_of(name), entry["size"], entry["checksum"]) for name, entry in described.items()
    }


@dataclass(frozen=True)
class Result:
    url: str
    manifest: dict[str, Any]

    @classmethod
    def open(cls, url: str) -> Result | None:
        """The result at `url`, or None while it is unfinished."""
        try:
            manifest = Folder(url).read_json(MANIFEST)
        except DamagedError as error:
            raise DamagedError(f"{error}. Remove that file, and the step is built again") from None
        if manifest is None:
            return None
        check_format(f"{url}/{MANIFEST}", manifest.get("format"), MANIFEST_FORMAT)
        return cls(url, manifest)

    @property
    def summary(self) -> dict[str, Any]:
        return self.manifest["summary"]

    @cached_property
    def files(self) -> dict[str, StoredFile]:
        return locate_files(Folder(self.url), self.manifest["files"])

    def files_under(self, prefix: str) -> list[StoredFile]:
        """The files whose names start with `prefix`, in the order of their names."""
        return [self.files[name] for name in sorted(self.files) if name.startswith(prefix)]
