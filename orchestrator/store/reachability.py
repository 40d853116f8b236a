"""Whether a machine reaches the store, and the files that a run will read."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from orchestrator.errors import StoppedError, some_of
from orchestrator.store.filesystem import is_local, retry_for, without_secrets
from orchestrator.store.folder import Folder
from orchestrator.store.remote import RemoteFile

_RETRY_SECONDS = 15
# A network file system may take a moment to show a new file.
_LOOKS_AT_THE_MARK = 5


@dataclass(frozen=True)
class Target:
    url: str
    key: str | None
    """The config key that names it."""


@dataclass(frozen=True)
class Fault:
    target: Target
    cause: str
    unseen: bool = False
    may_pass: bool = False

    def explain(self, url: str, nodes: Sequence[str]) -> str:
        where = some_of(nodes)
        if self.unseen and is_local(url):
            remedy = "Use a bucket or a folder that every node mounts"
            also = "" if self.target.key == "store" else ", or `orchestrator submit`, which uploads small inputs"
            return f"only the head can see {url}: it is not on {where}. {remedy}{also}"
        remedy = "" if is_local(url) else ". Every node needs the network, the endpoint and the credentials for it"
        return f"{url} cannot be reached from {where}: {self.cause}{remedy}"


@contextmanager
def marked(folder: Folder) -> Iterator[Target]:
    """Leaves a new file, which a folder of the same name on another machine's own disk cannot have."""
    name = f"mark-{uuid.uuid4().hex}"
    folder.write(name, b"mark")
    try:
        yield Target(folder.url_of(name), "store")
    finally:
        folder.remove(name)


@dataclass(frozen=True)
class Probe:
    """To be called on a node. It returns what is wrong there."""

    mark: Target
    targets: tuple[Target, ...] = ()

    def __call__(self) -> list[Fault]:
        faults = []
        for target in (self.mark, *self.targets):
            try:
                with retry_for(_RETRY_SECONDS, if_busy=4 * _RETRY_SECONDS):
                    self._use_store() if target == self.mark else _read_a_byte(target.url)
            except Exception as error:  # Each fsspec back end raises its own client's errors.
                cause = without_secrets(str(getattr(error, "strerror", None) or error.__cause__ or error))
                faults.append(
                    Fault(target, cause, isinstance(error, FileNotFoundError), isinstance(error, StoppedError))
                )
        return faults

    def _use_store(self) -> None:
        folder, _, name = self.mark.url.rpartition("/")
        for _ in range(_LOOKS_AT_THE_MARK):
            if Folder(folder).exists(name):
                with marked(Folder(folder)):
                    return
            time.sleep(0.5)
        raise FileNotFoundError("a file that the head has just written is not there")


def _read_a_byte(url: str) -> None:
    with open(url, "rb") if is_local(url) else RemoteFile(url, request_bytes=1) as file:
        file.read(1)
