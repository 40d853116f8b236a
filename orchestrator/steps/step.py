"""A step, its finished result with the manifest, and the lock in which a run records its steps."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from orchestrator.errors import DamagedError, InputError
from orchestrator.steps.pages import Pages, locate
from orchestrator.store.filesystem import absolute, first_contact
from orchestrator.store.folder import Folder, StoredFile
from orchestrator.store.inputs import InputFile

STAGES = ("corpus", "tokenizer", "tokens", "train", "export", "evaluate", "report")


@dataclass(frozen=True, eq=False)
class Step:
    """Describes work without doing it. Making one must import nothing heavy, since `plan` and cached runs do so."""

    name: str
    """Unique within a run. A stage's last step has the stage's name."""
    stage: str
    kind: str
    """The store's folder for all results of this kind."""
    version: int
    """Goes up when the same settings and inputs give another result."""
    settings: Mapping[str, Any]
    """Every value that shapes the result, by dotted config key. See `Section.identity`."""
    build: str
    """`module:function`. It takes a `Job`, fills `job.output` and returns a JSON summary for the manifest."""
    needs: tuple[Step, ...] = ()
    find_inputs: Callable[[], list[InputFile]] = field(default=list)
    """Looks up the files from outside the store that the step reads. Their sizes and digests enter the fingerprint."""
    downloads: Mapping[str, str] = field(default_factory=dict)
    """By config key, a URL that the step reads though it is no input. Every node is checked for access to it."""
    notes: list[str] = field(default_factory=list)
    """What `find_inputs` has to tell the user, once it has run."""
    argument: Any = None
    """Tells `build` which part of the config this step stands for. It is no part of the fingerprint."""
    config_key: str = ""
    """The part of the config whose paths `find_inputs` looks up. By default, all of it."""
    check: Callable[[], None] = lambda: None
    """Raises InputError for what is too slow to check with the config. It runs before Ray starts, unless cached."""
    ranks: int = 0
    """The fewest ranks that the step needs at once."""
    concurrent: bool = False
    """It does its work in one `compute.call`, and may be built while others like it are."""
    extends: Callable[[Result], InputFile | None] | None = None
    """Takes an earlier result of the same needs and inputs. Returns the part of it that this step can go on from,
    which becomes its last input, under the name `EXTENDED`.
    """
    grows: Callable[[Mapping[str, Any], Mapping[str, Any], list[bool]], bool] | None = None
    """Takes an earlier record of this step, today's, and whether each need is itself grown. Says whether the earlier
    result holds the start of today's. It then becomes the step's last input, under the name `EXTENDED`.
    """
    head_start: str | None = None
    """`module:function`. While the step's first need is being built, this is called again and again on spare room, with
    an empty manifest for that need. It does some of the work that is possible so far, and leaves it for `build`.
    """
    adopted_from: str | None = None
    """The URL of a finished result to use in place of building one."""


EXTENDED = "extended"

MANIFEST = "manifest.json"
MANIFEST_FORMAT = 2
FILE_LISTS = "files/"
"""A file with this prefix lists further files, as a manifest does. So a manifest is short, however many there are."""


def check_format(url: str, found: Any, newest: int) -> None:
    """Refuses a stored file from a later release, which this one would misread."""
    if not isinstance(found, int) or found > newest:
        raise InputError(f"{url} has format {found}, and this release reads up to {newest}: upgrade orchestrator")


def describe_files(files: Mapping[str, StoredFile]) -> dict[str, Any]:
    """Files as a manifest lists them: by relative name, so that a store can be moved."""
    return {name: {"size": files[name].size, "checksum": files[name].checksum} for name in sorted(files)}


def locate_files(folder: Folder, described: Mapping[str, Any]) -> dict[str, StoredFile]:
    return {
        name: StoredFile(folder.url_of(name), entry["size"], entry["checksum"]) for name, entry in described.items()
    }


