"""Copies a model's files into the store, and refuses one that would need its own code."""

from __future__ import annotations

import json
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.checkpoints.model_folder import write_model_folder
from orchestrator.checkpoints.reading import Checkpoint
from orchestrator.config.pretrained import is_hub_name
from orchestrator.errors import InputError
from orchestrator.pretrained import files, hub, places
from orchestrator.steps.job import Job
from orchestrator.steps.recorded import recorded_files
from orchestrator.steps.result import MANIFEST
from orchestrator.store.filesystem import without_secrets
from orchestrator.store.folder import Folder, StoredFile
from orchestrator.store.inputs import InputFile, open_input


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
        name, revision = hub.split(source)
        summary |= {"name": name, "revision": revision, "commit": job.inputs[0].digest}
    return summary


def _fetch(task: _Task, output: Folder) -> dict[str, Any] | None:
    if is_hub_name(task.source):
        _download(task, output)
    elif task.inputs[-1].url.endswith(f"/{MANIFEST}"):
        checkpoint = Folder(task.inputs[-1].url.removesuffix(f"/{MANIFEST}"))
        write_model_folder(places.training_of(checkpoint), Checkpoint(checkpoint), output)
    else:
        recorded = recorded_files(task.inputs[0].url.rpartition("/")[0])
        for file in task.inputs:
            _copy(file, recorded, output)
    settings = {
        name: files.parse(output.read(name), f"{task.source}: {name}")
        for name in (files.CONFIG, files.INDEX, "tokenizer_config.json")
        if name in output.written
    }
    for name, value in settings.items():
        if output.read(name)[:1] != b"{":  # An editor's byte order mark, at which transformers would stop.
            output.write(name, json.dumps(value, indent=1).encode())
    if missing := set(settings.get(files.INDEX, {}).get("weight_map", {}).values()) - set(output.written):
        raise InputError(f"{task.source} lacks {min(missing)}, which its {files.INDEX} names")
    if task.weights:
        _refuse_own_code(settings[files.CONFIG], task.source)
    return settings.get(files.CONFIG)


def _download(task: _Task, output: Folder) -> None:
    snapshot = hub.resolve(f"{hub.split(task.source)[0]}@{task.inputs[0].digest}", task.store, task.weights)
    for name in files.choose(snapshot.names, task.weights, task.source):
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
