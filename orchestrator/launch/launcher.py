"""What a launcher does. Each is a module with these four functions."""

from __future__ import annotations

import subprocess
from collections.abc import Collection
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal, Protocol, cast

from orchestrator.errors import InputError, OrchestratorError
from orchestrator.launch.order import Order
from orchestrator.steps.step import STAGES

CPU_STAGES = STAGES[: STAGES.index("train")]

_MODULES = {"ray": "ray_jobs", "slurm": "slurm", "kubernetes": "kubernetes"}
_SECONDS_TO_ANSWER = 60


@dataclass(frozen=True)
class Handle:
    """How to find a job again."""

    launcher: str
    ids: list[str]
    where: dict[str, str]
    output: str
    """Tells a person where the job's own output is."""


@dataclass(frozen=True)
class JobState:
    state: Literal["queued", "running", "ended"]
    detail: str
    """In the scheduler's words."""


class Launcher(Protocol):
    def render(self, profile: Any, order: Order, stages: Collection[str]) -> str:
        """What `start` would hand over for the `stages` that are left to do. It contacts nothing."""

    def start(self, profile: Any, order: Order, stages: Collection[str]) -> Handle: ...

    def look(self, handle: Handle) -> JobState:
        """Raises OrchestratorError where this machine does not reach the scheduler."""

    def stop(self, handle: Handle) -> None: ...


def launcher_of(kind: str) -> Launcher:
    return cast(Launcher, import_module(f"orchestrator.launch.{_MODULES[kind]}"))


class RefusedError(OrchestratorError):
    """A scheduler's command ended with an error."""


def call(*command: str, text: str = "") -> str:
    """Runs a scheduler's command, without a shell, and returns what it prints."""
    try:
        done = subprocess.run(
            command, input=text, capture_output=True, encoding="utf-8", errors="replace", timeout=_SECONDS_TO_ANSWER
        )
    except FileNotFoundError:
        raise InputError(f"{command[0]} is not on this machine's PATH. `submit --dry-run` needs none") from None
    except subprocess.TimeoutExpired:
        raise OrchestratorError(f"{command[0]} gave no answer in {_SECONDS_TO_ANSWER} seconds") from None
    if done.returncode:
        raise RefusedError(done.stderr.strip()[-2000:] or f"{command[0]} ended with status {done.returncode}")
    return done.stdout
