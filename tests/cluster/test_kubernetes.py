"""A real API server with KubeRay's schema. There is no operator, so the tests set a job's status as it would."""

import json

import pytest
import yaml

from orchestrator.launch.launcher import VARIABLE, JobSpec
from tests.cluster.services import QUICK_TO_PLAN, kubectl
from tests.support.command import orchestrator
from tests.support.ranks import ROOT
from tests.support.seaweed import BUCKET, CREDENTIALS

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("api_server", "s3_for_machines")]

SHIPPED = ROOT / "cluster" / "kubernetes.yaml"
AWKWARD = "1e3 $(HOME) `x` \"a\" 'b' {c}: #d é"


def submit(folder, *arguments, profile=SHIPPED):
    return orchestrator("submit", *QUICK_TO_PLAN, f"store={BUCKET}/k", *arguments, "--cluster", profile, cwd=folder)


def test_the_shipped_profile_makes_a_job_that_status_and_cancel_follow(tmp_path):
    refused = submit(tmp_path)
    assert refused.returncode == 2
    assert "secret/orchestrator-store, which is not in the namespace" in refused.stderr
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "orchestrator-store"}}
    kubectl("create", "--filename=-", text=json.dumps(secret | {"stringData": CREDENTIALS}))

    name = f"name={json.dumps(AWKWARD)}"
    run, job_id, _ = submit(tmp_path, name, "--json").json.values()
    assert run == f"{BUCKET}/k/runs/{AWKWARD}"
    stored = kubectl("get", "rayjob", job_id, "--output=json").stdout
    assert CREDENTIALS["AWS_SECRET_ACCESS_KEY"] not in stored
    (head,) = json.loads(stored)["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"]
    (order,) = [entry["value"] for entry in head["env"] if entry["name"] == VARIABLE]
    assert JobSpec.from_json(order).config["name"] == AWKWARD

    def status_when(deployment, **more):
        patch = json.dumps({"status": {"jobDeploymentStatus": deployment, **more}})
        kubectl("patch", "rayjob", job_id, "--subresource=status", "--type=merge", "--patch", patch)
        return orchestrator("status", run, "--json", cwd=tmp_path).json

    assert status_when("Initializing")["state"] == "queued"
    assert "is queued already" in submit(tmp_path, name).stderr
    failed = status_when("Failed", message="no such image")
    assert (failed["state"], failed["job"]["state"]) == ("failed", "Failed: no such image")
    assert status_when("Running")["state"] == "starting"

    assert orchestrator("cancel", run, "--json", cwd=tmp_path).json["cancelled"]
    assert job_id not in kubectl("get", "rayjobs").stdout
    assert orchestrator("status", run, "--json", cwd=tmp_path).json["state"] == "cancelled"


def test_the_server_accepts_each_pod_that_the_operator_would_make(tmp_path):
    """Inside a RayJob, a pod is checked only for its shape."""
    profile = yaml.safe_load(SHIPPED.read_text()) | {
        "service_account": "trainer",
        "image_pull_secrets": ["registry"],
        "volumes": [{"claim": "datasets", "path": "/data"}],
        "labels": {"example.org/queue": "n"},
        "annotations": {"note": AWKWARD},
        "env": {"A": "0o7", "B": "1e3", "C": "y"},
    }
    profile["gpu"] |= {"spot": True, "tolerations": [{"key": "a", "value": "b"}]}
    (tmp_path / "full.yaml").write_text(json.dumps(profile))
    manifest = submit(tmp_path, "--dry-run", profile="full.yaml").stdout
    accepted = kubectl("create", "--dry-run=server", "--output=json", "--filename=-", text=manifest).stdout
    cluster = json.loads(accepted)["spec"]["rayClusterSpec"]
    kubectl("create", "serviceaccount", "trainer")
    kubectl("label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted")
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", **group["template"]}
        pod["metadata"]["name"] = "pod"
        if group is cluster["headGroupSpec"]:
            autoscaler = {"securityContext": cluster["autoscalerOptions"].get("securityContext")}
            pod["spec"]["containers"].append({"name": "autoscaler", "image": "a"} | autoscaler)
        kubectl("create", "--dry-run=server", "--filename=-", text=json.dumps(pod))
        assert [entry["value"] for entry in pod["spec"]["containers"][0]["env"][:3]] == ["0o7", "1e3", "y"]
    submitter = {"apiVersion": "v1", "kind": "Pod", **json.loads(accepted)["spec"]["submitterPodTemplate"]}
    kubectl("create", "--dry-run=server", "--filename=-", text=json.dumps(submitter | {"metadata": {"name": "pod"}}))


def test_a_lost_head_fails_the_submitter_and_so_is_retried_before_kuberay_gives_up(tmp_path):
    kubectl("create", "serviceaccount", "default", check=False)
    spec = yaml.safe_load(submit(tmp_path, "--dry-run").stdout)["spec"]
    pod = {"apiVersion": "v1", "kind": "Pod", **spec["submitterPodTemplate"], "metadata": {"name": "pod"}}
    admitted = json.loads(kubectl("create", "--dry-run=server", "-o=json", "-f=-", text=json.dumps(pod)).stdout)["spec"]
    # The submitter may have been on the head's node, which Kubernetes takes 50 seconds to miss.
    evicted = 50 + max(entry.get("tolerationSeconds", 0) for entry in admitted["tolerations"])
    assert evicted < 100
    probe = admitted["containers"][0]["livenessProbe"]
    failed = (probe["failureThreshold"] + 1) * probe["periodSeconds"] + probe["terminationGracePeriodSeconds"]
    # A Job waits 10 and then 20 seconds between its three pods. A quarter of KubeRay's 300 is left for them to start.
    assert max(evicted, failed) + 10 + failed + 20 + failed <= 225


def test_a_namespace_that_forbids_what_rdma_needs_says_so_at_once(tmp_path):
    kubectl("create", "namespace", "guarded")
    kubectl("label", "namespace", "guarded", "pod-security.kubernetes.io/enforce=baseline")
    kubectl("create", "serviceaccount", "default", "--namespace=guarded")
    profile = {"kind": "kubernetes", "image": "a", "namespace": "guarded", "gpu": {"gpus": 2}}
    profile["gpu"]["resources"] = {"rdma/hca": 1}
    (tmp_path / "p.yaml").write_text(json.dumps(profile))
    refused = submit(tmp_path, "name=rdma", profile="p.yaml")
    assert (refused.returncode, "IPC_LOCK" in refused.stderr) == (2, True), refused.stderr
    kubectl("label", "--overwrite", "namespace", "guarded", "pod-security.kubernetes.io/enforce=privileged")
    assert submit(tmp_path, "name=rdma", profile="p.yaml").returncode == 0


def test_what_the_server_refuses_and_a_store_that_no_pod_sees_are_mistakes_in_the_input(tmp_path):
    (tmp_path / "p.yaml").write_text("{kind: kubernetes, image: a, cpu: {}, spec: {backofLimit: 1}}")
    misspelt = submit(tmp_path, "name=misspelt", profile="p.yaml")
    assert (misspelt.returncode, "spec.backofLimit" in misspelt.stderr) == (2, True), misspelt.stderr
    local = submit(tmp_path, "store=here", profile="p.yaml")
    assert (local.returncode, "only this machine can see" in local.stderr) == (2, True), local.stderr
