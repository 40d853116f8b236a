"""The Ray launcher: runs on an existing Ray cluster, through its Jobs API."""

from __future__ import annotations

import json
import shlex
import shutil
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import yaml

import orchestrator
from orchestrator import registry
from orchestrator.config.loading import shipped_folder
from orchestrator.errors import InputError
from orchestrator.launch.launcher import COMMAND, Handle, JobSpec, JobState, Launcher, Line, Natural, matching
from orchestrator.training.hardware import Hardware

_JOB_FILE = "job.json"
_LEFT_OUT = shutil.ignore_patterns("__pycache__", ".*")
# Ray's dashboard takes an upload of 100 MiB, uncompressed, and this package needs a few of them.
_MOST_PLUGIN_BYTES = 95 << 20


class RayLauncher(Launcher):
    """Submits a Ray job that brings this package and the user's components with it."""

    address: Annotated[Line, matching(r"https?://\S+", "the dashboard's URL, such as http://10.0.0.1:8265")] = (
        "http://127.0.0.1:8265"
    )
    """The head's dashboard."""
    python: Line = "python"
    """The Python on the head."""
    gpus: Natural | None = None
    """How many GPUs the cluster has, for `plan`. Training waits for those whose nodes start later."""
    retries: Natural = 3
    """How often the job resumes a run that has lost its store or its machines."""

    @property
    def hardware(self) -> Hardware:
        return replace(super().hardware, has_gpus=True, devices=self.gpus) if self.gpus else super().hardware

    def render(self, job: JobSpec, stages: Collection[str]) -> str:
        sizes = {file: file.stat().st_size for path in registry.plugin_paths() for file in _files_sent(path)}
        if sum(sizes.values()) > _MOST_PLUGIN_BYTES:
            found = f"{sum(sizes.values()) >> 20} MiB, of which {max(sizes, key=sizes.__getitem__)} is the most"
            raise InputError(f"your components hold {found}. A Ray job brings 100 MiB in all: move data out of them")
        request = {
            "address": self.address,
            "submission_id": job.job_name,
            "entrypoint": self._command(),
            "env_vars": self.env,
            "working_dir": {
                "orchestrator/": "this installation",
                **{path.name: str(path) for path in registry.plugin_paths()},
                _JOB_FILE: json.loads(self._text(job)),
            },
        }
        return yaml.safe_dump(json.loads(json.dumps(request)), sort_keys=False)

    def start(self, job: JobSpec, stages: Collection[str]) -> Handle:
        from orchestrator.compute.jobs_api import JobsApi

        api = JobsApi(self.address)
        api.check_version()
        with tempfile.TemporaryDirectory() as bundle:
            # Only the package: a checkout would bring its .git, and lose whatever its .gitignore matches.
            package = Path(orchestrator.__file__).parent
            for path in (package, *registry.plugin_paths()):
                if path.is_dir():
                    shutil.copytree(path, Path(bundle, path.name), ignore=_LEFT_OUT)
                else:
                    shutil.copy(path, bundle)
            shutil.copytree(shipped_folder(), Path(bundle, package.name, "configs"), dirs_exist_ok=True)
            Path(bundle, _JOB_FILE).write_text(self._text(job))
            api.submit(job.job_name, self._command(), bundle, self.env)
        output = shlex.join(["ray", "job", "logs", "--address", self.address, job.job_name])
        return Handle(self.kind, [job.job_name], {"address": self.address}, output)

    @classmethod
    def poll(cls, handle: Handle) -> JobState:
        from orchestrator.compute.jobs_api import JobsApi

        status, message = JobsApi(handle.where["address"]).describe(handle.ids[0]) or ("not known to the cluster", "")
        if status in ("PENDING", "RUNNING"):
            return JobState("queued" if status == "PENDING" else "running", status)
        last_line = message.strip().rpartition("\n")[2]
        return JobState("ended", f"{status}: {last_line}" if status == "FAILED" else status)

    @classmethod
    def stop(cls, handle: Handle) -> None:
        from orchestrator.compute.jobs_api import JobsApi

        if cls.poll(handle).state != "ended":
            JobsApi(handle.where["address"]).stop(handle.ids[0])

    def _command(self) -> str:
        return shlex.join([self.python, *COMMAND, _JOB_FILE])

    def _text(self, job: JobSpec) -> str:
        return replace(job, retries=self.retries, gpus=self.gpus).to_json()


def _files_sent(path: Path) -> Iterator[Path]:
    if not _LEFT_OUT(path.parent, [path.name]):
        yield from (file for inner in path.iterdir() for file in _files_sent(inner)) if path.is_dir() else [path]
