"""Opens a path or URL as an fsspec file system, and retries requests to it."""

from __future__ import annotations

import functools
import logging
import os
import pkgutil
import random
import re
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import TYPE_CHECKING, Any, TypeVar, cast

from orchestrator.errors import InputError, OrchestratorError, StoppedError, require_extra
from orchestrator.store.failures import as_refusal, is_busy, may_be_throttling, may_pass

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem


_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+)://")
# An AWS secret may hold slashes. A port number tells a host from a user's name.
_PASSWORD = re.compile(r"(://)(?:[^/\s:@]+:(?!\d+[/?#])[^\s@]*@|[^/\s@]+@)(?:[^/\s@]*@)*")
# Here a lone word before the `@` is a container, a model or a user, where elsewhere it may be a token.
_NAME_BEFORE_HOST = re.compile(
    r"(?<![a-z0-9+.-])(?:az|abfss?|wasbs?|hf|s?ftp|ssh|smb|hdfs)://[^/\s:@]+@$", re.IGNORECASE
)
_CONNECTION_STRING = re.compile(r"\b((?:AccountKey|SharedAccessSignature)=)[^;\s\"']+", re.IGNORECASE)
_SECRET_WORDS = "sig|signature|token|key|secret|password|pwd|credentials?|auth"
_SIGNATURE = re.compile(rf"([?&][\w.-]*(?:{_SECRET_WORDS})(?:_?id)?=)[^&\s\"']+", re.IGNORECASE)
_SECRET_NAME = re.compile(
    r"(.*[._-])?((api_?|access_|account_)key|secret(_key)?|(access|auth|api|hf|sas|session)_token|password"
    r"|connection_string)|token",
    re.IGNORECASE,
)


def scheme_of(url: str) -> str:
    match = _SCHEME.match(url)
    return match[1].lower() if match else "file"


def is_local(url: str) -> bool:
    return scheme_of(url) == "file"


def without_secrets(text: str) -> str:
    """`text` with the passwords and signatures taken out of its URLs, for anything that is shown or stored."""

    def hidden(found: re.Match[str]) -> str:
        return found[0] if _NAME_BEFORE_HOST.search(text, max(found.start() - 5, 0), found.end()) else "://***@"

    return _SIGNATURE.sub(r"\1***", _CONNECTION_STRING.sub(r"\1***", _PASSWORD.sub(hidden, text)))


