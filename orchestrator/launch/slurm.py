"""Runs as one batch job, or as a CPU job and a GPU job that waits for it."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from dataclasses import replace

from orchestrator.errors import InputError, OrchestratorError
from orchestrator.launch.launcher import CPU_STAGES, Handle, JobSpec, JobState, RefusedError, call
from orchestrator.launch.slurm_profile import SlurmProfile
from orchestrator.launch.slurm_script import batch_script


def scripts(profile: SlurmProfile, order: JobSpec, stages: Collection[str]) -> list[str]:
    early = [stage for stage in CPU_STAGES if stage in stages]
    if profile.cpu and profile.gpu and early and len(early) < len(stages):
        first = replace(order, until=early[-1], last=False)
        return [batch_script(profile, profile.cpu, first), batch_script(profile, profile.gpu, order)]
    allocation = (profile.cpu or profile.gpu) if len(early) == len(stages) else (profile.gpu or profile.cpu)
    assert allocation
    return [batch_script(profile, allocation, order)]


def render(profile: SlurmProfile, order: JobSpec, stages: Collection[str]) -> str:
    return "\n# ---- A second job, submitted with --dependency=afterok on the one above ----\n".join(
        scripts(profile, order, stages)
    )


def start(profile: SlurmProfile, order: JobSpec, stages: Collection[str]) -> Handle:
    texts, cluster = scripts(profile, order, stages), _cluster_name()
    ids: list[str] = []
    try:
        for text in texts:  # A GPU job that would be refused must not be found out after the CPU job has started.
            call("sbatch", "--test-only", text=text)
        for text in texts:
            after = [f"--dependency=afterok:{ids[-1]}", "--kill-on-invalid-dep=yes"] if ids else []
            ids.append(call("sbatch", "--parsable", *after, text=text).split()[-1].partition(";")[0])
    except RefusedError as error:
        if ids:
            call("scancel", *ids)
        raise InputError(f"SLURM refuses the job: {error}") from None
    output = os.path.join(os.getcwd(), f"{order.job_name}-*.out")
    return Handle("slurm", ids, {"cluster": cluster, "name": order.job_name}, output)


def look(handle: Handle) -> JobState:
    jobs = _live_jobs(handle)
    running = any(state == "RUNNING" for _, state, _ in jobs)
    detail = "; ".join(f"{job} {state}" + f" ({reason})" * (reason != "None") for job, state, reason in jobs)
    return JobState("running" if running else "queued" if jobs else "ended", detail or "no longer in the queue")


def stop(handle: Handle) -> None:
    if jobs := _live_jobs(handle):
        call("scancel", *(job for job, _, _ in jobs))


def _live_jobs(handle: Handle) -> list[list[str]]:
    # By name too, since job numbers are used again.
    if _cluster_name() != handle.where["cluster"]:
        raise OrchestratorError(f"this machine is not on the SLURM cluster {handle.where['cluster']}")
    lines = call("squeue", "--noheader", "--all", f"--name={handle.where['name']}", "--format=%i %T %r").splitlines()
    return sorted(job for line in lines if (job := line.split(maxsplit=2))[0] in handle.ids)


def _cluster_name() -> str:
    match = re.search(r"^ClusterName *= *(\S+)", call("scontrol", "show", "config"), re.MULTILINE)
    return match[1] if match else ""
