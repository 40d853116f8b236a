"""Real SLURM on two machines that share one folder."""

import json
import re
import subprocess

import pytest

from orchestrator.launch.launcher import JobSpec
from orchestrator.launch.slurm import SlurmLauncher, share_of
from orchestrator.launch.status import status_of
from orchestrator.steps.step import StoredRun
from orchestrator.store.folder import Folder
from orchestrator.training.metrics import read_metrics
from tests.cluster.conftest import need
from tests.cluster.machines import machines
from tests.cluster.services import QUICK_TO_PLAN, start_slurm
from tests.support.command import Started, orchestrator
from tests.support.training import SMALL
from tests.support.waiting import until

pytestmark = [pytest.mark.cluster, pytest.mark.ray]

AWKWARD = 'it\'s $(touch hacked) `id` "a" #b %j \\ é'
STEPS = 400  # Enough to outlast two signals that are each heard late.


@pytest.fixture(scope="module")
def slurm(network, tmp_path_factory):
    """The shared folder, and the two machines."""
    need("slurmctld", "slurmd", "sbatch", "munged")
    shared = tmp_path_factory.mktemp("shared")
    network.setenv("SLURM_CONF", str(shared / "slurm.conf"))
    with machines(tmp_path_factory.mktemp("machines"), [shared]) as add_machine:
        nodes = [add_machine(), add_machine()]
        start_slurm(shared, *nodes)
        yield shared, nodes


