"""One writer at a time, with nothing but the store to agree through.

Leases are numbered files, and only one driver can create the next number. The holder keeps rewriting its file. Others
take over when they have watched it stay unchanged, so no two clocks need to agree. The successor's file is also the
fence: a driver that was only paused finds it there and stops writing.
"""

from __future__ import annotations

import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from orchestrator.errors import InputError, LeaseLostError
from orchestrator.store.folder import NEEDS_CONDITIONAL_WRITES, Folder

EXPIRY_SECONDS = 30.0
_BEATS_PER_EXPIRY = 10

logger = logging.getLogger(__name__)


@contextmanager
def hold(leases: Folder, on_busy: Callable[[str], None], expiry: float = EXPIRY_SECONDS) -> Iterator[str]:
    """Holds the lease kept in `leases`, and yields the fence for the folders that it guards.

    `on_busy` is called with the holder's name whenever another driver shows that it is alive. It may raise.
    """
    number, record = _acquire(leases, on_busy, expiry)
    own = Folder(leases.url, fence=leases.url_of(_name(number + 1)))
    finished = threading.Event()

    def beat() -> None:
        while not finished.wait(expiry / _BEATS_PER_EXPIRY):
            record["beat"] += 1
            try:
                own.write_json(_name(number), record)
            except LeaseLostError:
                return
            except Exception:  # The store may be back before the lease expires.
                logger.warning("could not renew the lease in %s", leases.url, exc_info=True)

    heart = threading.Thread(target=beat, name="lease", daemon=True)
    heart.start()
    try:
        yield leases.url_of(_name(number + 1))
    finally:
        finished.set()
        heart.join()
        with suppress(Exception):  # An unreleased lease expires by itself.
            own.write_json(_name(number), record | {"released": True})


def _name(number: int) -> str:
    return f"{number:06d}.json"


def _acquire(leases: Folder, on_busy: Callable[[str], None], expiry: float) -> tuple[int, dict[str, Any]]:
    record = {
        "format": 1,
        "id": uuid.uuid4().hex,
        "holder": f"process {os.getpid()} on {os.uname().nodename}",
        "process": [_process_table(), os.getpid()],
        "beat": 0,
        "released": False,
    }
    watched, since = None, time.monotonic()
    while True:
        number = max((int(name[:-5]) for name in leases.names() if name[:-5].isdigit()), default=0)
        current = leases.read_json(_name(number))
        # A lease that is listed and cannot be read yet, as on NFS, is held.
        free = (current["released"] or _has_died(*current["process"])) if current else not number
        if current != watched:
            if watched and current and not free:
                on_busy(current["holder"])
            watched, since = current, time.monotonic()
        if free or time.monotonic() - since > expiry:
            with suppress(FileExistsError):
                leases.write_json(_name(number + 1), record, exclusive=True)
                _check_exclusion(leases, _name(number + 1), record)
                return number + 1, record
        time.sleep(expiry / _BEATS_PER_EXPIRY / 4)


def _check_exclusion(leases: Folder, name: str, record: dict[str, Any]) -> None:
    """Some servers accept a condition and ignore it. Where this write succeeds, it gives the lease back."""
    with suppress(FileExistsError):
        leases.write_json(name, record | {"released": True}, exclusive=True)
        raise InputError(f"{leases.url} cannot hold a lease: {NEEDS_CONDITIONAL_WRITES}", "store")


def _process_table() -> str | None:
    """Names the set of processes that we can see. Host names do not: containers share them."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return None


def _has_died(table: str | None, pid: int) -> bool:
    if table is None or table != _process_table():
        return False
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        with suppress(PermissionError):  # /proc may hide other users' processes.
            try:
                os.kill(pid, 0)
            except ProcessLookupError:
                return True
    except psutil.AccessDenied:
        pass
    return False
