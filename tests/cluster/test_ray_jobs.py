"""Two Ray nodes with no disk in common, and SeaweedFS. The last test takes the cluster apart."""

import json
import os
import re
import secrets
import shutil
import signal
import subprocess

import pytest

from orchestrator.checkpoints.catalog import checkpoint_folder
from orchestrator.checkpoints.reader import Checkpoint
from orchestrator.launch.kubernetes import KubernetesLauncher, ray_job
from orchestrator.launch.launcher import JobSpec
from orchestrator.launch.status import status_of
from orchestrator.steps.step import Lock, StoredRun
from orchestrator.store.folder import Folder
from orchestrator.training.metrics import read_metrics
from tests.cluster.machines import machines
from tests.cluster.services import BIN, QUICK_TO_PLAN, RayCluster, kubectl
from tests.docs.pages import write_extending_example
from tests.support.command import Started, orchestrator
from tests.support.ranks import ROOT
from tests.support.seaweed import BUCKET, CREDENTIALS
from tests.support.shared import shared_data
from tests.support.training import SMALL, Workshop
from tests.support.waiting import until

pytestmark = [pytest.mark.cluster, pytest.mark.ray]

STORE = f"{BUCKET}/ray"
TEXT = "corpus: {sources: [texts], languages: [], filters: [], dedup: []}\n"


@pytest.fixture(scope="module")
def cluster(network, s3_for_machines, tmp_path_factory):
    network.setenv("RAY_AUTH_TOKEN", token := secrets.token_hex(32))
    with machines(tmp_path_factory.mktemp("machines")) as add_machine:
        started = RayCluster(add_machine, token)
        started.worker = started.wait_for(started.add_worker())
        yield started


@pytest.fixture
def laptop(cluster, tmp_path):
    """A folder that no node sees, with a profile, a config and its input."""
    (tmp_path / "ray.yaml").write_text(f"{{kind: ray, address: '{cluster.address}'}}")
    (tmp_path / "text.yaml").write_text(f"store: {STORE}\n{TEXT}")
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts" / "a [1].jsonl").write_text('{"text": "A text on a laptop."}\n')
    return tmp_path


def ray_job_submit(cluster, *arguments, cwd):
    command = [BIN / "ray", "job", "submit", f"--address={cluster.address}"]
    return Started(*arguments, cwd=cwd, command=command, env={"PYTHONUNBUFFERED": "1"})


def from_the_checkout(cluster, script, *arguments, cwd):
    with ray_job_submit(cluster, f"--working-dir={ROOT}", "--", "python", script, *arguments, cwd=cwd) as job:
        return job.wait(), job.stdout


def through_the_manifest(cluster, folder, *arguments):
    """Submits to the API server, and does as the operator would with the RayJob that it has stored."""
    profile = {"kind": "kubernetes", "image": "a", "cpu": {"workers": 2, "cpus": 1}, "env": {"A_SETTING": "1"}}
    (folder / "kubernetes.yaml").write_text(json.dumps(profile))
    submitted = orchestrator("submit", *arguments, "--cluster", "kubernetes.yaml", "--json", cwd=folder).json
    name = submitted["job_id"]
    spec = json.loads(kubectl("get", "rayjob", name, "--output=json").stdout)["spec"]
    (head,) = spec["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"]
    runtime = json.dumps({"env_vars": {entry["name"]: entry["value"] for entry in head["env"]}})
    running = json.dumps({"status": {"jobDeploymentStatus": "Running"}})
    kubectl("patch", "rayjob", name, "--subresource=status", "--type=merge", "--patch", running)
    options = (f"--submission-id={name}", f"--runtime-env-json={runtime}")
    return submitted, ray_job_submit(cluster, *options, "--", *spec["entrypoint"].split(), cwd=folder)


def test_a_checkout_runs_with_plain_ray_job_submit_but_not_on_the_heads_own_disk(cluster, laptop):
    (cluster.head.disk / "a.jsonl").write_text('{"text": "A text on the head."}\n')
    for overrides, reason in [
        ((), "only the head can see"),
        (("store=/tmp/store",), "store: only the head can see /tmp/store: it is not on n2"),
        ((f"store={STORE}", "corpus.sources=[/tmp/a.jsonl]"), "only the head can see /tmp/a.jsonl: it is not on n2"),
    ]:
        status, output = from_the_checkout(cluster, "jobs/run.py", *QUICK_TO_PLAN, *overrides, cwd=laptop)
        assert (status, reason in output) == (1, True), output
    assert {job["driver_exit_code"] for job in cluster.get("/api/jobs/") if job["submission_id"]} == {2}

    Folder(BUCKET).write("a.jsonl", b'{"text": "A text in the bucket."}\n')
    overrides = (
        f"store={STORE}",
        f"corpus.sources=[{BUCKET}/a.jsonl]",
        "corpus={filters: [], dedup: [], languages: []}",
    )
    status, output = from_the_checkout(cluster, "jobs/corpus.py", *QUICK_TO_PLAN, *overrides, cwd=laptop)
    assert status == 0, output
    assert status_of(Folder(f"{STORE}/runs/quickstart"))["state"] == "finished"


