"""Finds the rank that holds the others up. py-spy reads stacks from outside, so that a frozen rank has one too."""

from __future__ import annotations

import ctypes
import json
import linecache
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import psutil

from orchestrator.steps.job import Compute
from orchestrator.training.status import RankProcess

_SECONDS_TO_ANSWER = 10
_PR_SET_PTRACER = 0x59616D61  # From linux/prctl.h.
_MOST_FRAMES = 15


@dataclass(frozen=True)
class RankState:
    process: RankProcess
    state: Literal["frozen", "waiting", "busy"]
    """`waiting` is for other ranks."""
    stack: tuple[str, ...]
    """Of the thread that trains, innermost frame first. It is empty where the system lets nobody read it."""


def own_process(rank: int) -> RankProcess:
    if sys.platform == "linux":  # Under Yama only ancestors may read a process. This adds the node's other Ray workers.
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(os.getppid()), 0, 0, 0)
    return RankProcess(rank, socket.gethostname(), os.getpid(), psutil.Process().create_time())


def inspect(compute: Compute, ranks: Sequence[RankProcess]) -> list[RankState]:
    """Of those ranks whose nodes answer soon."""
    answers = compute.on_every_node(partial(_inspect_here, ranks), _SECONDS_TO_ANSWER)
    by_rank = {state.process.rank: state for states in answers.values() for state in states}
    return [by_rank[rank] for rank in sorted(by_rank)]


def kill(compute: Compute, ranks: Sequence[RankProcess]) -> None:
    compute.on_every_node(partial(_kill_here, ranks), _SECONDS_TO_ANSWER)


def culprits(states: Sequence[RankState]) -> list[RankState]:
    """The frozen ranks, or else the odd ones out. On GPUs a rank may wait for the others at any call to its device."""
    if frozen := [state for state in states if state.state == "frozen"]:
        return frozen
    by_place = defaultdict(list)
    for state in states:
        if state.state == "busy" and state.stack:
            by_place[state.stack[0]].append(state)
    fewest, *others = sorted(by_place.values(), key=len) or [[]]
    is_odd = len(fewest) < len(others[0]) if others else any(state.state == "waiting" for state in states)
    return fewest if is_odd and 2 * len(fewest) <= len(states) else []


def _here(ranks: Sequence[RankProcess]) -> dict[RankProcess, psutil.Process]:
    found = {}
    for rank in ranks:
        with suppress(psutil.Error):
            if (
                rank.node == socket.gethostname()
                and abs((one := psutil.Process(rank.pid)).create_time() - rank.started) < 5
            ):
                found[rank] = one
    return found


def _kill_here(ranks: Sequence[RankProcess]) -> None:
    for process in _here(ranks).values():
        with suppress(psutil.Error):
            process.kill()


def _inspect_here(ranks: Sequence[RankProcess]) -> list[RankState]:
    states = []
    for rank, process in _here(ranks).items():
        threads = _threads(rank.pid)
        training = next((frames for frames in threads if any(frame["name"] == "run_rank" for frame in frames)), [])
        stack = tuple(f"{frame['short_filename']}:{frame['line']} in {frame['name']}" for frame in training)
        waits = any(_is_collective(frames[0]) for frames in threads)
        with suppress(psutil.Error):
            is_frozen = process.status() == psutil.STATUS_STOPPED
            states.append(
                RankState(rank, "frozen" if is_frozen else "waiting" if waits else "busy", stack[:_MOST_FRAMES])
            )
    return states


def _threads(pid: int) -> list[list[dict[str, Any]]]:
    program = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or "py-spy"
    command = [program, "dump", "--nonblocking", "--json", f"--pid={pid}"]
    for _ in range(3):  # A stack may change while it is read.
        with suppress(OSError, subprocess.SubprocessError):
            dump = subprocess.run(command, capture_output=True, check=True, timeout=2).stdout
            return [thread["frames"] for thread in json.loads(dump) if thread["frames"]]
    return []


def _is_collective(frame: dict[str, Any]) -> bool:
    file = frame["filename"]
    makes_collectives = "/deepspeed/" in file or "/orchestrator/training/" in file
    return "/torch/distributed/" in file or (makes_collectives and ".wait(" in linecache.getline(file, frame["line"]))
