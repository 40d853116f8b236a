"""The base of the launchers, the job that they are given, and the loading of a cluster profile."""

from __future__ import annotations

import json
import re
import subprocess
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError
from pydantic_core import to_jsonable_python

from orchestrator import registry
from orchestrator.config import yaml_reader
from orchestrator.config.loading import _key_of, read_config
from orchestrator.config.schema import Origins
from orchestrator.config.section import Component, Spelt
from orchestrator.errors import InputError, OrchestratorError, did_you_mean, mistakes_in
from orchestrator.steps.job import Progress
from orchestrator.steps.step import STAGES, check_format
from orchestrator.store.filesystem import absolute, without_secrets
from orchestrator.training.hardware import Hardware

VARIABLE = "ORCHESTRATOR_JOB"
"""Holds the `JobSpec` under SLURM and Kubernetes."""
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


class RefusedError(OrchestratorError):
    """A scheduler's command ended with an error."""


def call(*command: str, text: str = "", environment: Mapping[str, str] | None = None) -> str:
    """Runs a scheduler's command, without a shell, and returns what it prints."""
    try:
        done = subprocess.run(
            command,
            input=text,
            env=environment,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_SECONDS_TO_ANSWER,
        )
    except FileNotFoundError:
        raise InputError(f"{command[0]} is not on this machine's PATH. `submit --dry-run` needs none") from None
    except subprocess.TimeoutExpired:
        raise OrchestratorError(f"{command[0]} gave no answer in {_SECONDS_TO_ANSWER} seconds") from None
    if done.returncode:
        raise RefusedError(done.stderr.strip()[-2000:] or f"{command[0]} ended with status {done.returncode}")
    return done.stdout


SECRET_VARIABLE = re.compile(r"(\w*_)?(TOKEN|SECRET|PASSWORD|PASSWD|(API|ACCESS|ACCOUNT|SECRET)_?KEY)", re.IGNORECASE)
_MEBIBYTES = {"m": 1, "g": 1 << 10, "t": 1 << 20}


def matching(pattern: str, expectation: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"should be {expectation}, not {text!r:.60}")
        return text

    return AfterValidator(check)


def _without_secret(text: str) -> str:
    if without_secrets(text) != text:
        raise ValueError("holds a secret, which would be written into the job. Leave it to the nodes' environment")
    return text


def _as_spelt(value: Any) -> Any:
    return value.text if isinstance(value, Spelt) else str(value).lower() if isinstance(value, bool) else value


def _mebibytes(value: Any) -> int:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([mgt])i?b?", str(value), re.IGNORECASE)
    if not match or not (size := int(float(match[1]) * _MEBIBYTES[match[2].lower()])):
        raise ValueError(f"should be a size such as 512M or 64G, not {value!r:.60}")
    return size


def _check_variables(variables: dict[str, str]) -> dict[str, str]:
    for name in variables:
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise ValueError(f"{name!r:.60} is not the name of an environment variable")
        if SECRET_VARIABLE.fullmatch(name):
            raise ValueError(f"{name} is a secret, and would be written into the job. Leave it to the nodes")
        if name == "RAY_AUTH_MODE":
            raise ValueError("RAY_AUTH_MODE is not for a profile to set: Ray's token authentication stays on")
    return variables


Verbatim = Annotated[str, BeforeValidator(_as_spelt), AfterValidator(_without_secret)]
"""Text that is written into a script or a manifest, just as it was spelt."""
Line = Annotated[Verbatim, matching(r"[^\x00-\x1f\x7f]+", "one line of text")]
Mebibytes = Annotated[int, BeforeValidator(_mebibytes)]
"""Written as `64G`, `64Gi`, `64GB` or `64GiB`, which all mean 2 to the power of 36 bytes, as they do to SLURM."""
Positive = Annotated[int, Field(ge=1, le=1_000_000)]
Natural = Annotated[int, Field(ge=0, le=1_000_000)]


