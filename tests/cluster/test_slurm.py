"""Real SLURM on three machines that share one folder. The third is only in the partition `wide`."""

import json
import re
import subprocess
from functools import partial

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
    """The shared folder, and the machines."""
    need("slurmctld", "slurmd", "sbatch", "munged")
    shared = tmp_path_factory.mktemp("shared")
    network.setenv("SLURM_CONF", str(shared / "slurm.conf"))
    with machines(tmp_path_factory.mktemp("machines"), [shared]) as add_machine:
        nodes = [add_machine() for _ in range(3)]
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
    shared, (*nodes, _) = slurm
    (shared / "small.yaml").write_text(SMALL)
    settings = (f"train={{steps: {STEPS}, workers: 2, zero_stage: 2}}", "model.dropout=0.1")
    one_cpu = {"cpus": 1, "memory": "3G", "time": "20:00"}
    cluster = profile(shared, cpu=one_cpu, gpu=one_cpu | {"nodes": 2, "gpus": 0})
    run = Folder(f"{shared}/store/runs/{AWKWARD}")
    arguments = ("submit", "small.yaml", *settings, f"name={json.dumps(AWKWARD)}", *cluster, "--wait", "--json")

    output = partial(output_of, shared, "it-s")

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
    assert "failed, and training goes on" not in output()
    assert status_of(other_run)["state"] == "finished"
    assert len(waiting.json["job_ids"]) == 2
    until(lambda: tool("squeue", "--noheader") == "")
    assert "JobState=COMPLETED" in tool("scontrol", "show", "job", job)
    assert [(node.processes("ray"), list(node.disk.glob("ray-*"))) for node in nodes] == [([], [])] * 2
    assert not (shared / "hacked").exists()
    losses = [line["loss"] for line in read_metrics(StoredRun.open(run.url).training)]
    assert losses == workshop.train(*settings).column("loss")


def output_of(shared, name):
    return "".join(path.read_text() for path in sorted(shared.glob(f"{name}-*.out")))


def test_a_frozen_rank_is_named_and_restarted_and_its_node_is_left_out(slurm, workshop):
    shared, (_, bad, spare) = slurm
    (shared / "small.yaml").write_text(SMALL)
    settings = (f"train={{steps: {STEPS}, workers: 2, zero_stage: 2}}", "model.dropout=0.1")
    how = ("name=frozen", "store=frozen", "train.max_restarts=1", "checkpoint.every_steps=10")
    cluster = profile(shared, gpu={"partition": "wide", "nodes": 2, "gpus": 0, "cpus": 1, "memory": "3G"})
    run, output = Folder(f"{shared}/frozen/runs/frozen"), partial(output_of, shared, "frozen")

    with Started("submit", "small.yaml", *settings, *how, *cluster, "--wait", cwd=shared) as waiting:
        waiting.wait_until(lambda: "\ntrain\n" in output() and status_of(run)["last_checkpoint"])
        (rank,) = bad.processes("RayTrainWorker")
        rank.suspend()
        waiting.wait_until(lambda: output().count("\ntrain\n") == 2, 180)
        assert not rank.is_running()
        job = status_of(run)["job"]["ids"][-1]
        tool("scancel", "--batch", "--signal=USR1", job)
        waiting.wait_until(lambda: spare.processes("RayTrainWorker"))
        assert {"ExcNodeList=n2", "NodeList=n[1,3]"} <= set(tool("scontrol", "show", "job", job).split())
        assert waiting.wait() == 0, waiting.stderr + output()

    assert re.search(r"train: rank \d on n2 is frozen\n(    \S+:\d+ in \S+\n){3}", waiting.stderr), waiting.stderr
    assert output().index("preflight: an all-reduce over 2 ranks reaches") < output().index("corpus: done")
    status = status_of(run)
    assert status["restarts"] == 2
    assert 0.3 < status["share_lost_to_restarts"] < 1
    losses = [line["loss"] for line in read_metrics(StoredRun.open(run.url).training)]
    assert losses == workshop.train(*settings).column("loss")


def test_the_preflight_names_a_node_without_the_store_and_no_requeue_meets_it_again(slurm):
    shared, (*_, blind) = slurm
    (store := shared / "unmounted").mkdir()
    blind.run("mount", "-t", "tmpfs", "none", store)
    cluster = profile(shared, cpu={"partition": "wide", "nodes": 3, "cpus": 1, "memory": "3G"})
    arguments = (*QUICK_TO_PLAN, "name=blind", f"store={store}", "--until", "corpus", *cluster, "--wait", "--json")
    done = orchestrator("submit", *arguments, cwd=shared)
    assert (done.returncode, f"{store} is not on n3" in done.stderr) == (75, True), done.stderr
    assert output_of(shared, "blind").count("SLURM has no room for this job without n3") == 1


def test_a_node_with_a_slow_link_is_named(slurm):
    shared, (*_, slow) = slurm
    cluster = profile(shared, gpu={"partition": "wide", "nodes": 3, "gpus": 0, "cpus": 1, "memory": "3G"})
    slow.run("sh", "-c", "tc qdisc add dev eth0 root tbf rate 200mbit burst 256kb latency 50ms")
    try:
        done = orchestrator("doctor", "--store", "links", *cluster, "--json", cwd=shared)
    finally:
        slow.run("sh", "-c", "tc qdisc delete dev eth0 root")
    assert done.returncode == 1, done.stderr
    remedy = json.loads(done.stdout)["checks"][-1]["remedy"]
    assert re.fullmatch(r"n3 reaches its neighbours at 0.02\d* GB/s, and other nodes at [\d.]+", remedy)
