"""Sends all that Ray, DeepSpeed and their workers print to a file in the run's folder."""

from __future__ import annotations

import logging
import os
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import IO

from orchestrator.errors import InputError, OrchestratorError, StoppedError
from orchestrator.steps.progress import Progress
from orchestrator.store.filesystem import is_local, without_secrets
from orchestrator.store.folder import Folder
from orchestrator.store.retries import patience

_SECONDS_BETWEEN_COPIES = {True: 2, False: 30}


@contextmanager
def output_to_log(run: Folder, progress: Progress) -> Iterator[None]:
    name = f"logs/{datetime.now(UTC):%Y%m%d-%H%M%S}.log"
    finished = threading.Event()
    with tempfile.TemporaryFile("a+b") as spool:
        copied = -1

        def copy() -> None:
            nonlocal copied
            size = os.fstat(spool.fileno()).st_size
            # A log that cannot be stored must not end the run that it tells of.
            with patience(0), suppress(OSError, OrchestratorError):
                if size != copied:
                    text = os.pread(spool.fileno(), size, 0).decode(errors="replace")
                    Folder(run.url).write(name, without_secrets(text).encode())
                    copied = size

        def keep_copying() -> None:
            while not finished.wait(_SECONDS_BETWEEN_COPIES[is_local(run.url)] + copied / 1e5):
                copy()

        copier = threading.Thread(target=keep_copying, name="log", daemon=True)
        copier.start()
        try:
            with _redirected(spool):
                yield
        except (InputError, StoppedError):
            raise
        except Exception:
            progress.note(f"the log is {run.url_of(name)}")
            raise
        finally:
            finished.set()
            copier.join()
            copy()


@contextmanager
def _redirected(log: IO[bytes]) -> Iterator[None]:
    """By file descriptor, since native code and child processes do not go through `sys.stdout`."""
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(name)s: %(message)s")
    streams = (sys.stdout, sys.stderr)
    originals = [os.dup(stream.fileno()) for stream in streams]
    for stream in streams:
        stream.flush()
        os.dup2(log.fileno(), stream.fileno())
    try:
        yield
    except Exception:
        traceback.print_exc()
        raise
    finally:
        for stream, original in zip(streams, originals, strict=True):
            stream.flush()
            os.dup2(original, stream.fileno())
            os.close(original)
