"""Writes WARC 1.1 as crawlers do, with each record in a gzip member of its own."""

from __future__ import annotations

import base64
import hashlib
import time
import uuid
from collections.abc import Mapping
from functools import cache

from isal import isal_zlib

from orchestrator.steps.process import release_of

HTTP_RESPONSE = "application/http; msgtype=response"


@cache
def software_version() -> str:
    return release_of("pretrain-orchestrator")


def digest(data: bytes) -> str:
    return "sha1:" + base64.b32encode(hashlib.sha1(data, usedforsecurity=False).digest()).decode()


class Archive:
    """One file, built in memory."""

    def __init__(self, description: Mapping[str, str]) -> None:
        self.data, self.records = bytearray(), -1  # The record that describes the file does not count.
        fields = {"software": f"orchestrator/{software_version()}", "format": "WARC File Format 1.1", **description}
        self.add({"WARC-Type": "warcinfo", "Content-Type": "application/warc-fields"}, _lines(fields))

    def add(self, headers: Mapping[str, str], block: bytes) -> None:
        fields = {
            "WARC-Type": headers["WARC-Type"],
            "WARC-Record-ID": f"<urn:uuid:{uuid.uuid4()}>",
            "WARC-Date": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            **headers,
            "WARC-Block-Digest": digest(block),
            "Content-Length": str(len(block)),
        }
        self.data += isal_zlib.compress(b"".join([b"WARC/1.1\r\n", _lines(fields), b"\r\n", block, b"\r\n\r\n"]), 1, 31)
        self.records += 1


def _lines(fields: Mapping[str, str]) -> bytes:
    return "".join(f"{name}: {value}\r\n" for name, value in fields.items()).encode()
