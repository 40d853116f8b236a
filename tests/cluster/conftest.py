import pytest
import s3fs

from tests.support.seaweed import WEED, seaweedfs
from tests.support.shared import unavailable


@pytest.fixture
def real_s3(private_network, tmp_path_factory, monkeypatch):
    """The endpoint of a SeaweedFS server, which this process and its children then use for `s3://`."""
    if not WEED.exists():
        unavailable("needs SeaweedFS, which `make test-cluster` installs")
    with seaweedfs(tmp_path_factory.mktemp("seaweed")) as environment:
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        yield environment["AWS_ENDPOINT_URL"]
    s3fs.S3FileSystem.clear_instance_cache()
