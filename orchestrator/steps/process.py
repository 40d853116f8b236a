"""The process that runs steps: heavy imports, library versions, and stopping on a signal."""

from __future__ import annotations

import gc
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from typing import Any


@contextmanager
def heavy_imports() -> Iterator[None]:
    """Searching thousands of new modules for garbage takes a quarter of their time to import, and finds none."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def release_of(distribution: str) -> str:
    """Never fails: a Ray job may run this package from its working directory, where nothing has installed it."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_deferrals: list[threading.Event] = []
signalled = threading.Event()
"""Set once a signal has asked this process to stop, so that nothing starts the run again."""


def _on_signal(number: int, frame: Any) -> None:
    signalled.set()
    # A scheduler may signal twice. Only a person's second Ctrl-C means "do not wait for the checkpoint".
    waiting = list(_deferrals)
    if not waiting or (number == signal.SIGINT and all(event.is_set() for event in waiting)):
        raise KeyboardInterrupt
    for event in waiting:
        event.set()


@contextmanager
def _handled_by(handler: Any) -> Iterator[None]:
    in_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in _SIGNALS if in_main_thread}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous or signal.SIG_DFL)


@contextmanager
def interruptible() -> Iterator[None]:
    """Within this block Ctrl-C, SIGTERM and SIGUSR1 all raise KeyboardInterrupt."""
    with _handled_by(_on_signal):
        yield


@contextmanager
def uninterruptible() -> Iterator[None]:
    """For cleaning up, which must not be cut off half-way."""
    with _handled_by(lambda number, frame: None):
        yield


@contextmanager
def deferred_stop() -> Iterator[threading.Event]:
    """Within this block a signal only sets the event, and the block is trusted to stop soon."""
    _deferrals.append(event := threading.Event())
    if any(other.is_set() for other in list(_deferrals)):  # The signal came before this block began.
        event.set()
    try:
        yield event
    finally:
        _deferrals.remove(event)
