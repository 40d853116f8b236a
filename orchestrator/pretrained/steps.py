"""The step that copies a pretrained model into the store, and refuses one that would not load."""

from __future__ import annotations

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.checkpoints.reader import Checkpoint, write_model_folder
from orchestrator.config.section import is_hub_name
from orchestrator.errors import InputError
from orchestrator.pretrained import locating
from orchestrator.steps.job import Job
from orchestrator.steps.step import MANIFEST, Step, recorded_files
from orchestrator.store.filesystem import first_contact, without_secrets
from orchestrator.store.folder import Folder, StoredFile
from orchestrator.store.inputs import InputFile, open_input


def pretrained_step(name: str, source: str, config_key: str, stage: str, weights: bool = True, *, store: str) -> Step:
    """`source` is the `Pretrained` value of the setting `config_key`. The result loads with `from_pretrained`."""

    def find_inputs() -> list[InputFile]:
        with _blaming(source, config_key):
            if is_hub_name(source):
                return [locating.resolve(source, store, weights).as_input]
            return locating.find(source, weights)

    return Step(
        name=name,
        stage=stage,
        kind=locating.KIND,
        version=1,
        settings={"weights": weights} | ({"name": locating.split(source)[0]} if is_hub_name(source) else {}),
        build="orchestrator.pretrained.steps:build",
        find_inputs=find_inputs,
        argument=(str(source), config_key),
        config_key=config_key.rpartition(".")[0],
    )


def config_of(source: str, store: str, config_key: str | None = None) -> dict[str, Any]:
    """A model's config.json. No weights are read."""
    with _blaming(source, config_key):
        if is_hub_name(source):
            snapshot = locating.resolve(source, store, weights=False)
            if locating.CONFIG in snapshot.names:
                with tempfile.TemporaryDirectory() as scratch:
                    return locating.parse(snapshot.fetch(locating.CONFIG, Path(scratch)).read_bytes(), source)
        else:
            for file in locating.find(source, weights=False):
                if file.url.endswith(f"/{locating.CONFIG}"):
                    with open_input(file.url) as stream:
                        return locating.parse(stream.read(), file.url)
        raise InputError(f"{source} is no transformers model: it has no {locating.CONFIG}")


@contextmanager
def _blaming(source: str, key: str | None) -> Iterator[None]:
    try:
        with first_contact(f"{source} cannot be read"):
            yield
    except InputError as error:
        raise InputError(str(error), key) from None


@dataclass(frozen=True)
class _Task:
    source: str
    inputs: list[InputFile]
    weights: bool
    store: str


def build(job: Job) -> dict[str, Any]:
    """The summary has the `source`, the model's `config` (or None), and from the hub `name`, `revision`, `commit`."""
    source, key = job.step.argument
    task = _Task(source, job.inputs, job.step.settings["weights"], job.config.store)
    try:
        summary = {"source": without_secrets(source), "config": job.call("fetching a model", _fetch, task).value}
    except InputError as error:
        raise InputError(str(error), key) from None
    if is_hub_name(source):
        name, revision = locating.split(source)
        summary |= {"name": name, "revision": revision, "commit": job.inputs[0].digest}
    return summary


def _fetch(task: _Task, output: Folder) -> dict[str, Any] | None:
    if is_hub_name(task.source):
        _download(task, output)
    elif task.inputs[-1].url.endswith(f"/{MANIFEST}"):
        checkpoint = Folder(task.inputs[-1].url.removesuffix(f"/{MANIFEST}"))
        write_model_folder(locating.training_of(checkpoint), Checkpoint(checkpoint), output)
    else:
        recorded = recorded_files(task.inputs[0].url.rpartition("/")[0])
        for file in task.inputs:
            _copy(file, recorded, output)
    settings = {
        name: locating.parse(output.read(name), f"{task.source}: {name}")
        for name in (locating.CONFIG, locating.INDEX, "tokenizer_config.json")
        if name in output.written
    }
    for name, value in settings.items():
        if output.read(name)[:1] != b"{":  # An editor's byte order mark, at which transformers would stop.
            output.write(name, json.dumps(value, indent=1).encode())
    if missing := set(settings.get(locating.INDEX, {}).get("weight_map", {}).values()) - set(output.written):
        raise InputError(f"{task.source} lacks {min(missing)}, which its {locating.INDEX} names")
    if task.weights:
        _refuse_own_code(settings[locating.CONFIG], task.source)
    return settings.get(locating.CONFIG)


def _download(task: _Task, output: Folder) -> None:
    snapshot = locating.resolve(f"{locating.split(task.source)[0]}@{task.inputs[0].digest}", task.store, task.weights)
    for name in locating.choose(snapshot.names, task.weights, task.source):
        with (
            tempfile.TemporaryDirectory(prefix="orchestrator-pretrained-") as scratch,
            snapshot.fetch(name, Path(scratch)).open("rb") as stream,
            output.writing(name) as copy,
        ):
            shutil.copyfileobj(stream, copy)


def _copy(file: InputFile, recorded: dict[str, StoredFile], output: Folder) -> None:
    name = file.url.rpartition("/")[2]
    with open_input(file.url, patiently=True) as stream, output.writing(name) as copy:
        shutil.copyfileobj(stream, copy)
    if name in recorded:
        recorded[name].compare(output.written[name].checksum)
    if output.written[name].checksum != file.digest and not file.is_unchanged():
        raise InputError(f"{file.url} is damaged, or has changed since this run began")


def _refuse_own_code(config: dict[str, Any], source: str) -> None:
    if "auto_map" not in config:
        return
    from transformers import CONFIG_MAPPING

    if config.get("model_type") not in CONFIG_MAPPING:
        raise InputError(
            f"{source} is a '{config.get('model_type')}', which transformers can load only by running the model's "
            "own code, and no such code is run"
        )
