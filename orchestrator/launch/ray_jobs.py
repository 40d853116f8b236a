"""Runs on a Ray cluster that is already there, through its Jobs API."""

from __future__ import annotations

import json
import shlex
import shutil
import tempfile
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import yaml

import orchestrator
from orchestrator import registry
from orchestrator.config.loading import shipped_folder
from orchestrator.launch.launcher import COMMAND, Handle, JobSpec, JobState
from orchestrator.launch.profiles import RayProfile

_ORDER_FILE = "job.json"


def render(profile: RayProfile, order: JobSpec, stages: Collection[str]) -> str:
    request = {
        "address": profile.address,
        "submission_id": order.job_name,
        "entrypoint": _command(profile),
        "env_vars": profile.env,
        "working_dir": {
            "orchestrator/": "this installation",
            **{path.name: str(path) for path in registry.plugin_paths()},
            _ORDER_FILE: json.loads(_text(profile, order)),
        },
    }
    return yaml.safe_dump(json.loads(json.dumps(request)), sort_keys=False)


def start(profile: RayProfile, order: JobSpec, stages: Collection[str]) -> Handle:
    from orchestrator.compute.jobs_api import JobsApi

    api = JobsApi(profile.address)
    api.check_version()
    with tempfile.TemporaryDirectory() as bundle:
        # Only the package: a checkout would bring its .git, and lose whatever its .gitignore matches.
        package = Path(orchestrator.__file__).parent
        for path in (package, *registry.plugin_paths()):
            if path.is_dir():
                shutil.copytree(path, Path(bundle, path.name), ignore=shutil.ignore_patterns("__pycache__", ".*"))
            else:
                shutil.copy(path, bundle)
        shutil.copytree(shipped_folder(), Path(bundle, package.name, "configs"), dirs_exist_ok=True)
        Path(bundle, _ORDER_FILE).write_text(_text(profile, order))
        api.submit(order.job_name, _command(profile), bundle, profile.env)
    output = shlex.join(["ray", "job", "logs", "--address", profile.address, order.job_name])
    return Handle("ray", [order.job_name], {"address": profile.address}, output)


def look(handle: Handle) -> JobState:
    from orchestrator.compute.jobs_api import JobsApi

    status, message = JobsApi(handle.where["address"]).describe(handle.ids[0]) or ("not known to the cluster", "")
    if status in ("PENDING", "RUNNING"):
        return JobState("queued" if status == "PENDING" else "running", status)
    last_line = message.strip().rpartition("\n")[2]
    return JobState("ended", f"{status}: {last_line}" if status == "FAILED" else status)


def stop(handle: Handle) -> None:
    from orchestrator.compute.jobs_api import JobsApi

    if look(handle).state != "ended":
        JobsApi(handle.where["address"]).stop(handle.ids[0])


def _command(profile: RayProfile) -> str:
    return shlex.join([profile.python, *COMMAND, _ORDER_FILE])


def _text(profile: RayProfile, order: JobSpec) -> str:
    return replace(order, retries=profile.retries, gpus=profile.gpus).to_json()
