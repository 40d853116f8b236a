"""What `submit --dry-run` prints. The tests of `make test-cluster` hand the same to the real schedulers."""

import json
import re
import shlex
import subprocess
import sys
from dataclasses import replace

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.errors import InputError
from orchestrator.launch.kubernetes import RAY_START_OPTIONS, KubernetesLauncher
from orchestrator.launch.launcher import VARIABLE, JobSpec
from orchestrator.launch.slurm import SlurmLauncher, share_of
from orchestrator.launch.submit import dry_run, load_work
from orchestrator.store.filesystem import without_secrets
from tests.support import command
from tests.support.network import attempts_to_leave
from tests.support.ranks import ROOT

ORDER = JobSpec("run", {}, "s3://b/runs/a", "any", "0123abcd")
EVERYTHING = {"corpus", "tokenizer", "tokens", "train", "export"}
CHARACTERS = st.sampled_from("'\"\\$`(){}#%;&|*!\n\t :-yn0e") | st.characters(
    exclude_categories=["Cs"], min_codepoint=1
)
TEXTS = st.text(CHARACTERS).filter(lambda text: without_secrets(text) == text)


def ray_job(stages=EVERYTHING, order=ORDER, **keys):
    profile = KubernetesLauncher(**{"kind": "kubernetes", "image": "a", "cpu": {}} | keys)
    return yaml.safe_load(profile.render(order, stages))


def pods_of(manifest):
    cluster = manifest["spec"]["rayClusterSpec"]
    groups = (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])
    return {group.get("groupName", "head"): group["template"]["spec"] for group in groups}


def variables_of(pod):
    return {entry["name"]: entry["value"] for entry in pod["containers"][0]["env"]}


@pytest.mark.parametrize("kind", ["ray", "slurm", "kubernetes"])
def test_a_dry_run_needs_no_tools_contacts_nothing_and_writes_no_secret(tmp_path, private_network, kind):
    secrets = dict.fromkeys(("AWS_SECRET_ACCESS_KEY", "RAY_AUTH_TOKEN", "HF_TOKEN"), "very-secret")
    environment = secrets | {"PATH": str(tmp_path), "AWS_ENDPOINT_URL": "http://127.0.0.1:1"}
    arguments = ("quickstart", "store=s3://bucket/a", "train.steps=77", "--cluster", ROOT / "cluster" / f"{kind}.yaml")
    attempts = attempts_to_leave()
    result = command.orchestrator("submit", *arguments, "--dry-run", cwd=tmp_path, env=environment)
    assert result.returncode == 0, result.stderr
    assert re.search(r'steps"?: 77', result.stdout)
    assert "very-secret" not in result.stdout
    assert attempts_to_leave() == attempts


@pytest.mark.parametrize(
    "override", ["store=s3://me:pw@bucket/a", "corpus.sources=['https://example.org/a?X-Amz-Signature=pw']"]
)
def test_a_config_that_holds_a_secret_is_refused(override):
    with pytest.raises(InputError, match="holds a secret"):
        dry_run(load_work("quickstart", [override], None, False), SlurmLauncher(kind="slurm", cpu={}))


@given(TEXTS)
def test_any_text_comes_through_the_shell_unchanged(text):
    order = replace(ORDER, config={"name": text}, address=f"/store/runs/{text}")
    python = re.sub(r"[\x00-\x1f\x7f]", "", text) + "python"
    profile = SlurmLauncher(kind="slurm", cpu={}, env={"A": text}, python=python)
    (script,) = profile.scripts(order, EVERYTHING)
    report = f'\nprintf "%s\\0" "$A" "${VARIABLE}" "${{step[-5]}}"'
    printed = subprocess.run(["bash", "-c", script[: script.rindex("\nstopped=")] + report], capture_output=True)
    value, sent, program, _ = printed.stdout.decode().split("\0")
    assert (value, JobSpec.from_json(sent), program) == (text, order, python)


