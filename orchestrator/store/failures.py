"""Tells a failure that may pass from a refusal, whichever client library raised it."""

from __future__ import annotations

import errno
import re
from collections.abc import Iterator, Mapping
from typing import Any

from orchestrator.errors import OrchestratorError

_FINAL = (OrchestratorError, FileNotFoundError, FileExistsError, NotADirectoryError, TypeError)
_UNSUPPORTED = (501, 505)
# S3 and its imitators give these a status below 500. The last three mean that a body was damaged on its way.
_PASSING_CODES = (
    "SlowDown",
    "Throttling",
    "RequestLimitExceeded",
    "RequestTimeout",
    "OperationAborted",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "BadDigest",
    "XAmzContentSHA256Mismatch",
)


class HttpError(OSError):
    """A web server's answer that is no success. `response` is of the `requests` library."""

    def __init__(self, response: Any, start_of_body: bytes) -> None:
        code = re.search(rb"<Code>(\w+)</Code>", start_of_body)
        self.response, self.reason_code = response, code[1].decode() if code else ""
        super().__init__(f"HTTP {response.status_code} {self.reason_code or response.reason}".strip())

    def __reduce__(self) -> tuple[Any, ...]:
        return OSError, self.args


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error, if a server has answered."""
    for cause in causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):  # botocore
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        status = getattr(response, "status_code", None) or getattr(cause, "status_code", None)
        if isinstance(status, int) and 300 <= status < 600:
            return status
    return None


def is_busy(error: BaseException) -> bool:
    """Whether a server has answered that it cannot serve just now. The address is right, then."""
    status = status_of(error) or 0
    if status in (408, 429) or (status >= 500 and status not in _UNSUPPORTED) or _code(error) in _PASSING_CODES:
        return True
    # CloudFront's rate limits, which Common Crawl has.
    return may_be_throttling(error) and _headers(error).get("server") == "CloudFront"


def may_be_throttling(error: BaseException) -> bool:
    """An object store names its reason for a 403. One without a reason may be from a gateway that limits rates."""
    return status_of(error) == 403 and _code(error) in ("", "403")


def may_pass(error: Exception, local: bool) -> bool:
    if local:  # NFS says this of a file that another machine has just replaced.
        return getattr(error, "errno", None) == errno.ESTALE
    if isinstance(error, _FINAL):
        return False
    if status_of(error):
        return is_busy(error) or may_be_throttling(error)
    refused = isinstance(error, PermissionError) or getattr(error, "errno", None) == errno.EINVAL
    return not refused and not re.search("Credential|Authentication|Refresh|Validation", type(error).__name__)


def as_refusal(error: Exception, url: str) -> Exception:
    """`error` as the standard library would raise it."""
    status = status_of(error)
    number = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 410: errno.ENOENT}.get(status or 0)
    if not number or isinstance(error, (PermissionError, *_FINAL)):
        return error
    reason = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0]
    if url.startswith("hf://") and number == errno.EACCES:
        reason = f"HTTP {status}. If it is gated, accept its terms on the hub. Set HF_TOKEN to a token that may read it"
    refusal = OSError(number, reason)
    refusal.__cause__ = error
    return refusal


def _code(error: BaseException) -> str | None:
    """The name that an object store gives its error. None from a client that does not tell."""
    for cause in causes(error):
        if isinstance(cause, HttpError):
            return cause.reason_code
        if isinstance(response := getattr(cause, "response", None), dict):
            return response.get("Error", {}).get("Code") or ""
    return None


def _headers(error: BaseException) -> Mapping[str, str]:
    response = next(cause.response for cause in causes(error) if hasattr(cause, "response"))
    return response["ResponseMetadata"].get("HTTPHeaders", {}) if isinstance(response, dict) else response.headers
