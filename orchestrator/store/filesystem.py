"""Turns a path or URL into an fsspec file system with safe settings."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING, Any

from orchestrator.errors import InputError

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
            # s3fs retries each request a few times, and `patient` rides out what is longer.
            "retries": {"mode": "standard", "total_max_attempts": 1},
        }
    return options