@given(TEXTS)
def test_any_text_comes_through_the_manifest_unchanged(text):
    manifest = ray_job(order=replace(ORDER, config={"name": text}, address=f"s3://b/runs/{text}"), env={"A": text})
    variables = variables_of(pods_of(manifest)["head"])
    assert "$" not in variables[VARIABLE] + variables["A"].replace("$$", "")
    assert (variables["A"].replace("$$", "$"), json.loads(variables[VARIABLE])["config"]["name"]) == (text, text)
    assert re.fullmatch(r"[a-z][a-z0-9-]{0,45}[a-z0-9]", manifest["metadata"]["name"])


@pytest.mark.parametrize(
    ("stages", "expected"),
    [
        (EVERYTHING, [("small", "tokens"), ("large", None)]),
        ({"corpus"}, [("small", None)]),
        ({"train", "export"}, [("large", None)]),
    ],
)
def test_slurm_asks_for_gpus_only_where_the_stages_need_them(stages, expected):
    profile = SlurmLauncher(kind="slurm", cpu={"partition": "small"}, gpu={"partition": "large", "gpus": 8})
    scripts = profile.scripts(ORDER, stages)
    found = [(re.search("partition=(.*)", s)[1], json.loads(re.search('"until": ([^,]*)', s)[1])) for s in scripts]
    assert found == expected
    assert ["--gres=gpu:8\n" in script for script in scripts] == [name == "large" for name, _ in expected]


def test_a_study_gets_a_job_for_its_data_and_one_for_its_arms():
    text = dry_run(
        load_work("cleaning", ["held_out=[a.txt]"], None, False), SlurmLauncher(kind="slurm", cpu={}, gpu={"gpus": 2})
    )
    orders = [JobSpec.from_json(shlex.split(line)[0]) for line in re.findall(f"export {VARIABLE}=(.*)", text)]
    assert [(order.task, order.until, order.last) for order in orders] == [
        ("sweep", "tokens", False),
        ("sweep", None, True),
    ]


@pytest.mark.parametrize(
    ("container", "words"),
    [
        (None, f"{sys.executable} -P -m orchestrator job"),
        ({"image": "a b.sif", "mounts": ["/s"]}, "apptainer exec --no-eval --nv --bind=/s 'a b.sif' python -P"),
        ({"runtime": "pyxis", "image": "a", "mounts": ["/s"]}, "--container-image=a --container-mounts=/s:/s python"),
    ],
)
def test_each_node_starts_in_the_container(container, words):
    assert words in SlurmLauncher(kind="slurm", gpu={}, container=container).render(ORDER, EVERYTHING)


def test_pyxis_is_asked_for_the_driver_in_the_gpu_job_alone():
    profile = SlurmLauncher(kind="slurm", cpu={}, gpu={}, container={"runtime": "pyxis", "image": "any"})
    report = "\nprintenv NVIDIA_VISIBLE_DEVICES NVIDIA_DRIVER_CAPABILITIES"
    seen = [
        subprocess.run(["bash", "-c", script[: script.rindex("\nstopped=")] + report], capture_output=True).stdout
        for script in profile.scripts(ORDER, EVERYTHING)
    ]
    assert seen == [b"void\ncompute,utility\n", b"all\ncompute,utility\n"]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("SLURM_CPUS_ON_NODE=64 SLURM_MEM_PER_NODE=0", (64, 0, None)),
        ("SLURM_CPUS_ON_NODE=2 SLURM_CPUS_PER_TASK=1 SLURM_MEM_PER_CPU=3 CUDA_VISIBLE_DEVICES=0", (1, 0, 3 << 20)),
        ("SLURM_CPUS_ON_NODE=8 SLURM_GPUS_ON_NODE=4 SLURM_MEM_PER_NODE=5", (8, 4, 5 << 20)),
        ("SLURM_CPUS_ON_NODE=8 SLURM_STEP_GPUS=2,3 CUDA_VISIBLE_DEVICES=0,1 SLURM_MEM_PER_GPU=4", (8, 2, 8 << 20)),
    ],
)
def test_ray_gets_what_slurm_has_granted(variables, expected):
    share = share_of(dict(pair.split("=") for pair in variables.split()))
    assert (share.cpus, share.gpus, share.memory_bytes) == expected


