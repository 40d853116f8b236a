"""Opens a path or URL as an fsspec file system, retries requests to it, lists its folders and expands globs."""

from __future__ import annotations

import errno
import fnmatch
import functools
import glob
import itertools
import logging
import os
import random
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar, cast

from orchestrator.errors import InputError, OrchestratorError, StoppedError

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem


_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+)://")
# An AWS secret may hold slashes. A port number tells a host from a user's name.
_PASSWORD = re.compile(r"(://)(?:[^/\s:@]+:(?!\d+[/?#])[^\s@]*@|[^/\s@]+@)(?:[^/\s@]*@)*")
_SECRET_WORDS = "sig|signature|token|key|secret|password|pwd|credentials?|auth"
_SIGNATURE = re.compile(rf"([?&][\w.-]*(?:{_SECRET_WORDS})(?:_?id)?=)[^&\s\"']+", re.IGNORECASE)
_SECRET_NAME = re.compile(
    r"(.*[._-])?(api_?key|access_key|secret(_key)?|(access|auth|api|hf)_token|password)|token", re.IGNORECASE
)


def scheme_of(url: str) -> str:
    match = _SCHEME.match(url)
    return match[1].lower() if match else "file"


def is_local(url: str) -> bool:
    return scheme_of(url) == "file"


def without_secrets(text: str) -> str:
    """`text` with the passwords and signatures taken out of its URLs, for anything that is shown or stored."""
    return _SIGNATURE.sub(r"\1***", _PASSWORD.sub(r"\1***@", text))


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


def connect(url: str) -> tuple[AbstractFileSystem, str]:
    """The file system that holds `url`, and the path within it."""
    import fsspec

    scheme = scheme_of(url)
    if scheme == "demo":
        fsspec.register_implementation(scheme, "orchestrator.store.demo.DemoFileSystem")
    try:
        kind = fsspec.get_filesystem_class(scheme)
        filesystem = kind(**kind._get_kwargs_from_urls(url), **_options(scheme))
    except (ImportError, ValueError) as error:
        raise InputError(f"{url}: cannot open {scheme}:// addresses: {error}") from error
    return filesystem, filesystem._strip_protocol(url)


def at_commit(url: str) -> str:
    """An `hf://` address at the commit that its branch is at now, so that a later push changes nothing that is read."""
    if scheme_of(url) != "hf":
        return url
    from huggingface_hub import repo_info

    filesystem, path = connect(url)
    place = filesystem.resolve_path(path)
    if not hasattr(place, "repo_id"):  # A bucket has no commits.
        return url
    commit = repo_info(place.repo_id, repo_type=place.repo_type, revision=place.revision).sha
    return f"hf://{place.root.partition('@')[0]}@{commit}/{place.path}".rstrip("/")


def _options(scheme: str) -> dict[str, Any]:
    # Other processes write to the store all the time, so a cached listing is a wrong one.
    options: dict[str, Any] = {"use_listings_cache": False}
    if scheme in ("s3", "s3a"):
        options["fixed_upload_size"] = True
        options["config_kwargs"] = {
            # Many S3-compatible servers reject botocore's default checksums. Our manifests carry their own.
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
            # s3fs retries each request a few times, and `retry` rides out what is longer.
            "retries": {"mode": "standard", "total_max_attempts": 1},
        }
    return options


_LONGEST_PAUSE_SECONDS = 10.0
_FIRST_CONTACT_SECONDS = 3.0
_PERMANENT = (OrchestratorError, FileNotFoundError, FileExistsError, NotADirectoryError, PermissionError, TypeError)
_retry_seconds: ContextVar[float] = ContextVar("retry_seconds", default=600.0)

Method = TypeVar("Method", bound=Callable[..., Any])

logger = logging.getLogger(__name__)


@contextmanager
def retry_for(seconds: float) -> Iterator[None]:
    """Sets how long this thread keeps trying."""
    token = _retry_seconds.set(seconds)
    try:
        yield
    finally:
        _retry_seconds.reset(token)


@contextmanager
def first_contact(failure: str, key: str | None = None, seconds: float = _FIRST_CONTACT_SECONDS) -> Iterator[None]:
    """Gives up within seconds, since the address may be wrong. A refusal is an InputError.

    Silence from a run's store, the one that has a config `key`, is a StoppedError: a launcher should try again.
    """
    try:
        with retry_for(seconds):
            yield
    except Exception as error:  # Each fsspec back end raises its own client's errors.
        if isinstance(error, OrchestratorError) and not isinstance(error, StoppedError):
            raise
        message = f"{failure}: {getattr(error, 'strerror', None) or error.__cause__ or error}"
        raise (StoppedError(message) if key and isinstance(error, StoppedError) else InputError(message, key)) from None


def retry(method: Method) -> Method:
    """Retries, with jittered back-off, a method of something that has a `url`."""

    @functools.wraps(method)
    def retrying(self: Any, *arguments: Any, **keywords: Any) -> Any:
        deadline, pause = time.monotonic() + _retry_seconds.get(), 0.25
        while True:
            try:
                return method(self, *arguments, **keywords)
            except Exception as error:  # Each fsspec back end raises its own client's errors.
                if _is_permanent(error, is_local(self.url)):
                    raise
                cause = without_secrets(f"{self.url} does not answer: {error or type(error).__name__}")
                if time.monotonic() >= deadline:
                    raise StoppedError(cause) from error
                logger.warning("%s; trying again", cause)
            time.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    return cast(Method, retrying)


