"""Processes that see one folder through different mounts, each of which caches what it has looked up, as NFS does."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.support.ranks import ROOT
from tests.support.shared import unavailable

pytestmark = pytest.mark.cluster

PRELUDE = """
import sys, time
from orchestrator.errors import LeaseLostError
from orchestrator.store import lease
from orchestrator.store.folder import Folder
store, name = Folder(sys.argv[1]), sys.argv[2]
"""


@pytest.fixture
def machine(tmp_path):
    """Starts a script with a mount and a process table of its own, which both go when it ends."""
    if os.geteuid() or not shutil.which("bindfs") or not os.path.exists("/dev/fuse"):
        unavailable("needs root, FUSE and bindfs, which `make services` installs")
    (tmp_path / "server").mkdir()

    def start(name, script):
        (mount := tmp_path / name).mkdir()
        shell = 'bindfs --no-allow-other -o negative_timeout=60,entry_timeout=60 "$0" "$1" && shift && exec "$@"'
        alone = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        command = [*alone, "sh", "-c", shell, tmp_path / "server", mount, sys.executable, "-uc", PRELUDE + script]
        process = subprocess.Popen([*command, mount, name], cwd=ROOT, stdin=-1, stdout=-1, text=True)
        processes.enter_context(process)
        processes.callback(process.kill)
        return process

    with ExitStack() as processes:
        yield start


def test_holders_take_turns(machine, tmp_path):
    script = f"""
lease._BEATS_PER_EXPIRY = 300
print("ready"), input()
for _ in range(10):
    with lease.hold(store / "leases", lambda holder: None), open("{tmp_path}/turns", "a", 1) as turns:
        print(name, file=turns), time.sleep(0.05), print(name, file=turns)
    time.sleep(0.05)
"""
    processes = [machine(name, script) for name in "ab"]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 2
    for process in processes:
        print(file=process.stdin, flush=True)
    assert [process.wait(25) for process in processes] == [0, 0]
    turns = (tmp_path / "turns").read_text().split()
    assert turns[::2] == turns[1::2] and len(turns) == 40 and sorted(turns) != turns != sorted(turns)[::-1]


def test_a_paused_holder_sees_its_successor_though_its_mount_remembers_that_there_was_none(machine, tmp_path):
    script = """
with lease.hold(store / "leases", print, expiry={}) as fence:
    print(Folder(store.url, fence).write("result", name.encode()).size), input()
    try:
        Folder(store.url, fence).write("result", name.encode())
    except LeaseLostError:
        print("fenced")
"""
    old = machine("old", script.format(1e6))
    assert old.stdout.readline() == "3\n"
    assert machine("successor", script.format(0.3)).stdout.readline() == "9\n"
    assert old.communicate("\n", 20)[0] == "fenced\n"
    assert (tmp_path / "server/result").read_text() == "successor"
