"""adlfs, for any name that a blob can have, and without retries of its own where `retry` has to decide."""

from __future__ import annotations

import os
import re
from typing import Any

from adlfs import AzureBlobFileSystem

# The SDK sends a larger file in blocks, each of which is worth retrying by itself.
_LARGEST_PUT_BYTES = 64 << 20
_RETRIES_OF_A_BLOCK = 6
_ADDRESS = re.compile(r"(?:az|abfss?)://(?:([^/@]+)@[^/]*|[^/]*\.dfs\.core\.windows\.net)")


class AzureStorage(AzureBlobFileSystem):
    protocol = ("az", "abfs", "abfss")

    def __init__(self, account_name: str | None = None, **options: Any) -> None:
        try:
            super().__init__(account_name, max_concurrency=8, **options)
        except ValueError:  # Its message may quote the connection string.
            raise ValueError(
                "it needs a valid AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT_NAME and credentials"
            ) from None
        if account_name and (found := self.service_client.account_name) not in (None, account_name):
            raise ValueError(f"AZURE_STORAGE_CONNECTION_STRING is for another account, {found}")
        policy = self.service_client._config.retry_policy
        policy.total_retries, policy.initial_backoff, policy.increment_base = 0, 0, 2

    @classmethod
    def _get_kwargs_from_urls(cls, url: str) -> dict[str, Any]:
        if re.search(r"[?&]sig=", url):  # It would become part of the name of every blob.
            raise ValueError("a SAS token belongs in AZURE_STORAGE_SAS_TOKEN, not in the address")
        return super()._get_kwargs_from_urls(url)

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        """adlfs parses a path as a URL, and so loses what follows a `#`."""
        if isinstance(path, list):
            return [cls._strip_protocol(one) for one in path]
        if address := _ADDRESS.match(path):
            path = (address[1] or "") + path[address.end() :]
        return re.sub(r"^(az|abfss?)://", "", path).lstrip("/")

    def pipe_file(self, path: str, value: bytes | bytearray, **options: Any) -> Any:
        return super().pipe_file(path, bytes(value), **options, **_retries(len(value)))

    def put_file(self, lpath: str, rpath: str, **options: Any) -> Any:
        return super().put_file(lpath, rpath, **options, **_retries(os.path.getsize(lpath)))


def _retries(size: int) -> dict[str, int]:
    names = ("retry_total", "retry_connect", "retry_read", "retry_status")
    return dict.fromkeys(names, _RETRIES_OF_A_BLOCK) if size > _LARGEST_PUT_BYTES else {}