def test_submit_uploads_its_inputs_and_waits_for_the_result(cluster, laptop):
    arguments = ("submit", "text.yaml", "--cluster", "ray.yaml", "--wait", "--json")
    wrong_token = orchestrator(*arguments, cwd=laptop, env={"RAY_AUTH_TOKEN": "0" * 64})
    assert (wrong_token.returncode, "refuses this machine's token" in wrong_token.stderr) == (2, True)

    wrong_field = orchestrator(*arguments, "corpus.sources=[{path: texts, text_field: body}]", cwd=laptop)
    assert (wrong_field.returncode, "corpus.sources.0.text_field" in wrong_field.stderr) == (2, True), (
        wrong_field.stderr
    )

    done = orchestrator(*arguments, cwd=laptop, env={"RAY_API_SERVER_ADDRESS": "http://127.0.0.1:1"})
    assert done.json["state"] == "finished"
    assert "corpus: done in" in done.stderr
    assert "corpus: done in" in orchestrator("logs", done.json["run"], "--follow", cwd=laptop).stdout
    assert orchestrator("plan", "text.yaml", "--json", cwd=laptop).json["stages"]["corpus"]["cached"]
    assert orchestrator(*arguments, cwd=laptop).json["job_id"] is None


def test_a_mistake_stops_the_job_on_kubernetes_so_that_it_is_not_retried(cluster, api_server, laptop):
    mistake = ("name=mistake", "corpus.sources=[{path: texts, text_field: body}]")
    submitted, job = through_the_manifest(cluster, laptop, "text.yaml", *mistake)
    with job:
        job.wait()
    assert cluster.get(f"/api/jobs/{submitted['job_id']}")["status"] == "STOPPED"
    status = status_of(Folder(submitted["run"]))
    assert (status["state"], status["exit_status"]) == ("failed", 2)


@pytest.mark.parametrize("through", ["ray job submit", pytest.param("submit", marks=pytest.mark.exhaustive)])
def test_a_users_package_adds_an_objective_an_optimizer_and_a_task(cluster, laptop, through):
    """The package and the config of docs/extending.md, which no node has installed."""
    (laptop / "work").mkdir()
    write_extending_example(laptop / "work")
    Folder(BUCKET).write("stars.tsv", (laptop / "work/stars.tsv").read_bytes())
    store, table = f"{STORE}-{len(through)}", f"{BUCKET}/stars.tsv"
    overrides = (f"store={store}", "train.steps=4", f"evaluate.tasks.stars={{train: '{table}', test: '{table}'}}")
    if through == "submit":
        done = orchestrator(
            "submit", "mine.yaml", *overrides, "--cluster", "../ray.yaml", "--wait", cwd=laptop / "work"
        )
        assert done.returncode == 0, done.stderr
    else:
        command = ("--working-dir=work", "--", "python", "-m", "orchestrator", "run", "mine.yaml", *overrides)
        with ray_job_submit(cluster, *command, cwd=laptop) as job:
            assert job.wait() == 0, job.stdout
    run = StoredRun.open(f"{store}/runs/mine")
    train = run.result("train")
    assert (train.summary["workers"], train.summary["objective"]) == (2, "mylab.objective:SmoothedMaskedLM")
    assert Checkpoint(checkpoint_folder(run.training, 4)).shapes("momentum_buffer")
    assert "close_enough" in run.result("evaluate").summary["model"]["tasks"]["stars"]["metrics"]


def test_the_submitters_probe_needs_no_token_and_fails_without_a_head(cluster):
    profile = KubernetesLauncher(kind="kubernetes", image="a", cpu={})
    submitter = ray_job(profile, JobSpec("run", {}, f"{STORE}/runs/a", "kubernetes"), {"corpus"})["spec"]
    command = submitter["submitterPodTemplate"]["spec"]["containers"][0]["livenessProbe"]["exec"]["command"]

    def passes(machine):
        environment = {"PATH": os.environ["PATH"], "RAY_DASHBOARD_ADDRESS": f"{machine.ip}:8265"}
        return subprocess.run(command, env=environment).returncode == 0

    assert (passes(cluster.head), passes(cluster.worker)) == (True, False)


def test_doctor_checks_both_nodes(cluster, laptop):
    report = orchestrator("doctor", "text.yaml", "--cluster", "ray.yaml", "--json", cwd=laptop).json
    found = {entry["check"]: entry["found"] for entry in report["checks"]}
    assert list(found) == ["versions", "devices", "store", "shared memory", "all-reduce"]
    assert found["all-reduce"].startswith("2 ranks on 2 nodes, over gloo, at ")


