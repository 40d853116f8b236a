"""Fixtures that several packages' tests share."""

import os
import uuid
from contextlib import contextmanager

import fsspec
import pytest

from tests.support.proxy import FaultyProxy
from tests.support.ranks import free_port
from tests.support.seaweed import CREDENTIALS
from tests.support.training import Workshop


@pytest.fixture(scope="session")
def workshop(tmp_path_factory):
    """A store that already holds a small corpus of real text, its tokenizer and its tokens."""
    return Workshop(tmp_path_factory.mktemp("workshop"))


@pytest.fixture(scope="session")
def s3_server():
    from moto.server import ThreadedMotoServer

    port = free_port()
    server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (CREDENTIALS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}).items():
            patch.setenv(name, value)
        yield os.environ["AWS_ENDPOINT_URL"]
    server.stop()


@pytest.fixture
def bucket(s3_server):
    """The URL of a new, empty bucket."""
    import boto3

    name = f"bucket-{uuid.uuid4().hex[:8]}"
    boto3.client("s3").create_bucket(Bucket=name)
    return f"s3://{name}"


@contextmanager
def proxied(endpoint, environment):
    """A proxy before `endpoint`, which this process and its children reach through `environment(proxy.url)`."""

    def forget_clients(kind=fsspec.AbstractFileSystem):
        kind.clear_instance_cache()
        for special in kind.__subclasses__():
            forget_clients(special)

    with FaultyProxy(endpoint) as proxy, pytest.MonkeyPatch.context() as patch:
        for name, value in environment(proxy.url).items():
            patch.setenv(name, value)
        forget_clients()
        yield proxy
    forget_clients()


@pytest.fixture
def s3_proxy(s3_server, bucket):
    with proxied(s3_server, lambda url: CREDENTIALS | {"AWS_ENDPOINT_URL": url}) as proxy:
        yield proxy


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr("orchestrator.store.filesystem.random.uniform", lambda low, high: 0.01)


@pytest.fixture(params=["local", "s3"])
def any_store(request, tmp_path):
    return str(tmp_path / "store") if request.param == "local" else f"{request.getfixturevalue('bucket')}/store"
