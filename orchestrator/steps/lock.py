"""`RUN/lock.json`: what a run resolved its config to. It is also how a run's results are found from its address."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from orchestrator.errors import InputError
from orchestrator.steps.result import check_format
from orchestrator.store.filesystem import absolute
from orchestrator.store.folder import Folder

_NAME = "lock.json"
_FORMAT = 1


@dataclass(frozen=True)
class Lock:
    unfinished: bool = False
    """While true, the next run keeps to `steps`, whatever has happened to the sources or to our versions."""
    config: dict[str, Any] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)
    """The paths and URLs in the config. When one changes, the inputs are looked up again."""
    steps: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By step name: `kind`, `version`, `settings`, `needs` and `inputs`, and the `fingerprint` of those."""

    @classmethod
    def read(cls, run: str) -> Lock:
        """The run's lock, or an empty one for a run that has never started."""
        stored = Folder(run).read_json(_NAME)
        if stored is None:
            return cls()
        check_format(f"{run}/{_NAME}", stored.pop("format", None), _FORMAT)
        return cls(**stored)

    def write(self, run: Folder) -> None:
        run.write_json(_NAME, {"format": _FORMAT, **asdict(self)})


def step_url(store: str, kind: str, fingerprint: str) -> str:
    return f"{store.rstrip('/')}/{kind}/{fingerprint}"


def find_training(run: str) -> Folder:
    """The folder of a run's `train` stage, finished or not."""
    run = absolute(run).rstrip("/")
    steps = Lock.read(run).steps
    if not steps:
        raise InputError(f"{run} is no run: it has no {_NAME}. A run's address is <store>/runs/<name>")
    if "train" not in steps:
        raise InputError(f"{run} has no `train` section")
    return Folder(step_url(run.rsplit("/", 2)[0], "train", steps["train"]["fingerprint"]))