class Launcher(Component):
    """A way to run on a cluster. Its fields are the keys of a profile of its `kind`."""

    group = "launcher"
    kind: str
    """The launcher."""
    env: Annotated[dict[str, Verbatim], AfterValidator(_check_variables)] = {}
    """Environment variables for every node, such as `AWS_ENDPOINT_URL`. Secrets are refused."""
    upload_limit: Mebibytes = Field("1G")  # type: ignore[assignment]
    """A local input of up to this size is copied into the store. The nodes must see a larger one where it is."""
    cluster_only: list[Line] = []
    """Folders and URLs that the nodes reach and this machine may not. `submit` neither checks nor uploads them."""
    gpu_model: Line | None = None
    """The GPUs' model, such as `H100` or `A100-40GB`, for `plan`. By default, what the profile asks for by name."""
    gpu_memory: Mebibytes | None = None
    """The memory of each GPU. By default, that of the model's largest version, or else 80 GB."""
    network_gbps: Annotated[float | None, Field(gt=0)] = None
    """Each node's bandwidth to the others in Gbit/s, over all its links. It narrows `plan`'s range."""

    @property
    def hardware(self) -> Hardware:
        """What training would run on, as far as the profile says. A subclass adds what its own keys tell."""
        return Hardware(
            has_gpus=bool(self.gpu_model or self.gpu_memory) or None,
            gpu_name=self.gpu_model or "",
            gpu_bytes=self.gpu_memory and self.gpu_memory << 20,
            network_gbps=self.network_gbps,
        )

    def render(self, job: JobSpec, stages: Collection[str]) -> str:
        """What `start` would submit for the `stages` that are left to do. It contacts nothing."""
        raise NotImplementedError

    def start(self, job: JobSpec, stages: Collection[str]) -> Handle:
        """Has the cluster run `python *COMMAND`, with `job.to_json()` in the environment variable `VARIABLE`."""
        raise NotImplementedError

    @classmethod
    def poll(cls, handle: Handle) -> JobState:
        """Raises OrchestratorError where this machine does not reach the scheduler."""
        raise NotImplementedError

    @classmethod
    def stop(cls, handle: Handle) -> None:
        raise NotImplementedError

    @classmethod
    def ray_cluster(cls, progress: Progress) -> AbstractContextManager[None]:
        """In the job, around its work: starts Ray on the nodes, where the scheduler has not."""
        return nullcontext()

    @classmethod
    def join(cls, head_address: str) -> None:
        """On each further node, started as `python *COMMAND --join ADDRESS`: serves until that Ray head is gone."""
        raise InputError(f"{cls.__name__} starts no Ray nodes of its own, so its job takes no --join")

    @classmethod
    def prevent_retry(cls, reason: str) -> None:
        """In a job that has failed for good, where the scheduler would not see that from its exit status."""


def launcher_of(kind: str) -> type[Launcher]:
    try:
        return registry.find("launcher", kind)
    except ValueError as error:
        raise InputError(f"the launcher {error}") from None


def load_profile(name: str) -> Launcher:
    document = yaml_reader.parse(read_config(absolute(name), name), name, base="")
    origins = Origins(name, {key: f"{name}:{line}" for key, line in document.lines.items()})
    data = document.value if isinstance(document.value, dict) else {}
    problems = [f"{name}:{line}: {message}" for line, message in document.problems]
    profile = None
    kind, known = str(data.get("kind")), registry.names("launcher")
    try:
        if kind not in known and ":" not in kind:
            raise ValueError(f"should name the launcher; {did_you_mean(data.get('kind'), known)}")
        given = {key: value for key, value in data.items() if value is not None}
        profile = registry.find("launcher", kind).model_validate(given)
    except ValidationError as failure:
        problems += [origins.blame(_key_of(error["loc"], data), error["msg"]) for error in failure.errors()]
    except ValueError as error:
        problems.append(origins.blame("kind", str(error)))
    if problems or profile is None:
        raise mistakes_in("profile", problems)
    return profile
