import os
import shutil
from contextlib import contextmanager

import pytest
import s3fs

from tests.cluster.machines import GATEWAY, bridge
from tests.cluster.services import BIN, kubernetes
from tests.conftest import ISOLATED
from tests.support.seaweed import SERVICES, seaweedfs
from tests.support.shared import shared_data, unavailable


def need(*programs):
    if not ISOLATED:
        unavailable("needs a private network namespace")
    for program in programs:
        if not shutil.which(program):
            unavailable(f"needs {os.path.basename(program)}, which `make test-cluster` installs")


@contextmanager
def used_for_s3(folder, ip):
    need(SERVICES / "weed")
    with seaweedfs(folder, ip) as environment, pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        yield environment["AWS_ENDPOINT_URL"]
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def real_s3(tmp_path_factory):
    """The endpoint of a SeaweedFS server, which this process and its children then use for `s3://`."""
    with used_for_s3(tmp_path_factory.mktemp("seaweed"), "127.0.0.1") as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def network():
    """A bridge for machines. Yields a patch of the environment, which those machines will inherit."""
    need("ip", "unshare", "nsenter")
    if os.geteuid():
        unavailable("needs root, to make machines out of namespaces")
    with bridge(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", os.pathsep.join([str(BIN), os.environ["PATH"]]))
        patch.setenv("RAY_worker_niceness", "0")  # Or else all the services of all the machines come first.
        yield patch


@pytest.fixture(scope="module")
def s3_for_machines(network, tmp_path_factory):
    with used_for_s3(tmp_path_factory.mktemp("seaweed"), GATEWAY) as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def api_server(network, tmp_path_factory):
    need(SERVICES / "kube-apiserver", "openssl")
    folder = tmp_path_factory.mktemp("kubernetes")
    (folder / "bin").mkdir()
    (folder / "bin" / "kubectl").symlink_to(SERVICES / "kubectl")
    network.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)
    network.setenv("KUBECONFIG", str(folder / "config"))
    network.setenv("KUBECACHEDIR", str(folder / "cache"))
    with kubernetes(folder, shared_data("kuberay/ray.io_rayjobs.yaml.gz")):
        yield
