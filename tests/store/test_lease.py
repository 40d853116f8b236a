import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator.errors import LeaseLostError
from orchestrator.store import lease
from orchestrator.store.folder import Folder


def refuse(holder):
    raise BlockingIOError(holder)


def test_holders_never_overlap(any_store, monkeypatch):
    if any_store.startswith("s3://bucket"):
        pytest.skip("moto checks a condition and writes in two steps")
    monkeypatch.setattr(lease, "_BEATS_PER_EXPIRY", 150)  # Quick looks, and no expiry on a slow disk.
    inside, most = [], []

    def work(number):
        with lease.hold(Folder(any_store), lambda holder: None):
            inside.append(number)
            time.sleep(0.02)
            most.append(len(inside))
            inside.remove(number)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(12)))
    assert most == [1] * 12


def test_a_lease_whose_answer_was_lost_is_ours_and_no_rivals(remote):
    url, proxy = remote
    proxy.plan(["lost_answer"])
    with lease.hold(Folder(url), refuse) as fence:
        assert (fence, proxy.injected) == (f"{url}/000002.json", ["lost_answer"])
        assert not Folder(url).read_json("000001.json")["released"]


def test_a_living_holder_is_named_and_keeps_the_lease_past_its_expiry(any_store):
    leases = Folder(any_store)
    with lease.hold(leases, refuse, expiry=1) as fence:
        time.sleep(1.2)
        with pytest.raises(BlockingIOError, match="process"), lease.hold(leases, refuse, expiry=10):
            pass
        Folder(any_store, fence).check_fence()


def test_a_silent_holder_is_replaced_and_can_commit_nothing_more(any_store):
    leases = Folder(any_store) / "leases"
    # A heart this slow stands for a driver that is paused, or cut off from the store.
    with lease.hold(leases, refuse, expiry=1e6) as old_fence:
        with lease.hold(leases, refuse, expiry=0.5) as new_fence:
            Folder(any_store, new_fence).write("out/manifest", b"new")
        stale = Folder(any_store, old_fence) / "out"
        for change in (lambda: stale.write("manifest", b"old"), lambda: stale.remove("manifest")):
            with pytest.raises(LeaseLostError):
                change()
        with pytest.raises(LeaseLostError), stale.writing("manifest") as stream:
            stream.write(b"old")
    assert Folder(any_store).read("out/manifest") == b"new"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_holder_that_died_on_this_machine_is_replaced_without_waiting(tmp_path):
    script = f"""
import os
from orchestrator.store import folder, lease
with lease.hold(folder.Folder({str(tmp_path)!r}), print):
    os._exit(0)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    with lease.hold(Folder(str(tmp_path)), refuse, expiry=3600) as fence:
        assert fence.endswith("000003.json")
