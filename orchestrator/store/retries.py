"""Rides out throttling, cut connections and outages of an object store."""

from __future__ import annotations

import errno
import functools
import logging
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from orchestrator.errors import InputError, OrchestratorError, StoppedError
from orchestrator.store.filesystem import is_local, without_secrets

_LONGEST_PAUSE_SECONDS = 10.0
_FIRST_CONTACT_SECONDS = 3.0
_ANSWERS = (OrchestratorError, FileNotFoundError, FileExistsError, NotADirectoryError, PermissionError, TypeError)
_patience: ContextVar[float] = ContextVar("patience", default=600.0)

Method = TypeVar("Method", bound=Callable[..., Any])

logger = logging.getLogger(__name__)


@contextmanager
def patience(seconds: float) -> Iterator[None]:
    """Sets how long this thread keeps trying."""
    token = _patience.set(seconds)
    try:
        yield
    finally:
        _patience.reset(token)


@contextmanager
def first_contact(failure: str, key: str | None = None, seconds: float = _FIRST_CONTACT_SECONDS) -> Iterator[None]:
    """Gives up within seconds, since the address may be wrong. A refusal is an InputError.

    Silence from a run's store, the one that has a config `key`, is a StoppedError: a launcher should try again.
    """
    try:
        with patience(seconds):
            yield
    except Exception as error:  # Each fsspec back end raises its own client's errors.
        if isinstance(error, OrchestratorError) and not isinstance(error, StoppedError):
            raise
        message = f"{failure}: {getattr(error, 'strerror', None) or error.__cause__ or error}"
        raise (StoppedError(message) if key and isinstance(error, StoppedError) else InputError(message, key)) from None


def patient(method: Method) -> Method:
    """Retries, with jittered back-off, a method of something that has a `url`."""

    @functools.wraps(method)
    def retrying(self: Any, *arguments: Any, **keywords: Any) -> Any:
        deadline, pause = time.monotonic() + _patience.get(), 0.25
        while True:
            try:
                return method(self, *arguments, **keywords)
            except Exception as error:  # Each fsspec back end raises its own client's errors.
                if _is_an_answer(error, is_local(self.url)):
                    raise
                cause = without_secrets(f"{self.url} does not answer: {error or type(error).__name__}")
                if time.monotonic() >= deadline:
                    raise StoppedError(cause) from error
                logger.warning("%s; trying again", cause)
            time.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    return cast(Method, retrying)


def _is_an_answer(error: Exception, local: bool) -> bool:
    """Whether the same request would fail the same way again."""
    if local:  # NFS says this of a file that another machine has just replaced.
        return getattr(error, "errno", None) != errno.ESTALE
    refused = getattr(error, "errno", None) == errno.EINVAL or "Credentials" in type(error).__name__
    return refused or isinstance(error, _ANSWERS)
