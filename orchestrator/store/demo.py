"""`demo://` as a read-only file system, so that its files serve wherever a path does."""

from __future__ import annotations

import io
from typing import IO, Any

from fsspec import AbstractFileSystem

from orchestrator.demo import NAMES, content_of
from orchestrator.store.folder import checksum


class DemoFileSystem(AbstractFileSystem):
    protocol = "demo"

    def info(self, path: str, **options: Any) -> dict[str, Any]:
        if not (name := self._strip_protocol(path)):
            return {"name": name, "type": "directory", "size": 0}
        content = self._content(name)
        return {"name": name, "type": "file", "size": len(content), "etag": checksum(content)}

    def ls(self, path: str, detail: bool = True, **options: Any) -> list[Any]:
        names = [name for name in NAMES if self._strip_protocol(path) in ("", name)]
        return list(map(self.info, names)) if detail else names

    def _open(self, path: str, mode: str = "rb", **options: Any) -> IO[bytes]:
        if mode != "rb":
            raise PermissionError("demo:// cannot be written")
        return io.BytesIO(self._content(path))

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **options: Any) -> bytes:
        return self._content(self._strip_protocol(path))[start:end]

    def _content(self, name: str) -> bytes:
        if name not in NAMES:
            raise FileNotFoundError(name)
        return content_of(name)
