"""Listings and uploads in S3, with each request retried on its own.

s3fs starts either over when one request fails, so that a long one may never end.
"""

from __future__ import annotations

import math
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from orchestrator.store.failures import status_of
from orchestrator.store.filesystem import Details, connect, in_parallel, retry, retry_for, scheme_of

_PART_BYTES = 50 << 20
_MOST_PARTS = 10_000

Content = bytes | bytearray | Path


def is_s3(url: str) -> bool:
    return scheme_of(url) in ("s3", "s3a") and not url.endswith("://")


@dataclass(frozen=True)
class S3Path:
    url: str

    @cached_property
    def key(self) -> str:
        filesystem, path = connect(self.url)
        return filesystem.split_path(path)[1].rstrip("/")

    @property
    def prefix(self) -> str:
        return f"{self.key}/" if self.key else ""

    def details(self) -> Details | None:
        if self.key:
            with suppress(FileNotFoundError):
                found = self._head()
                return {"type": "file", "size": found["ContentLength"], "ETag": found.get("ETag", "")}
        with suppress(FileNotFoundError):
            pages = self._pages(Delimiter="/", MaxKeys=1)
            if any(page.get("Contents") or page.get("CommonPrefixes") or not self.key for page in pages):
                return {"type": "directory", "size": 0}
        return None

    def entries(self, delimiter: str) -> Iterator[tuple[str, Details]]:
        """What lies in this folder, by name. Without a delimiter, all the files below it."""
        with suppress(FileNotFoundError):  # No such bucket.
            for page in self._pages(Delimiter=delimiter):
                for file in page.get("Contents", []):
                    if not file["Key"].endswith("/"):  # A folder's marker.
                        details = {"type": "file", "size": file["Size"], "ETag": file.get("ETag", "")}
                        yield file["Key"].removeprefix(self.prefix), details
                for folder in page.get("CommonPrefixes", []):
                    if name := folder["Prefix"].removeprefix(self.prefix).removesuffix("/"):
                        yield name, {"type": "directory", "size": 0}

    def put(self, content: Content, exclusive: bool, check_fence: Callable[[], None]) -> None:
        """The request that publishes the file is never sent again without a new look at the fence."""
        size = content.stat().st_size if isinstance(content, Path) else len(content)
        condition = {"IfNoneMatch": "*"} if exclusive else {}
        if size < 2 * _PART_BYTES:
            body = content.read_bytes() if isinstance(content, Path) else content
            self._request("put_object", Key=self.key, Body=body, **condition)
            return
        mark = {"upload": uuid.uuid4().hex}
        started = self._call("create_multipart_upload", Key=self.key, Metadata=mark)
        upload = {"Key": self.key, "UploadId": started["UploadId"]}
        length = max(_PART_BYTES, math.ceil(size / _MOST_PARTS))

        def send(number: int) -> dict[str, Any]:
            part = _part(content, (number - 1) * length, length)
            return {
                "PartNumber": number,
                "ETag": self._call("upload_part", PartNumber=number, Body=part, **upload)["ETag"],
            }

        try:
            parts = list(in_parallel(send, range(1, math.ceil(size / length) + 1)))
            self._complete(mark, check_fence, MultipartUpload={"Parts": parts}, **upload, **condition)
        except FileNotFoundError:
            raise ConnectionError("the server has dropped the upload") from None
        except BaseException:
            with retry_for(0), suppress(Exception):  # Or else `abort_uploads` will.
                self._call("abort_multipart_upload", **upload)
            raise

    def abort_uploads(self) -> None:
        """Frees the parts that a dead writer left in this folder, which S3 would bill for ever."""
        marker: dict[str, str] = {}
        with suppress(PermissionError, FileNotFoundError):  # Listing uploads is a permission of its own.
            while True:
                page = self._call("list_multipart_uploads", Prefix=self.prefix, **marker)
                for upload in page.get("Uploads", []):
                    with suppress(FileNotFoundError):
                        self._call("abort_multipart_upload", Key=upload["Key"], UploadId=upload["UploadId"])
                following = {name: page.get(f"Next{name}", "") for name in ("KeyMarker", "UploadIdMarker")}
                if not page.get("IsTruncated") or following == marker:
                    return
                marker = following

    @retry
    def _complete(self, mark: dict[str, str], check_fence: Callable[[], None], **parameters: Any) -> None:
        check_fence()
        try:
            self._request("complete_multipart_upload", **parameters)
        except OSError:
            with suppress(FileNotFoundError):  # An earlier try has gone through, if the file bears our mark.
                if mark["upload"] in self._head().get("Metadata", {}).values():
                    return
            raise

    @retry
    def _head(self) -> dict[str, Any]:
        try:
            return self._request("head_object", Key=self.key)
        except PermissionError:  # The answer to HEAD has no body, so we ask for the reason in another way.
            filesystem, path = connect(self.url)
            try:
                filesystem.cat_file(path, start=0, end=1)
            except OSError as error:
                if status_of(error) != 416:  # An empty file.
                    raise
            raise

    def _pages(self, **parameters: Any) -> Iterator[dict[str, Any]]:
        """A page may be short, or even empty, and still not be the last."""
        while True:
            yield (page := self._call("list_objects_v2", Prefix=self.prefix, **parameters))
            if not page.get("IsTruncated"):
                return
            parameters["ContinuationToken"] = page["NextContinuationToken"]

    @retry
    def _call(self, method: str, **parameters: Any) -> dict[str, Any]:
        return self._request(method, **parameters)

    def _request(self, method: str, **parameters: Any) -> dict[str, Any]:
        filesystem, path = connect(self.url)
        return filesystem.call_s3(method, Bucket=filesystem.split_path(path)[0], **parameters)


def _part(content: Content, start: int, length: int) -> bytes | bytearray:
    if not isinstance(content, Path):
        return content[start : start + length]
    with content.open("rb") as stream:
        stream.seek(start)
        return stream.read(length)
