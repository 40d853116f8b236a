"""gcsfs, with errors that say what they are, and without retries of its own where `retry` has to decide."""

from __future__ import annotations

import errno
import logging
import re
from typing import Any

from gcsfs.core import GCSFileSystem
from gcsfs.retry import HttpError

logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # It logs a traceback for each error that it raises.


class GoogleStorage(GCSFileSystem):
    @classmethod
    def _get_kwargs_from_urls(cls, url: str) -> dict[str, Any]:
        return {}  # Or else a name that ends in `#1` would stand for a version of another.

    async def _request(self, method: str, path: str, *arguments: Any, **keywords: Any) -> Any:
        # A later page of a listing or a chunk of an upload is worth retrying by itself. The last chunk publishes.
        chunk = re.search(r"-(\d+)/(\d+)", (keywords.get("headers") or {}).get("Content-Range", ""))
        is_part = keywords.get("pageToken") or (chunk and int(chunk[1]) + 1 < int(chunk[2]))
        request = GCSFileSystem._request if is_part else GCSFileSystem._request.__wrapped__
        try:
            return await request(self, method, path, *arguments, **keywords)
        except HttpError as error:
            error.status_code = error.code
            raise
        except (OSError, ValueError) as error:
            for start, number in {"Forbidden": errno.EACCES, "Bad Request": errno.EINVAL}.items():
                if str(error).startswith(start):
                    raise OSError(number, f"{start}: {str(error).partition(chr(10))[2]:.300}") from None
            raise
