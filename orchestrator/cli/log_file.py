"""Sends the progress, and all that Ray, DeepSpeed and their workers print, to a file in the run's folder."""

from __future__ import annotations

import logging
import os
import re
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import IO, Any

from rich.console import Console

from orchestrator.cli.terminal import Lines
from orchestrator.errors import InputError, OrchestratorError, StoppedError
from orchestrator.launch.records import LOGS
from orchestrator.steps.progress import Progress
from orchestrator.store.filesystem import is_local, without_secrets
from orchestrator.store.folder import Folder
from orchestrator.store.retries import patience

_PLAIN: dict[str, Any] = {"color_system": None, "markup": False, "emoji": False, "soft_wrap": True}
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_SECONDS_BETWEEN_COPIES = {True: 2, False: 5}


class Watchers(Progress):
    """Tells several."""

    def __init__(self, *watchers: Progress) -> None:
        self.watchers = list(watchers)

    def begin(self, title: str, total: int | None = None, unit: str = "", done: int = 0) -> None:
        for watcher in self.watchers:
            watcher.begin(title, total, unit, done)

    def update(self, done: int, detail: str = "") -> None:
        for watcher in self.watchers:
            watcher.update(done, detail)

    def note(self, message: str) -> None:
        for watcher in self.watchers:
            watcher.note(message)

    def stage_finished(self, stage: str, cached: bool, seconds: float) -> None:
        for watcher in self.watchers:
            watcher.stage_finished(stage, cached, seconds)


@contextmanager
def output_to_log(run: Folder, progress: Watchers) -> Iterator[None]:
    name = f"{LOGS}/{datetime.now(UTC):%Y%m%d-%H%M%S}.log"
    finished = threading.Event()
    with tempfile.TemporaryFile("a+b") as spool:
        copied = -1

        def copy(whole: bool = False) -> None:
            nonlocal copied
            size = os.fstat(spool.fileno()).st_size
            # A log that cannot be stored must not end the run that it tells of.
            with patience(0), suppress(OSError, OrchestratorError):
                if size != copied or whole:
                    text = os.pread(spool.fileno(), size, 0).decode(errors="replace")
                    # Whole lines only: half a secret would not be known, and a reader would lose its place.
                    text = text if whole else text[: text.rfind("\n") + 1]
                    Folder(run.url).write(name, without_secrets(_COLOUR.sub("", text)).encode())
                    copied = size

        def keep_copying() -> None:
            while not finished.wait(_SECONDS_BETWEEN_COPIES[is_local(run.url)] + copied / 1e5):
                copy()

        copier = threading.Thread(target=keep_copying, name="log", daemon=True)
        copier.start()
        try:
            with redirected(spool):
                progress.watchers.append(Lines(Console(file=sys.stderr, **_PLAIN)))
                try:
                    yield
                finally:
                    progress.watchers.pop()
        except (InputError, StoppedError):
            raise
        except Exception:
            progress.note(f"the log is {run.url_of(name)}")
            raise
        finally:
            finished.set()
            copier.join()
            copy(whole=True)


@contextmanager
def redirected(log: IO[bytes]) -> Iterator[None]:
    """By file descriptor, since native code and child processes do not go through `sys.stdout`."""
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(name)s: %(message)s")
    streams = (sys.stdout, sys.stderr)
    originals = [os.dup(stream.fileno()) for stream in streams]
    for stream in streams:
        stream.flush()
        os.dup2(log.fileno(), stream.fileno())
    try:
        yield
    except (InputError, StoppedError) as error:
        print(error, file=sys.stderr)
        raise
    except Exception:
        traceback.print_exc()
        raise
    finally:
        for stream, original in zip(streams, originals, strict=True):
            stream.flush()
            os.dup2(original, stream.fileno())
            os.close(original)