def tool(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def profile(folder, **keys):
    usual = {"kind": "slurm", "interface": "eth0", "save_seconds": 30, "env": {"TMPDIR": "/tmp", "HOME": "/tmp/home"}}
    path = folder / f"profile-{len(list(folder.glob('profile-*')))}.yaml"
    path.write_text(json.dumps(usual | keys))
    return "--cluster", path


def test_what_slurm_would_refuse_is_refused_before_any_job_is_queued(slurm):
    shared, _ = slurm
    cluster = profile(shared, cpu={}, gpu={"partition": "missing", "gpus": 0})
    refused = orchestrator("submit", *QUICK_TO_PLAN, *cluster, cwd=shared)
    assert (refused.returncode, "invalid partition" in refused.stderr) == (2, True), refused.stderr
    assert tool("squeue", "--noheader") == ""


def test_cancel_takes_both_queued_jobs_away(slurm):
    shared, _ = slurm
    cluster = profile(shared, cpu={}, gpu={"gpus": 0}, options=["--hold", f"--comment={AWKWARD}"])
    submitted = orchestrator("submit", *QUICK_TO_PLAN, *cluster, "--json", cwd=shared).json
    assert tool("squeue", "--noheader", "--format=%k").splitlines() == [AWKWARD] * 2
    assert status_of(Folder(submitted["run"]))["state"] == "queued"
    assert orchestrator("cancel", submitted["run"], cwd=shared).returncode == 0
    assert tool("squeue", "--noheader") == ""
    assert status_of(Folder(submitted["run"]))["state"] == "cancelled"


def submitted_with(variables, folder, **keys):
    """Submits a job whose step only writes down its environment. Returns the handle and that file."""
    step, seen = folder / "step", folder / "environment"
    seen.unlink(missing_ok=True)
    step.write_text(f"#!/bin/sh\nenv >{seen}.part && mv {seen}.part {seen}\n")
    step.chmod(0o755)
    launcher = SlurmLauncher(kind="slurm", python=str(step), env={"TMPDIR": "/tmp"}, **keys)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for pair in variables.split():
            patch.setenv(*pair.split("="))
        return launcher.start(JobSpec("run", {}, "runs/inherited", "slurm", "0"), {"corpus"}), seen


@pytest.mark.parametrize(
    "variables",
    [
        "SLURM_MEM_PER_CPU=100",
        "SLURM_CPUS_PER_TASK=1 SRUN_CPUS_PER_TASK=1 SLURM_GPUS_ON_NODE=4 SLURM_JOB_GPUS=0",
        "SBATCH_PARTITION=urgent SBATCH_MEM_PER_NODE=100 SBATCH_EXPORT=NONE",
    ],
)
def test_a_job_gets_what_the_profile_says_whatever_the_shell_has_set(slurm, variables):
    shared, _ = slurm
    handle, seen = submitted_with(f"{variables} CREDENTIAL=a", shared, cpu={"partition": "normal", "memory": "3G"})
    until(lambda: SlurmLauncher.poll(handle).state == "ended")
    assert seen.exists(), (shared / f"inherited-0-{handle.ids[0]}.out").read_text()
    environment = dict(re.findall(r"^(\w+)=(.*)", seen.read_text(), re.MULTILINE))
    share = share_of(environment)
    assert (share.cpus, share.gpus, share.memory_bytes) == (2, 0, 3 << 30)
    assert (environment["SLURM_JOB_PARTITION"], environment["CREDENTIAL"]) == ("normal", "a")


def test_a_sites_default_fills_a_gap_and_no_variable_hides_a_job(slurm, monkeypatch):
    shared, _ = slurm
    variables = "SBATCH_PARTITION=urgent SBATCH_TIMELIMIT=7 SBATCH_NO_REQUEUE=1"
    handle, _ = submitted_with(variables, shared, cpu={"time": "20:00"}, options=["--hold"])
    try:
        shown = set(tool("scontrol", "show", "job", *handle.ids).split())
        with monkeypatch.context() as patch:
            for name in ("SQUEUE_PARTITION", "SCANCEL_PARTITION"):
                patch.setenv(name, "normal")
            state = SlurmLauncher.poll(handle).state
            SlurmLauncher.stop(handle)
        assert (state, tool("squeue", "--noheader")) == ("queued", "")
        assert {"Partition=urgent", "TimeLimit=00:20:00", "Requeue=1"} <= shown
    finally:
        tool("scancel", *handle.ids)


def test_a_job_saves_and_is_requeued_at_its_time_limit_and_on_preemption(slurm, workshop):
    shared, nodes = slurm
    (shared / "small.yaml").write_text(SMALL)
    settings = (f"train={{steps: {STEPS}, workers: 2, zero_stage: 2}}", "model.dropout=0.1")
    one_cpu = {"cpus": 1, "memory": "3G", "time": "20:00"}
    cluster = profile(shared, cpu=one_cpu, gpu=one_cpu | {"nodes": 2, "gpus": 0})
    run = Folder(f"{shared}/store/runs/{AWKWARD}")
    arguments = ("submit", "small.yaml", *settings, f"name={json.dumps(AWKWARD)}", *cluster, "--wait", "--json")

    def output():
        return "".join(path.read_text() for path in sorted(shared.glob("it-s-*.out")))

    def training_after(starts):
        until(lambda: waiting.process.poll() is not None or output().count("\ntrain\n") == starts, 600, output)
        assert waiting.process.poll() is None, waiting.stderr + output()

    def requeued(times):
        until(lambda: f"Restarts={times}" in tool("scontrol", "show", "job", job), 300, output)
        until(lambda: tool("squeue", "-h", "-j", job, "-o", "%T") != "COMPLETING\n")
        status = status_of(run)
        assert status["state"] in ("queued", "starting"), output()
        assert 0 < status["step"] == status["last_checkpoint"] < STEPS, output()
        return status["step"]

    with Started(*arguments, cwd=shared) as waiting:
        waiting.wait_until(lambda: "Ray is up on 2 × 1 CPUs" in output())
        job = status_of(run)["job"]["ids"][-1]

        # A second job on the same two machines runs beside the first, and neither minds the end of the other.
        beside = profile(shared, cpu=one_cpu | {"nodes": 2})
        other = ("submit", "small.yaml", "name=other", "store=other", "--until", "corpus", *beside, "--json")
        other_run = Folder(orchestrator(*other, cwd=shared).json["run"])
        until(lambda: all(len(node.processes("raylet/raylet")) == 2 for node in nodes), 300, output)

        training_after(1)
        assert all(len(node.processes("RayTrainWorker")) == 1 for node in nodes)
        tool("scancel", "--batch", "--signal=USR1", job)  # What `--signal` sends before the time limit.
        first = requeued(1)

        training_after(2)
        tool("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
        second = requeued(2)
        assert waiting.wait() == 0, waiting.stderr + output()

    assert [f"resuming from step {step}\n" in waiting.stderr for step in (first, second)] == [True, True]
    assert "a worker failed" not in output()
    assert status_of(other_run)["state"] == "finished"
    assert len(waiting.json["job_ids"]) == 2
    until(lambda: tool("squeue", "--noheader") == "")
    assert "JobState=COMPLETED" in tool("scontrol", "show", "job", job)
    assert [(node.processes("ray"), list(node.disk.glob("ray-*"))) for node in nodes] == [([], [])] * 2
    assert not (shared / "hacked").exists()
    losses = [line["loss"] for line in read_metrics(StoredRun.open(run.url).training)]
    assert losses == workshop.train(*settings).column("loss")
