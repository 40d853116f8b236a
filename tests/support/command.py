"""Drives the real `orchestrator` command."""

import json
import os
import subprocess
import sys
import uuid
from contextlib import suppress

import psutil

from tests.support.waiting import until

COMMAND = (sys.executable, "-m", "orchestrator")


def _machine(pid="self"):
    return os.readlink(f"/proc/{pid}/ns/pid") if sys.platform == "linux" else None


class Started:
    """A running command. As a context manager it ends whatever the command leaves behind."""

    def __init__(self, *arguments, cwd, env=None, command=COMMAND):
        self._mark = uuid.uuid4().hex
        self._files = [os.path.join(cwd, f".{self._mark}.{name}") for name in ("out", "err")]
        with open(self._files[0], "w") as out, open(self._files[1], "w") as err:
            self.process = subprocess.Popen(
                [*command, *map(str, arguments)],
                cwd=cwd,
                # Ray's processes overwrite their environment with their title unless told not to.
                env=os.environ | {"STARTED_BY_TEST": self._mark, "SPT_NOENV": "1"} | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()

    @property
    def stdout(self):
        with open(self._files[0]) as stream:
            return stream.read()

    @property
    def stderr(self):
        with open(self._files[1]) as stream:
            return stream.read()

    @property
    def json(self):
        assert self.process.returncode == 0, self.stderr
        return json.loads(self.stdout)

    def processes(self, title=""):
        """The live processes that this command started, orphans included, with `title` in their command line."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                # A batch job inherits the mark, but runs on another machine.
                ours = process.environ().get("STARTED_BY_TEST") == self._mark and _machine(process.pid) == _machine()
                if ours and title in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def wait(self, timeout=600):
        return self.process.wait(timeout)

    def wait_until(self, condition, timeout=600):
        """Returns the first true value of `condition()`."""

        def reached():
            if value := condition():
                return value
            assert self.process.poll() is None, f"it ended early, with status {self.process.returncode}:\n{self.stderr}"
            return None

        return until(reached, timeout, lambda: self.stderr, every=0.05)


def orchestrator(*arguments, cwd, env=None, command=COMMAND):
    """Runs the command to its end. The result has `returncode`, `stdout`, `stderr`, `json` and `left_behind`."""
    with Started(*arguments, cwd=cwd, env=env, command=command) as started:
        started.returncode = started.wait()
        started.left_behind = started.processes()
    return started
