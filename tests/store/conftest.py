"""The store's tests run against each kind of server, and always through the proxy."""

import time
import uuid

import pytest

from orchestrator.store.filesystem import retry_for
from tests.support.emulators import AZURITE, azurite, google_storage, with_sas
from tests.support.fixtures import proxied
from tests.support.seaweed import BUCKET, CREDENTIALS, WEED, seaweedfs
from tests.support.shared import unavailable

S3 = ["moto", pytest.param("seaweed", marks=pytest.mark.cluster)]
REMOTE = [*S3, "gcs", pytest.param("azure", marks=pytest.mark.cluster)]


@pytest.fixture(autouse=True)
def little_patience():
    """So that a test fails in seconds, not after ten minutes."""
    with retry_for(10):
        yield


@pytest.fixture(scope="session")
def seaweed_server(tmp_path_factory):
    if not WEED.exists():
        unavailable("needs weed, which `make services` installs")
    with seaweedfs(folder := tmp_path_factory.mktemp("seaweed")) as environment:
        # A new master makes its second volume only after 15 seconds. A write that waits for it would be sent again.
        deadline = time.monotonic() + 30
        while len(list(folder.glob("models_*.dat"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.2)
        yield environment["AWS_ENDPOINT_URL"]


@pytest.fixture
def moto(bucket, s3_proxy):
    return f"{bucket}/store", s3_proxy


@pytest.fixture
def seaweed(seaweed_server):
    with proxied(seaweed_server, lambda url: CREDENTIALS | {"AWS_ENDPOINT_URL": url}) as proxy:
        yield f"{BUCKET}/{uuid.uuid4().hex}", proxy


@pytest.fixture(scope="session")
def azure_server(tmp_path_factory):
    if not AZURITE.exists():
        unavailable("needs Azurite, which `make services` installs")
    with azurite(tmp_path_factory.mktemp("azurite")) as endpoint:
        yield endpoint


@pytest.fixture
def azure(azure_server):
    with proxied(azure_server, lambda url: {"AZURE_STORAGE_CONNECTION_STRING": with_sas(url)}) as proxy:
        yield f"az://models/{uuid.uuid4().hex}", proxy


@pytest.fixture
def gcs(tmp_path):
    anonymous = {"CLOUDSDK_CONFIG": str(tmp_path), "GOOGLE_APPLICATION_CREDENTIALS": ""}  # None of this machine's.
    with google_storage() as server, proxied(server, lambda url: anonymous | {"STORAGE_EMULATOR_HOST": url}) as proxy:
        yield "gs://models/store", proxy


@pytest.fixture(params=S3)
def s3(request, short_pauses):
    """The URL of an empty folder, and the proxy that stands before it."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=REMOTE)
def remote(request, short_pauses):
    """The same in each kind of object store."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["local", *REMOTE])
def any_store(request, tmp_path):
    return str(tmp_path / "store") if request.param == "local" else request.getfixturevalue(request.param)[0]
