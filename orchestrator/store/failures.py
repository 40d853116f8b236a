"""Tells a failure that may pass from a refusal, whichever client library raised it."""

from __future__ import annotations

import errno
import re
from collections.abc import Iterator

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
        status = getattr(response, "status_code", None)
        if isinstance(status, int) and status >= 300:
            return status
    return None


def is_busy(error: BaseException) -> bool:
    """Whether a server has answered that it cannot serve just now. The address is right, then."""
    status = status_of(error) or 0
    return status in (408, 429) or (status >= 500 and status not in _UNSUPPORTED) or _s3_code(error) in _PASSING_CODES


def may_pass(error: Exception, local: bool) -> bool:
    if local:  # NFS says this of a file that another machine has just replaced.
        return getattr(error, "errno", None) == errno.ESTALE
    if isinstance(error, _FINAL):
        return False
    if status := status_of(error):
        # S3 names its reason for a refusal. A 403 without one is from a gateway in front of it, which throttles so.
        return is_busy(error) or (status == 403 and _s3_code(error) in ("", "403"))
    refused = isinstance(error, PermissionError) or getattr(error, "errno", None) == errno.EINVAL
    return not refused and not re.search("Credentials|ParamValidation", type(error).__name__)


def _s3_code(error: BaseException) -> str | None:
    responses = (getattr(cause, "response", None) for cause in causes(error))
    return next((found.get("Error", {}).get("Code") or "" for found in responses if isinstance(found, dict)), None)