def test_gpu_pods_start_at_none_and_only_workers_are_on_spot_nodes():
    manifest = ray_job(cpu={"workers": 3}, gpu={"workers": 2, "gpus": 4, "spot": True, "grace_seconds": 60})
    groups = manifest["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    assert [(g["replicas"], g["minReplicas"], g["maxReplicas"]) for g in groups] == [(1, 0, 3), (0, 0, 2)]
    pods = pods_of(manifest)
    operators = {name: set(re.findall(r"'(NotIn|In)'", str(pod["affinity"]))) for name, pod in pods.items()}
    assert operators == {"head": {"NotIn"}, "cpu": {"NotIn"}, "gpu": {"In"}}
    drain = int(variables_of(pods["gpu"])["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
    assert drain < pods["gpu"]["terminationGracePeriodSeconds"] == 60
    order = JobSpec.from_json(variables_of(pods["head"])[VARIABLE])
    assert (order.cpus, order.gpus) == (6, 8)
    assert list(pods_of(ray_job({"corpus"}, gpu={}))) == ["head", "cpu"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"spec": {"backoffLimit": -1}}, "backoffLimit should be at least 0"),
        ({"spec": {"submissionMode": "K8sMode"}}, "did you mean 'K8sJobMode'"),
        ({"spec": {"runtimeEnvYAML": "a: ["}}, "should be a YAML mapping"),
        ({"spec": {"runtimeEnvYAML": "env_vars: {HF_TOKEN: a}"}}, "would hold a secret"),
        ({"spec": {"shutdownAfterJobFinishes": False}}, "need spec.shutdownAfterJobFinishes"),
        ({"spec": {"rayClusterSpec": {"workerGroupSpecs": [{"minReplicas": 2, "maxReplicas": 1}]}}}, "minReplicas"),
        ({"spec": {"rayClusterSpec": {"authOptions": {"mode": "disabled"}}}}, "should stay `mode: token`"),
        ({"spec": {"rayClusterSpec": None}}, "removes a field"),
        ({"spec": {"submissionMode": "SidecarMode", "submitterConfig": {}}}, "cannot go with SidecarMode"),
        ({"env": {"RAY_enable_autoscaler_v2": "1"}}, "is for KubeRay to set"),
        ({"cpu": {"ray_start": {"labels": "a=b"}}}, "KubeRay refuses this option"),
        ({"cpu": {"ray_start": {"num-cpu": 1}}}, "did you mean 'num-cpus'"),
        ({"cpu": {"ray_start": {"temp-dir": "/a b"}}}, "hands this to a shell unquoted"),
    ],
)
def test_what_the_api_server_would_wrongly_accept_is_refused(keys, message):
    with pytest.raises(InputError, match=re.escape(message)):
        ray_job(**keys)


def test_only_a_pod_that_is_granted_gpus_sees_any():
    seen = {name: variables_of(pod).get("NVIDIA_VISIBLE_DEVICES") for name, pod in pods_of(ray_job(gpu={})).items()}
    assert seen == {"head": "void", "cpu": "void", "gpu": None}


def test_ray_start_has_the_options_that_we_allow():
    from ray.scripts.scripts import start

    assert {f"--{name}" for name in RAY_START_OPTIONS} <= {name for option in start.params for name in option.opts}


def test_a_config_too_long_for_the_environment_is_refused():
    with pytest.raises(InputError, match="Put long lists in files"):
        replace(ORDER, config={"name": "a" * 130_000}).to_json()


def test_the_pod_that_submits_may_run_wherever_the_head_may():
    manifest = ray_job(image_pull_secrets=["key"], head={"node_selector": {"pool": "small"}}, secret="store")
    submitter, head = manifest["spec"]["submitterPodTemplate"]["spec"], pods_of(manifest)["head"]
    keys = ("imagePullSecrets", "nodeSelector", "affinity", "securityContext", "restartPolicy")
    assert [submitter[key] for key in keys] == [head[key] for key in keys]
    assert submitter["containers"][0].keys() == {"name", "image", "resources", "securityContext", "livenessProbe"}
    assert "submitterPodTemplate" not in ray_job(spec={"submissionMode": "SidecarMode"})["spec"]
