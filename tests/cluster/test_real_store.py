"""What leases and manifests rely on, on a real server."""

import pytest

from orchestrator.store.folder import Folder
from tests.support.seaweed import BUCKET

pytestmark = pytest.mark.cluster


def test_an_exclusive_write_refuses_a_rival_and_accepts_its_own_retry(real_s3):
    folder = Folder(BUCKET)
    for _ in range(2):
        folder.write("manifest", b"first", exclusive=True)
    with pytest.raises(FileExistsError):
        folder.write("manifest", b"second", exclusive=True)
    assert folder.read("manifest") == b"first"
