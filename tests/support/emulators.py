"""Azure Blob Storage and Google Cloud Storage on this machine. Each has a container or bucket called `models`."""

import base64
import io
import json
import os
import re
import subprocess
import threading
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from http.server import HTTPServer
from urllib.parse import parse_qs, urlsplit

from tests.support.ranks import free_port
from tests.support.seaweed import SERVICES

AZURITE = SERVICES.parent / "azurite" / "bin" / "azurite-blob"
ACCOUNT, ACCOUNT_KEY = "tests", base64.b64encode(b"the key of an account in the tests").decode()


@contextmanager
def azurite(folder):
    """Microsoft's own emulator. Yields its address."""
    from azure.storage.blob import BlobServiceClient

    port = free_port()
    options = ["--inMemoryPersistence", "--skipApiVersionCheck", "--disableTelemetry", "--silent"]
    command = [AZURITE.with_name("node"), AZURITE, "--blobHost", "127.0.0.1", "--blobPort", str(port), *options]
    environment = os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{ACCOUNT_KEY}"}
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert any("listens" in line for line in server.stdout)
            endpoint = f"http://127.0.0.1:{port}"
            BlobServiceClient.from_connection_string(with_key(endpoint)).create_container("models")
            yield endpoint
        finally:
            server.kill()


def with_key(endpoint, key=ACCOUNT_KEY):
    return f"AccountName={ACCOUNT};AccountKey={key};BlobEndpoint={endpoint}/{ACCOUNT}"


def with_sas(endpoint, permission="rwdlac"):
    """A connection string whose signature, unlike a key's, still holds when the proxy has changed a request."""
    from azure.storage.blob import generate_account_sas

    token = generate_account_sas(ACCOUNT, ACCOUNT_KEY, "sco", permission, datetime.now(UTC) + timedelta(days=1))
    return f"BlobEndpoint={endpoint}/{ACCOUNT};SharedAccessSignature={token}"


@contextmanager
def google_storage():
    """Yields the address of gcp-storage-emulator, with the one precondition added that we use and it lacks."""
    from gcp_storage_emulator.exceptions import NotFound
    from gcp_storage_emulator.handlers.buckets import create_bucket
    from gcp_storage_emulator.server import RequestHandler
    from gcp_storage_emulator.storage import Storage

    class Conditional(RequestHandler):
        def do_POST(self):
            if parse_qs(urlsplit(self.path).query).get("ifGenerationMatch") == ["0"]:
                self.rfile = io.BytesIO(body := self.rfile.read(int(self.headers["Content-Length"])))
                with suppress(NotFound):
                    self.storage.get_file_obj("models", json.loads(re.search(rb"\{.*\}", body)[0])["name"])
                    return self.send_error(412)
            return super().do_POST()

    create_bucket("models", storage := Storage(use_memory_fs=True))
    with HTTPServer(("127.0.0.1", 0), partial(Conditional, storage)) as server:  # One request at a time.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