def redacted(value: Any, name: str = "") -> Any:
    """A JSON value without the secrets in its URLs, and without the texts whose keys say that they are secrets."""
    if isinstance(value, dict):
        return {key: redacted(inner, str(key)) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [redacted(inner, name) for inner in value]
    if isinstance(value, str):
        return "***" if _SECRET_NAME.fullmatch(name) else without_secrets(str(value))
    return value


def absolute(location: str, base: str = "") -> str:
    """`location` as an absolute path or a URL. A relative one starts at the folder or URL `base`."""
    if not is_local(location):
        return location
    path = os.path.expanduser(location.removeprefix("file://"))
    if not is_local(base) and not os.path.isabs(path):
        scheme, _, rest = base.partition("://")
        return f"{scheme}://{os.path.normpath(f'{rest}/{path}')}"
    return os.path.abspath(os.path.join(base, path))


_OURS = {
    "demo": "demo:DemoFileSystem",
    "ftp": "ftp:FileTransfer",
    **dict.fromkeys(("gs", "gcs"), "gcs:GoogleStorage"),
    **dict.fromkeys(("az", "abfs", "abfss"), "azure:AzureStorage"),
}
_EXTRAS = {"gcs": "gcsfs", "azure": "adlfs"}


def connect(url: str) -> tuple[AbstractFileSystem, str]:
    """The file system that holds `url`, and the path within it."""
    scheme = scheme_of(url)
    try:
        kind = _kind_of(scheme)
        filesystem = kind(**kind._get_kwargs_from_urls(url), **_options(scheme))
    except (ImportError, ValueError, InputError) as error:
        raise InputError(without_secrets(f"{url}: cannot open {scheme}:// addresses: {error}")) from None
    if scheme in ("s3", "s3a"):
        filesystem.retries = 1  # `retry` does it, and looks at the fence before it repeats a write.
    return filesystem, filesystem._strip_protocol(url)


def _kind_of(scheme: str) -> Any:
    import fsspec

    if scheme not in _OURS:
        return fsspec.get_filesystem_class(scheme)
    if (module := _OURS[scheme].partition(":")[0]) in _EXTRAS:
        require_extra(module, _EXTRAS[module], "store")
    return pkgutil.resolve_name(f"{__package__}.{_OURS[scheme]}")


def at_commit(url: str) -> str:
    """An `hf://` address at the commit that its branch is at now, so that a later push changes nothing that is read."""
    if scheme_of(url) != "hf":
        return url
    from huggingface_hub import repo_info

    filesystem, path = connect(url)
    place = retried(url, lambda: filesystem.resolve_path(path))
    if not hasattr(place, "repo_id"):  # A bucket has no commits.
        return url
    commit = retried(
        url, lambda: repo_info(place.repo_id, repo_type=place.repo_type, revision=place.revision, timeout=30)
    ).sha
    return f"hf://{place.root.partition('@')[0]}@{commit}/{place.path}".rstrip("/")


def _options(scheme: str) -> dict[str, Any]:
    # Other processes write to the store all the time, so a cached listing is a wrong one.
    options: dict[str, Any] = {"use_listings_cache": False}
    if scheme in ("s3", "s3a"):
        options["max_concurrency"] = 1  # Or else s3fs asks for the size before each read.
        options["config_kwargs"] = {
            # Many S3-compatible servers reject botocore's default checksums. Our manifests carry their own.
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
            "retries": {"mode": "standard", "total_max_attempts": 1},
        }
    return options


_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 10.0
_LONGEST_SILENCE_SECONDS = 60.0
_FIRST_CONTACT_SECONDS = 3.0
BUSY_AT_FIRST_CONTACT_SECONDS = 30.0
_REQUESTS_AT_ONCE = 8
_patience: ContextVar[tuple[float, float]] = ContextVar("patience", default=(600.0, 600.0))

Method = TypeVar("Method", bound=Callable[..., Any])
Result = TypeVar("Result")

logger = logging.getLogger(__name__)


@contextmanager
def retry_for(seconds: float, if_busy: float = 0) -> Iterator[None]:
    """Sets how long this thread keeps trying a request.

    `if_busy` is for an address that may be wrong: a server that says it is busy gets that long, and a 403 that
    outlasts `seconds` is a refusal.
    """
    token = _patience.set((seconds, max(seconds, if_busy)))
    try:
        yield
    finally:
        _patience.reset(token)


@contextmanager
def first_contact(failure: str, key: str | None = None, seconds: float | None = None) -> Iterator[None]:
    """Gives up within seconds, since the address may be wrong. A refusal is an InputError.

    A busy server is a StoppedError, and so is silence from a run's store, the one that has a config `key`: a launcher
    should try again.
    """
    try:
        with retry_for(seconds or _FIRST_CONTACT_SECONDS, BUSY_AT_FIRST_CONTACT_SECONDS):
            yield
    except Exception as error:  # Each fsspec back end raises its own client's errors.
        if isinstance(error, OrchestratorError) and not isinstance(error, StoppedError):
            raise
        message = without_secrets(f"{failure}: {getattr(error, 'strerror', None) or error.__cause__ or error}")
        if isinstance(error, StoppedError) and (key or is_busy(error)):
            raise StoppedError(message) from error  # An outer `first_contact` asks the same of it.
        raise InputError(message, key) from None


def retry(method: Method) -> Method:
    """Retries a method of something that has a `url`."""

    @functools.wraps(method)
    def retrying(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return retried(self.url, lambda: method(self, *arguments, **keywords))

    return cast(Method, retrying)


def retried(url: str, request: Callable[[], Result]) -> Result:
    """Rides out what may pass, with jittered back-off, and raises a StoppedError when patience is at an end."""
    waited, failed_at, pause = 0.0, None, _FIRST_PAUSE_SECONDS
    while True:
        try:
            return request()
        except Exception as error:  # Each fsspec back end raises its own client's errors.
            if not may_pass(error, is_local(url)):
                raise as_refusal(error, url)  # noqa: B904
            # The time of a long transfer that was going well is no part of an outage.
            now, (seconds, if_busy) = time.monotonic(), _patience.get()
            waited, failed_at = waited + min(now - (failed_at or now), _LONGEST_SILENCE_SECONDS), now
            cause = without_secrets(f"{url} does not answer: {str(error).strip() or type(error).__name__}")
            if waited >= (if_busy if is_busy(error) else seconds):
                if if_busy > seconds and may_be_throttling(error) and not is_busy(error):
                    raise as_refusal(error, url)  # noqa: B904
                raise StoppedError(cause) from error
            if waited >= _FIRST_CONTACT_SECONDS:  # A lone failure is routine.
                logger.warning("%s; trying again", cause)
        time.sleep(pause * random.uniform(0.5, 1))
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def in_parallel(function: Callable[[int], Result], numbers: range) -> Iterator[Result]:
    """The results in order, of which only a few are held at a time. Each request has this thread's patience."""
    if len(numbers) == 1:
        yield function(numbers[0])
        return
    # Not an executor, whose threads would keep an interrupted process alive until their retries end.
    with ThreadPool(_REQUESTS_AT_ONCE) as pool:
        pending: deque[AsyncResult[Result]] = deque()
        for number in numbers:
            pending.append(pool.apply_async(copy_context().run, (function, number)))
            if len(pending) == _REQUESTS_AT_ONCE:
                yield pending.popleft().get()
        while pending:
            yield pending.popleft().get()


Details = dict[str, Any]
"""What fsspec tells of a file or folder: its `type`, its `size`, and an ETag where there is one."""