@dataclass(frozen=True)
class Result:
    url: str
    manifest: dict[str, Any]

    @classmethod
    def open(cls, url: str) -> Result | None:
        """The result at `url`, or None while it is unfinished."""
        try:
            manifest = Folder(url).read_json(MANIFEST)
        except DamagedError as error:
            raise DamagedError(f"{error}. Remove that file, and the step is built again") from None
        if manifest is None:
            return None
        check_format(f"{url}/{MANIFEST}", manifest.get("format"), MANIFEST_FORMAT)
        return cls(url, manifest)

    @property
    def summary(self) -> dict[str, Any]:
        return self.manifest["summary"]

    @cached_property
    def files(self) -> dict[str, StoredFile]:
        files, unread = dict(self.top_files), [self.top_files]
        while unread:
            for name, file in unread.pop().items():
                if name.startswith(FILE_LISTS):
                    unread.append(locate_files(Folder(self.url), json.loads(file.read())))
                    files |= unread[-1]
        return files

    @cached_property
    def top_files(self) -> dict[str, StoredFile]:
        """Those that the manifest itself lists: all but the shards of a large step."""
        return locate_files(Folder(self.url), self.manifest["files"])

    def folder(self, prefix: str) -> dict[str, StoredFile]:
        """The files whose names start with `prefix`, by the rest of their names."""
        return {name.removeprefix(prefix): file for name, file in self.files.items() if name.startswith(prefix)}

    def shard_file(self, entry: Mapping[str, Any]) -> StoredFile:
        """For an entry of a list in the summary. Those of format 1 have only the file's name."""
        return locate(self.url, dict(entry)) if "checksum" in entry else self.files[entry["name"]]

    @cached_property
    def shards(self) -> Pages:
        return Pages(self.url, self.summary["shards"])

    def files_under(self, prefix: str) -> list[StoredFile]:
        """The files whose names start with `prefix`, in the order of their names."""
        return [self.files[name] for name in sorted(self.files) if name.startswith(prefix)]


_INNER = "model"
"""A trial and a training keep their model's files in this folder."""


def recorded_files(url: str) -> dict[str, StoredFile]:
    """The files of the folder by name, or none where it is neither a finished step nor the `model/` of one."""
    url = url.rstrip("/")
    parent, _, name = url.rpartition("/")
    folder, prefix = (Folder(parent), f"{_INNER}/") if name == _INNER and _is_step(parent) else (Folder(url), "")
    if not _is_step(folder.url):
        return {}
    files = locate_files(folder, folder.read_json(MANIFEST)["files"])
    return {name.removeprefix(prefix): file for name, file in files.items() if name.startswith(prefix)}


def _is_step(url: str) -> bool:
    manifest = Folder(url).read_json(MANIFEST)
    return isinstance(manifest, dict) and "fingerprint" in manifest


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


@dataclass(frozen=True)
class StoredRun:
    """A run as any machine finds it from its address, `<store>/runs/<name>`."""

    store: str
    url: str
    lock: Lock

    @classmethod
    def open(cls, address: str) -> StoredRun:
        url = absolute(address).rstrip("/")
        with first_contact(f"{url} cannot be read"):
            lock = Lock.read(url)
        if not lock.steps:
            raise InputError(f"{url} is no run: it has no {_NAME}. A run's address is <store>/runs/<name>")
        return cls(store_of(url), url, lock)

    def url_of(self, step: str) -> str:
        """Where a step's result is, or will be."""
        record, adopted = self.lock.steps[step], self.lock.places.get(f"{step}.from", "")
        return adopted.rstrip("/") or step_url(self.store, record["kind"], record["fingerprint"])

    def result(self, step: str) -> Result | None:
        """None where the run has no such step, or has not finished it."""
        return Result.open(self.url_of(step)) if step in self.lock.steps else None

    @property
    def training(self) -> Folder:
        """The folder of the `train` stage, finished or not."""
        if "train" not in self.lock.steps:
            raise InputError(f"{self.url} has no `train` section")
        return Folder(self.url_of("train"))


def store_of(address: str) -> str:
    """The store that holds a run, a study or a step."""
    return Folder(address).parent.parent.url
