"""A client of Ray's Jobs API, with its failures put into words."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
import requests
from ray.job_submission import JobSubmissionClient

from orchestrator.compute import ray_internals
from orchestrator.compute.cluster import TOKEN_REMEDY
from orchestrator.compute.ray_internals import with_variables
from orchestrator.errors import InputError, OrchestratorError

_SECONDS_TO_CONNECT, _SECONDS_TO_ANSWER = 5, 120


class _Client(JobSubmissionClient):
    def _do_request(self, *arguments: Any, **options: Any) -> Any:
        return super()._do_request(*arguments, **{"timeout": (_SECONDS_TO_CONNECT, _SECONDS_TO_ANSWER)} | options)


class JobsApi:
    def __init__(self, address: str) -> None:
        self.address = address
        logging.getLogger("ray.dashboard.modules.dashboard_sdk").setLevel(logging.WARNING)
        ray_internals.silence_packaging()
        # Either variable would silently win over the address that was asked for.
        with self._explaining(), with_variables({"RAY_API_SERVER_ADDRESS": "", "RAY_ADDRESS": ""}):
            self._client = _Client(address)

    def check_version(self) -> None:
        with self._explaining():
            theirs = self._client._do_request("GET", "/api/version").json()["ray_version"]
        if theirs.split(".")[:2] != ray.__version__.split(".")[:2]:
            raise InputError(
                f"the cluster at {self.address} runs Ray {theirs}, and this installation has Ray {ray.__version__}. "
                f"Start the cluster from the same environment, or with: pip install 'ray[default]=={ray.__version__}'"
            )

    def submit(self, name: str, command: str, folder: str, environment: dict[str, str]) -> None:
        runtime = {"working_dir": folder, "env_vars": environment}
        with self._explaining():
            self._client.submit_job(entrypoint=command, submission_id=name, runtime_env=runtime)

    def describe(self, name: str) -> tuple[str, str] | None:
        """The job's status and Ray's message about it, or None for a job that the cluster does not know."""
        with self._explaining():
            answer = self._client._do_request("GET", f"/api/jobs/{name}")
            if answer.status_code == 404:
                return None
            answer.raise_for_status()
            return answer.json()["status"], answer.json().get("message") or ""

    def stop(self, name: str) -> None:
        with self._explaining():
            self._client.stop_job(name)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except ray.exceptions.AuthenticationError:
            raise InputError(f"the cluster at {self.address} refuses this machine's token. {TOKEN_REMEDY}") from None
        except (ConnectionError, requests.ConnectionError, requests.Timeout):
            remedy = "The head needs --dashboard-host 0.0.0.0, or a tunnel to its port 8265"
            raise OrchestratorError(f"no Ray cluster answers at {self.address}. {remedy}") from None
        except (RuntimeError, ValueError, KeyError, requests.RequestException) as error:
            raise OrchestratorError(f"the Jobs API at {self.address} failed: {error}") from None


def own_submission() -> str | None:
    """The id of the Ray job that this process is the driver of."""
    settings = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    return settings.get("metadata", {}).get("job_submission_id")
