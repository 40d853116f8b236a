"""What a launcher does, and what it hands to the job."""

from __future__ import annotations

import json
import re
import subprocess
from collections.abc import Collection
from dataclasses import asdict, dataclass
from importlib import import_module
from typing import Any, Literal, Protocol, cast

from pydantic_core import to_jsonable_python

from orchestrator.errors import InputError, OrchestratorError
from orchestrator.steps.step import STAGES, check_format

VARIABLE = "ORCHESTRATOR_JOB"
"""Holds the order under SLURM and Kubernetes."""
COMMAND = ("-m", "orchestrator", "job")

_FORMAT = 1
# Linux allows one environment variable 128 KiB.
_MOST_BYTES = 120_000


@dataclass(frozen=True)
class JobSpec:
    task: Literal["run", "sweep", "doctor"]
    config: dict[str, Any]
    address: str
    """The folder where the job's state and logs go: the run's."""
    launcher: str
    submission: str | None = None
    """Tells this job from earlier ones of the same run. A dry run has none."""
    until: str | None = None
    restart: bool = False
    last: bool = True
    """False when another job goes on from here."""
    retries: int = 0
    """For launchers that cannot start a job again by themselves."""
    cpus: int | None = None
    gpus: int | None = None
    """What the cluster will have, once its workers have started."""

    @property
    def job_name(self) -> str:
        """A name that every scheduler takes, whatever the run's own name holds. KubeRay allows 47 characters."""
        words = re.findall(r"[a-z0-9]+", self.address.rpartition("/")[2].lower())
        stem = "-".join(words if words and words[0][0].isalpha() else ["run", *words])[:38].rstrip("-")
        return f"{stem}-{self.submission or 'dry-run'}"

    def to_json(self) -> str:
        """One line of ASCII, without the `$` that Kubernetes would expand."""
        text = json.dumps({"format": _FORMAT, **asdict(self)}, default=to_jsonable_python).replace("$", r"\u0024")
        if len(text) > _MOST_BYTES:
            raise InputError(f"the config has over {_MOST_BYTES:,} bytes, too many for a job. Put long lists in files")
        return text

    @classmethod
    def from_json(cls, text: str) -> JobSpec:
        try:
            fields = json.loads(text)
            check_format("the job", fields.pop("format", None), _FORMAT)
            return cls(**fields)
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(f"this is no job that `orchestrator submit` has made: {error}") from None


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
    def render(self, profile: Any, order: JobSpec, stages: Collection[str]) -> str:
        """What `start` would hand over for the `stages` that are left to do. It contacts nothing."""

    def start(self, profile: Any, order: JobSpec, stages: Collection[str]) -> Handle: ...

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
