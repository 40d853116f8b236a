"""The profile of a SLURM cluster."""

from __future__ import annotations

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from orchestrator.config.section import Section
from orchestrator.launch.profiles import (
    SECRET_VARIABLE,
    BaseProfile,
    Line,
    Mebibytes,
    Natural,
    Positive,
    Words,
    matching,
)

_TIME = r"(?:(\d{1,4})-)?(\d{1,7})(?::(\d\d?))?(?::(\d\d?))?"
# The script relies on these, or the profile has a key for them.
_OUR_OPTIONS = ("job-name", "nodes", "ntasks", "ntasks-per-node", "signal", "no-requeue", "array", "wrap", "time")


def _check_option(option: str) -> str:
    if not (match := re.fullmatch(r"--([a-z][a-z-]*)(=.+)?", option)):
        raise ValueError(f"should be one long option, such as --qos=high, not {option!r:.60}")
    if match[1] in _OUR_OPTIONS:
        raise ValueError(f"--{match[1]} is set by the script, or by another key of the profile")
    return option


def _check_setup(line: str) -> str:
    for name in re.findall(r"""(\w+)=["']?[^\s$`"']""", line):
        if SECRET_VARIABLE.fullmatch(name):
            raise ValueError(f"would write {name} into the script. Export it before `submit`, or read it from a file")
    return line


Options = list[Annotated[Line, AfterValidator(_check_option)]]


class Allocation(Section):
    partition: Line | None = None
    """By default, the cluster's own default."""
    nodes: Positive = 1
    """The number of machines."""
    cpus: Positive | None = None
    """CPUs on each. By default, the job takes whole machines."""
    memory: Mebibytes | None = None
    """Memory on each. By default, all of a whole machine's, or else the partition's default."""
    time: Annotated[Line, matching(_TIME, "a SLURM time, such as 12:00:00 or 2-00:00:00")] = "24:00:00"
    """The time limit. A run that needs longer is requeued."""
    options: Options = []
    """More `sbatch` options for this job."""

    @property
    def seconds(self) -> int:
        days, *parts = re.fullmatch(_TIME, self.time).groups()  # type: ignore[union-attr]
        units = (3600, 60, 1) if days or parts[2] else (60, 1, 0)
        return 86400 * int(days or 0) + sum(unit * int(part or 0) for unit, part in zip(units, parts, strict=True))


class GpuAllocation(Allocation):
    gpus: Natural = 1
    """GPUs on each machine. With 0, training runs on the CPUs."""
    gpu_type: Annotated[Line, matching(r"[\w.-]+", "a name such as a100")] | None = None
    """The type in `--gres=gpu:TYPE:N`."""


class Container(Section):
    runtime: Literal["apptainer", "singularity", "pyxis"] = "apptainer"
    """What starts it."""
    image: Line
    """A `.sif` file or an image's name."""
    mounts: list[Line] = []
    """Folders to bind, as `/path` or `/outside:/inside`."""


class SlurmProfile(BaseProfile):
    kind: Literal["slurm"]
    account: Line | None = None
    """The account that is charged."""
    cpu: Allocation | None = None
    """For the stages up to `tokens`."""
    gpu: GpuAllocation | None = None
    """For training and what follows. With only one of the two, that job does everything."""
    setup: list[Annotated[Words, AfterValidator(_check_setup)]] = []
    """Shell lines that run first, such as `module load cuda`. These alone are code, and are not quoted."""
    python: Line | None = None
    """The Python on the nodes. By default the one that runs `submit`, or `python` in a container."""
    container: Container | None = None
    """Runs every node in this container."""
    interface: Annotated[Line, matching(r"[\w.@:-]+", "a name such as ib0")] | None = None
    """The network interface for Ray, NCCL and gloo."""
    options: Options = []
    """More `sbatch` options for both jobs."""
    save_seconds: Annotated[int, Field(ge=1, le=65535)] = 300
    """How long before the time limit the run is told to save."""
    max_requeues: Natural = 100
    """How often a job requeues itself."""

    @property
    def most_ranks(self) -> int | None:
        last = self.gpu or self.cpu
        each = (self.gpu and self.gpu.gpus) or (last and last.cpus)
        return last.nodes * each if last and each else None

    @model_validator(mode="after")
    def _check_allocations(self) -> Self:
        if not (self.cpu or self.gpu):
            raise ValueError("needs `cpu`, `gpu` or both, to say what to ask for")
        for name, allocation in {"cpu": self.cpu, "gpu": self.gpu}.items():
            # SLURM may send its signal a minute early.
            if allocation and 0 < allocation.seconds <= self.save_seconds + 60:
                raise ValueError(f"{name}.time leaves no time to work before `save_seconds` ({self.save_seconds})")
        return self