def _is_permanent(error: Exception, local: bool) -> bool:
    """Whether the same request would fail the same way again."""
    if local:  # NFS says this of a file that another machine has just replaced.
        return getattr(error, "errno", None) != errno.ESTALE
    refused = getattr(error, "errno", None) == errno.EINVAL or "Credentials" in type(error).__name__
    return refused or isinstance(error, _PERMANENT)


Details = dict[str, Any]
"""What fsspec tells of a file or folder: its `type`, its `size`, and an ETag where there is one."""

_CLUTTER = ("__MACOSX", "lost+found")


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER


@dataclass(frozen=True)
class Listing:
    """fsspec's `find` and `glob`, like the standard library's, take a listing that failed for an empty folder.

    Here a failure is retried or raised, so that no file is ever left out unnoticed.
    """

    url: str

    def __truediv__(self, name: str) -> Listing:
        return Listing(f"{self.url.removesuffix('/')}/{name}")

    @retry
    def details(self) -> Details | None:
        """None when nothing is there. fsspec's own `exists` says so in an outage too."""
        filesystem, path = connect(self.url)
        try:
            return filesystem.info(path)
        except (FileNotFoundError, NotADirectoryError):
            if is_local(self.url) and os.path.islink(path):
                return {"type": "file"}  # A broken link, whose reader will say so.
            return None

    def is_file(self) -> bool:
        return (self.details() or {}).get("type") == "file"

    @retry
    def entries(self) -> dict[str, Details]:
        """What lies directly in this folder, by name. Links are followed."""
        filesystem, root = connect(self.url)
        try:
            found = _by_name(filesystem.ls(root, detail=True), root)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        for name in [name for name, details in found.items() if details.get("islink") and is_local(self.url)]:
            found[name] = (self / name).details() or found[name]
            if os.path.commonpath([target := os.path.realpath(f"{root}/{name}"), os.path.realpath(root)]) == target:
                del found[name]  # A link to a folder above it would be followed for ever.
        return found

    def files(self, skip: Callable[[Listing], bool] = lambda listing: False) -> dict[str, Details]:
        """All files in this folder and below it, by relative name, but for the files and folders to `skip`."""
        if scheme_of(self.url) in ("s3", "s3a"):
            return {name: details for name, details in self._objects().items() if not self._skips(name, skip)}
        found: dict[str, Details] = {}
        for name, details in self.entries().items():
            if skip(self / name):
                continue
            if details["type"] == "directory":
                found |= {f"{name}/{inner}": file for inner, file in (self / name).files(skip).items()}
            elif details["type"] == "file":
                found[name] = details
        return found

    def glob(self, skip: Callable[[Listing], bool]) -> dict[str, Details]:
        """The files that this URL matches, and those in the folders that it matches, by URL.

        As in a shell, a wildcard matches no hidden name. A part that exists as it is written is no pattern.
        """

        def passed_over(listing: Listing) -> bool:
            return is_hidden(listing.url.rpartition("/")[2]) or skip(listing)

        def expand(place: Listing, parts: list[str], details: Details | None) -> dict[str, Details]:
            if details is None or skip(place) or (parts and details["type"] != "directory"):
                return {}
            if not parts and details["type"] == "directory":
                return {(place / name).url: file for name, file in place.files(passed_over).items()}
            if not parts:
                return {place.url: details}
            part, *rest = parts
            if part == "**" and not rest:
                return expand(place, [], details)
            if not glob.has_magic(part):
                return expand(place / part, rest, (place / part).details())
            entries = place.entries()
            if part in entries:
                return expand(place / part, rest, entries[part])
            found = expand(place, rest, details) if part == "**" else {}
            for name in fnmatch.filter(entries, part):
                if not is_hidden(name) or part.startswith("."):
                    found |= expand(place / name, parts if part == "**" else rest, entries[name])
            return found

        root = self.root()
        return expand(root, [part for part in self.url[len(root.url) :].split("/") if part], root.details())

    @retry
    def holds_more_than(self, count: int) -> bool:
        """Looks no further than that, on a disk or in S3. Elsewhere it cannot tell, and says no."""
        if is_local(self.url):
            return next(itertools.islice(_walk(self.url), count, None), None) is not None
        if scheme_of(self.url) not in ("s3", "s3a"):
            return False
        filesystem, root = connect(self.url)
        bucket, _, prefix = root.partition("/")
        return filesystem.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, MaxKeys=count)["IsTruncated"]

    def root(self) -> Listing:
        """This URL up to its first part with a wildcard."""
        wildcard = re.search(r"[*?[]", self.url)
        folder = self.url[: self.url.rindex("/", 0, wildcard.start()) + 1] if wildcard else self.url
        return Listing(folder if folder == "/" or folder.endswith("://") else folder.rstrip("/"))

    @retry
    def _objects(self) -> dict[str, Details]:
        """S3 lists a whole tree in one series of requests, and s3fs raises when one of those fails."""
        filesystem, root = connect(self.url)
        objects = filesystem.find(root, detail=True)
        return _by_name([details for name, details in objects.items() if not name.endswith("/")], root)

    def _skips(self, name: str, skip: Callable[[Listing], bool]) -> bool:
        parts = name.split("/")
        return any(skip(self / "/".join(parts[:end])) for end in range(1, len(parts) + 1))


def _walk(folder: str) -> Iterator[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            yield entry.path
            if entry.is_dir():
                yield from _walk(entry.path)


def _by_name(entries: list[Details], root: str) -> dict[str, Details]:
    named = {details["name"].strip("/").removeprefix(root.strip("/")).lstrip("/"): details for details in entries}
    return {name: details for name, details in named.items() if name}
