"""Models at a path or URL: a folder, a finished stage, a run or one of its checkpoints."""

from __future__ import annotations

import json

from orchestrator.checkpoints.catalog import MODEL_FILES, checkpoint_folder
from orchestrator.checkpoints.reading import Checkpoint
from orchestrator.errors import InputError
from orchestrator.pretrained import files
from orchestrator.steps.lock import Lock, find_training, step_url
from orchestrator.steps.result import MANIFEST, Result
from orchestrator.store.folder import Folder, checksum
from orchestrator.store.inputs import InputFile, find_files


def find(source: str, weights: bool) -> list[InputFile]:
    """The files to take. A checkpoint's weights stand as one entry, which is its manifest."""
    folder = Folder(source.rstrip("/"))
    if lock := Lock.read(folder.url).steps:
        folder = _of_run(folder.url, lock.get("export", {}).get("fingerprint"))
    manifest = folder.read_json(MANIFEST)
    if isinstance(manifest, dict) and "tensors" in manifest:
        return _of_checkpoint(folder, weights)
    if isinstance(manifest, dict) and "fingerprint" in manifest and (result := Result.open(folder.url)):
        # Its own checksums, which are the same on a disk and in a bucket.
        chosen = [result.files[name] for name in files.choose(result.files, weights, source)]
        return [InputFile(file.url, file.size, file.checksum) for file in chosen]
    if not any(folder.exists(name) for name in (files.CONFIG, *files.VOCABULARIES)):
        if "/checkpoints/step-" in folder.url:
            raise InputError(f"{source} is no kept checkpoint; `checkpoints list RUN` shows those")
        raise InputError(f"{source} is no model, export, run or checkpoint: it has no {files.CONFIG}")
    names = files.choose(folder.names(), weights, source)
    return [file for name in names for file in find_files(folder.url_of(name))]


def training_of(checkpoint: Folder) -> Folder:
    return Folder(checkpoint.url.rsplit("/", 2)[0])


def _of_run(run: str, export: str | None) -> Folder:
    if export and (result := Result.open(step_url(run.rsplit("/", 2)[0], "export", export))):
        return Folder(result.url)
    training = find_training(run)
    if result := Result.open(training.url):
        return checkpoint_folder(training, result.summary["steps"])
    raise InputError(f"{run} has not finished training. Name one of the checkpoints that `checkpoints list` shows")


def _of_checkpoint(folder: Folder, weights: bool) -> list[InputFile]:
    model = training_of(folder) / MODEL_FILES
    contents = {name: model.read(name) for name in model.names()}
    found = [InputFile(model.url_of(name), len(data), checksum(data)) for name, data in contents.items()]
    if weights:
        parts = sorted(file.checksum for file in Checkpoint(folder).files.values())
        found.append(InputFile(folder.url_of(MANIFEST), 0, checksum(json.dumps(parts).encode())))
    return found
