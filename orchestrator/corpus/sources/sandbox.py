"""Runs extractors in a child process, so that a page that crashes or hangs native code costs that page alone."""

from __future__ import annotations

import atexit
import json
import os
import resource
import signal
import subprocess
import sys
import warnings
from contextlib import suppress
from functools import cache
from pkgutil import resolve_name
from typing import IO

from orchestrator.corpus.sources.records import Drop

EXTRACTORS = {
    "precise": "orchestrator.corpus.sources.html:extract_precise",
    "wikitext": "orchestrator.corpus.sources.wikitext:extract",
}
"""Functions from a page to its text, which may raise `Drop`. They are imported only in the sandbox."""


CPU_SECONDS = 20.0
"""CPU time and not the clock, so that a busy machine drops no more pages than an idle one."""
MEMORY_BYTES = 800 << 20
FAILED = "extraction_failed"
_TEXT, _DROP = b"T", b"D"


class Sandbox:
    def __init__(self, function: str, cpu_seconds: float = CPU_SECONDS) -> None:
        self._command = [sys.executable, "-P", "-m", __name__, function, str(cpu_seconds)]
        self._child: subprocess.Popen[bytes] | None = None

    def __call__(self, page: str) -> str:
        # Twice, because a child that was killed from outside says nothing about the page.
        for _ in range(2):
            child = self._child or self._start()
            assert child.stdin and child.stdout
            with suppress(BrokenPipeError):
                _send(child.stdin, page.encode(errors="replace"))
            if answer := _receive(child.stdout):
                if answer.startswith(_DROP):
                    raise Drop(*json.loads(answer[1:]))
                return answer[1:].decode()
            status = child.wait()
            self.close()
            if status == -signal.SIGPROF:
                raise Drop("timeout", f"extraction took over {self._command[-1]} s of CPU time")
        raise Drop(FAILED, f"the extractor crashed with status {status}")

    def close(self) -> None:
        if child := self._child:
            self._child = None
            child.kill()
            with suppress(BrokenPipeError), child:
                pass

    def _start(self) -> subprocess.Popen[bytes]:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        self._child = child = subprocess.Popen(
            self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, pipesize=_pipe_size()
        )
        assert child.stdout
        if _receive(child.stdout) is None:
            self.close()
            raise RuntimeError(f"the extractor {self._command[-2]} does not start; its error is in the log")
        return child


def extract_in_sandbox(extractor: str, page: str) -> str:
    return _sandbox(extractor)(page)


@cache
def _sandbox(extractor: str) -> Sandbox:
    sandbox = Sandbox(EXTRACTORS[extractor])
    atexit.register(sandbox.close)
    return sandbox


def _pipe_size() -> int:
    """A pipe that holds a whole page saves switching between the processes, where the system allows one."""
    with suppress(OSError), open("/proc/sys/fs/pipe-max-size") as limit:
        return min(int(limit.read()), 256 << 10)
    return -1


def _send(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(len(message).to_bytes(4) + message)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> bytes | None:
    size = pipe.read(4)
    message = pipe.read(int.from_bytes(size))
    return message if len(size) == 4 and len(message) == int.from_bytes(size) else None


def _serve(function: str, cpu_seconds: float) -> None:
    """Ends when the parent does, since that closes the pipe."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must not be taken for an answer.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    warnings.filterwarnings("ignore", "SOCKS support")  # From trafilatura's downloader, which is not used.
    extract = resolve_name(function)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError, OSError):  # Not every system has this limit, and it may be lower already.
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    _send(answers, b"")
    while (page := _receive(sys.stdin.buffer)) is not None:
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        try:
            answer = _TEXT + extract(page.decode()).encode(errors="replace")
        except Drop as drop:
            answer = _DROP + json.dumps([drop.reason, drop.cause]).encode()
        except Exception as error:
            answer = _DROP + json.dumps([FAILED, f"the extractor raised {error!r:.200}"]).encode()
        _send(answers, answer)


if __name__ == "__main__":
    with suppress(BrokenPipeError):
        _serve(sys.argv[1], float(sys.argv[2]))
