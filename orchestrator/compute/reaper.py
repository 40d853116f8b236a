"""Ends the private cluster's processes. Run as a script, it does so when the driver dies without a chance to."""

from __future__ import annotations

import shutil
import subprocess
import sys
from collections.abc import Collection
from contextlib import suppress

import psutil


def clean_up(processes: Collection[psutil.Process], folder: str) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs([process for process in processes if _is_working(process)], timeout=2)
    shutil.rmtree(folder, ignore_errors=True)


def watch(processes: Collection[psutil.Process], folder: str) -> subprocess.Popen[bytes]:
    """Starts the script. After a `kill -9` of the driver, Ray's two agents would otherwise stay for good."""
    command = [sys.executable, "-P", __file__, folder, *(str(process.pid) for process in processes)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)


def _is_working(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


if __name__ == "__main__":
    watched = []
    for pid in sys.argv[2:]:
        with suppress(psutil.Error):  # psutil notes each start time, and so never kills a later owner of the number.
            watched.append(psutil.Process(int(pid)))
    sys.stdin.read()  # It ends when the driver does.
    clean_up(watched, sys.argv[1])
