"""A real S3 server on this machine."""

import json
import os
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.ranks import ROOT, free_ports

SERVICES = Path(os.environ.get("SERVICES_BIN", ROOT / ".services" / "bin"))
WEED = SERVICES / "weed"
CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "test-key-id",
    "AWS_SECRET_ACCESS_KEY": "test-secret-key",
    "AWS_DEFAULT_REGION": "us-east-1",
}
BUCKET = "s3://models"


@contextmanager
def seaweedfs(folder, ip="127.0.0.1"):
    """Yields the environment with which a client reaches `BUCKET`."""
    import boto3
    from botocore.config import Config

    key, secret, region = CREDENTIALS.values()
    identity = {"name": "test", "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
    Path(folder, "identities.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{service}.port{kind}" for service in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    options = {
        "dir": folder,
        "ip": ip,
        "ip.bind": ip,
        "s3.config": f"{folder}/identities.json",
        **ports,
    }
    options |= {"master.volumeSizeLimitMB": 1024, "volume.max": 64, "s3.port.iceberg": 0}
    with open(Path(folder, "weed.log"), "w") as log:
        command = [WEED, "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
        server = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
    endpoint = f"http://{ip}:{ports['s3.port']}"
    once = Config(retries={"total_max_attempts": 1}, request_checksum_calculation="when_required")
    client = boto3.client(
        "s3", region, endpoint_url=endpoint, aws_access_key_id=key, aws_secret_access_key=secret, config=once
    )
    try:
        deadline, name = time.monotonic() + 120, BUCKET.removeprefix("s3://")
        while True:
            try:
                if not client.list_buckets()["Buckets"]:
                    client.create_bucket(Bucket=name)
                client.put_object(Bucket=name, Key="ready", Body=b"ready")
                break
            except Exception:
                assert server.poll() is None and time.monotonic() < deadline, Path(log.name).read_text()[-2000:]
                time.sleep(0.5)
        yield CREDENTIALS | {"AWS_ENDPOINT_URL": endpoint}
    finally:
        server.kill()
        server.wait()
