"""All that a job is told: the resolved config, and what to do with it."""

from __future__ import annotations

import json
import re
from dataclasses import asdict, dataclass
from typing import Any, Literal

from pydantic_core import to_jsonable_python

from orchestrator.errors import InputError
from orchestrator.steps.result import check_format

VARIABLE = "ORCHESTRATOR_JOB"
"""Holds the order under SLURM and Kubernetes."""
COMMAND = ("-m", "orchestrator", "job")

_FORMAT = 1
# Linux allows one environment variable 128 KiB.
_MOST_BYTES = 120_000


@dataclass(frozen=True)
class Order:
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
    def from_json(cls, text: str) -> Order:
        try:
            fields = json.loads(text)
            check_format("the job", fields.pop("format", None), _FORMAT)
            return cls(**fields)
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(f"this is no job that `orchestrator submit` has made: {error}") from None
