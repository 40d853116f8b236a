"""Machines made of namespaces. Each has its own network, host name, processes and disk, and no way out.

They hang on a bridge in the tests' own private network, which has no route to anywhere else.
"""

import os
import shlex
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.ranks import ROOT

GATEWAY = "10.77.0.1"
_BRIDGE = "machines"
_HOSTS = "127.0.0.1 localhost\n" + "".join(f"10.77.0.{10 + number} n{number}\n" for number in range(1, 10))


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


class Machine:
    def __init__(self, number, folder, shared):
        self.name, self.ip = f"n{number}", f"10.77.0.{10 + number}"
        self.disk = folder / self.name
        """What the machine has as /tmp, the only place where it writes."""
        (self.disk / "home").mkdir(parents=True)
        (self.disk / "hosts").write_text(_HOSTS)
        # The software may itself be installed under /tmp.
        kept = {path for path in map(Path, (ROOT, sys.prefix, sys.base_prefix, *shared)) if path.is_relative_to("/tmp")}
        steps = [["hostname", self.name], ["mount", "--bind", self.disk / "hosts", "/etc/hosts"]]
        for path in sorted(kept):
            inside = self.disk / path.relative_to("/tmp")
            inside.mkdir(parents=True, exist_ok=True)
            steps.append(["mount", "--bind", path, inside])
        steps += [
            ["mount", "--rbind", self.disk, "/tmp"],
            ["mount", "-t", "tmpfs", "-o", "size=2g", "none", "/dev/shm"],
            ["mount", "-t", "tmpfs", "-o", "ro", "none", "/sys/fs/cgroup"],  # slurmd must not touch the real ones.
            ["ip", "link", "set", "lo", "up"],
        ]
        script = " && ".join(shlex.join(map(str, step)) for step in steps) + " && echo up && cat; true"
        namespaces = ("--net", "--uts", "--mount", "--pid", "--mount-proc", "--fork", "--kill-child")
        self._holder = subprocess.Popen(
            ["unshare", *namespaces, "bash", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd="/",
        )
        assert (said := self._holder.stdout.readline()) == b"up\n", said
        (self._init,) = psutil.Process(self._holder.pid).children()
        self._started = []
        link = f"to{self._init.pid}"
        ip(f"link add {link} type veth peer name eth0 netns {self._init.pid}")
        ip(f"link set {link} master {_BRIDGE} up")
        self.run("sh", "-c", f"ip address add {self.ip}/24 dev eth0 && ip link set eth0 up")

    def command(self, *words):
        enter = ("nsenter", f"--target={self._init.pid}", "--net", "--uts", "--mount", "--pid")
        return [*enter, "env", "--chdir=/tmp/home", "HOME=/tmp/home", "TMPDIR=/tmp", *map(str, words)]

    def run(self, *words):
        subprocess.run(self.command(*words), check=True)

    def start(self, log, *words):
        """Starts a service, and returns a function that gives the process."""
        with (self.disk / log).open("a") as output:
            outer = subprocess.Popen(self.command(*words), stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        self._started.append(outer)
        return lambda: psutil.Process(outer.pid).children()[0]

    def processes(self, title):
        """The machine's processes that have `title` in their command line."""
        found, own = [], os.readlink(f"/proc/{self._init.pid}/ns/pid")
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if os.readlink(f"/proc/{process.pid}/ns/pid") == own and title in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def kill(self):
        """As if the plug were pulled: the kernel ends every process of a namespace with its first."""
        with suppress(psutil.Error):
            self._init.kill()
        self._holder.communicate()
        for process in self._started:
            process.wait()


@contextmanager
def bridge():
    ip(f"link add {_BRIDGE} type bridge")
    try:
        ip(f"address add {GATEWAY}/24 dev {_BRIDGE}")
        ip(f"link set {_BRIDGE} up")
        yield
    finally:
        ip(f"link delete {_BRIDGE}")


@contextmanager
def machines(folder, shared=()):
    """Yields a function that adds a machine. The folders in `shared` stand for a network file system."""
    started = []

    def add():
        started.append(Machine(len(started) + 1, folder, shared))
        return started[-1]

    try:
        yield add
    finally:
        for machine in started:
            if machine._holder.returncode is None:
                machine.kill()