@pytest.mark.exhaustive
def test_a_checkout_trains_on_a_stored_corpus_and_builds_none(cluster, laptop):
    Folder(BUCKET).write("small.yaml", f"store: {STORE}-apart\n{SMALL}".encode())
    config = f"{BUCKET}/small.yaml"
    status, output = from_the_checkout(cluster, "jobs/train.py", config, cwd=laptop)
    assert (status, "corpus: done" in output) == (1, False), output
    for script, ending in (("jobs/corpus.py", "corpus: done"), ("jobs/train.py", "export: done")):
        status, output = from_the_checkout(cluster, script, config, cwd=laptop)
        assert (status, ending in output) == (0, True), output


@pytest.mark.exhaustive
def test_a_submitted_study_is_extended_from_a_checkout(cluster, laptop):
    study = "base: small.yaml\nvary: {objective.masking: [static, dynamic]}\nseeds: [0]\n"
    for folder in (Folder(str(laptop)), Folder(f"{BUCKET}/studies")):
        folder.write("small.yaml", f"store: {STORE}-study\n{SMALL}".encode())
        folder.write("masks.yaml", study.encode())
    done = orchestrator("submit", "masks.yaml", "--cluster", "ray.yaml", "--wait", "--json", cwd=laptop)
    assert done.json["state"] == "finished", done.stderr

    def losses():
        return [run["scores"]["held_out_loss"] for run in Folder(done.json["run"]).read_json("report.json")["runs"]]

    first = losses()

    more = (f"{BUCKET}/studies/masks.yaml", "seeds=[0,1]")
    status, output = from_the_checkout(cluster, "jobs/sweep.py", *more, cwd=laptop)
    assert (status, len(first), len(losses())) == (0, 2, 4), output
    assert set(first) < set(losses())


def test_the_whole_pipeline_outlives_a_drained_node_and_a_killed_one(cluster, api_server, laptop):
    pages = shutil.copy(sorted(shared_data("web").glob("pages-*.warc.gz"))[-1], laptop)
    text = SMALL.replace("[{docstrings: [rich, pydantic]}]", f"['{pages}']\n  extractor: precise")
    text = text.replace("vocab_size: 600", "vocab_size: 600, sample_bytes: 200000")
    (laptop / "elastic.yaml").write_text(f"store: {STORE}\n{text}")
    settings = (
        "train={steps: 200, workers: {min: 1, max: 2}, zero_stage: 3, max_restarts: 3}",
        "checkpoint.every_steps=10",
    )
    submitted, job = through_the_manifest(cluster, laptop, "elastic.yaml", *settings)
    run = Folder(submitted["run"])

    def training_after(starts):
        """Waits until the ranks have been started so often, and have saved since."""
        job.wait_until(lambda: len(re.findall(r"^train$", job.stdout, re.MULTILINE)) == starts)
        saved = status_of(run)["last_checkpoint"]
        return job.wait_until(lambda: (now := status_of(run))["last_checkpoint"] != saved and now)

    with job:
        status = training_after(1)
        assert (status["state"], status["stage"]) == ("running", "train")
        assert cluster.head.processes("RayTrainWorker") and cluster.worker.processes("RayTrainWorker")
        cluster.worker.ray().send_signal(signal.SIGTERM)  # As Kubernetes tells a pod on a spot node.
        job.wait_until(lambda: "train: starting 1" in job.stdout)
        newcomer = cluster.add_worker()
        training_after(3)
        assert newcomer.processes("RayTrainWorker")
        newcomer.kill()
        assert job.wait() == 0, job.stdout

    sizes = [int(size) for size in re.findall(r"^train: starting (\d)", job.stdout, re.MULTILINE)]
    assert sizes[:3] + sizes[-1:] == [2, 1, 2, 1], job.stdout
    for reason in ("is being drained", "has grown", "failed, and training goes on", "export: done"):
        assert reason in job.stdout
    driver = cluster.get(f"/api/jobs/{submitted['job_id']}")["job_id"]
    tasks = [task for task in cluster.list("tasks") if (task["job_id"], task["name"]) == (driver, "_Worker.run")]
    assert len({task["node_id"] for task in tasks if task["state"] == "FINISHED"}) == 2
    assert not any(CREDENTIALS["AWS_SECRET_ACCESS_KEY"].encode() in run.read(name) for name in run.names())

    status = until(lambda: (now := status_of(run))["state"] == "finished" and now)
    assert (status["step"], status["last_checkpoint"]) == (200, 200)
    assert orchestrator("checkpoints", "pull", run.url, "model", "--json", cwd=laptop).json["step"] == 200
    (laptop / "alone").mkdir()
    unbroken = Workshop(laptop / "alone", text).train("train.steps=200")
    assert unbroken.training.url.endswith(Lock.read(run.url).steps["train"]["fingerprint"])
    losses = [line["loss"] for line in read_metrics(StoredRun.open(run.url).training)]
    assert losses == pytest.approx(unbroken.column("loss"), rel=1e-3)
