"""The image that `make image` has built from `cluster/Dockerfile`."""

import json
import subprocess

import pytest
from packaging.requirements import Requirement

from orchestrator.launch.kubernetes import KubernetesLauncher, ray_job
from orchestrator.launch.launcher import JobSpec
from tests.cluster.conftest import need
from tests.cluster.image import BUILT, EXTRAS, IMAGE, buildah
from tests.support.shared import unavailable

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def inside():
    """Runs a command in a container, and returns what it prints."""
    need("buildah")
    if not BUILT.exists():
        unavailable("needs the image, which `make test-cluster` builds")
    container = buildah("from", "--pull-never", IMAGE, capture_output=True, text=True).stdout.strip()

    def run(*command, options=()):
        done = buildah("run", *options, container, "--", *command, check=False, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    yield run
    buildah("rm", container, stdout=subprocess.DEVNULL)


def test_it_asks_the_runtime_for_the_driver_and_cuda(inside):
    assert inside("printenv", "NVIDIA_VISIBLE_DEVICES", "NVIDIA_DRIVER_CAPABILITIES") == "all\ncompute,utility\n"


def test_a_login_shell_finds_the_driver_where_gke_mounts_it(inside, tmp_path):
    tmp_path.chmod(0o777)
    mounted = [f"--volume={tmp_path}:/usr/local/nvidia/lib64"]
    (tmp_path / "driver.c").write_text("int cuInit() { return 7; }")
    inside("sh", "-c", "cd /usr/local/nvidia/lib64 && gcc -shared -o libcuda.so.1 driver.c", options=mounted)
    program = "import ctypes; print(ctypes.CDLL('libcuda.so.1').cuInit())"
    assert inside("bash", "-lc", f'python -c "{program}"', options=mounted) == "7\n"


def test_nccl_would_find_the_verbs_library_and_its_providers(inside):
    program = (
        "from ctypes import CDLL; CDLL('libibverbs.so.1').ibv_get_device_list, CDLL('libmlx5.so.1').mlx5dv_init_obj"
    )
    inside("python", "-c", program)
    assert "mlx5.driver" in inside("ls", "/etc/libibverbs.d").split()


def test_every_extra_is_installed(inside):
    names = [Requirement(entry).name for entries in EXTRAS.values() for entry in entries]
    program = "import sys, importlib.metadata as m; print(*map(m.version, sys.argv[1:]))"
    assert len(inside("python", "-c", program, *names).split()) == len(names)


LOCKING = """
import ctypes, os, resource
resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))
buffer = ctypes.create_string_buffer(1 << 24)
print(os.getuid(), os.path.expanduser("~"), ctypes.CDLL(None).mlock(buffer, len(buffer)) == 0)
"""


def test_ray_in_a_pod_with_rdma_locks_memory_beyond_the_limit_and_is_not_root(inside, tmp_path):
    profile = KubernetesLauncher(kind="kubernetes", image="a", gpu={"resources": {"rdma/hca": 1}})
    manifest = ray_job(profile, JobSpec("run", {}, "s3://b/runs/a", "kubernetes"), {"train"})
    (group,) = manifest["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    pod = group["template"]["spec"]
    (container,) = pod["containers"]
    granted = "".join(f",+{name.lower()}" for name in container["securityContext"]["capabilities"].get("add", ()))
    user = pod["securityContext"].get("runAsUser", 1000)
    # As containerd does: a capability is in the bounding set, and so is in effect for root alone.
    runtime = ("setpriv", "--no-new-privs", f"--reuid={user}", "--inh-caps=-all", f"--bounding-set=-all{granted}")
    tmp_path.chmod(0o755)
    (tmp_path / "lock it.py").write_text(LOCKING)
    start = '--env=KUBERAY_GEN_RAY_START_CMD=python "/mnt/lock it.py"'
    command = container.get("command", ["bash", "-c", 'eval "$KUBERAY_GEN_RAY_START_CMD"'])
    options = ("--user=0", "--cap-add=CAP_IPC_LOCK", f"--volume={tmp_path}:/mnt", start)
    assert inside(*runtime, *command, options=options) == "1000 /home/orchestrator True\n"


@pytest.mark.ray
def test_the_command_takes_the_demo_to_a_model(inside):
    small = ("corpus.sources=[{docstrings: [rich]}]", "tokenizer.vocab_size=600", "train={steps: 2, workers: 1}")
    # The stand-in's pip compiles no bytecode, to save time.
    options = ["--env=PYTHONPYCACHEPREFIX=/tmp/bytecode"]
    printed = inside("orchestrator", "run", "quickstart", *small, "--until", "export", "--json", options=options)
    export = json.loads(printed)["stages"]["export"]["url"]
    assert inside("stat", "--format=%u", f"{export}/model.safetensors") == "1000\n"
