"""Puts what the nodes could not reach into the store: small local inputs, and models from the hub or from a folder."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

from orchestrator.config.schema import Config
from orchestrator.config.section import Place
from orchestrator.errors import InputError
from orchestrator.launch.profiles import BaseProfile
from orchestrator.pipeline.graph import steps_of
from orchestrator.pipeline.running import build_alone
from orchestrator.pretrained import KIND as PRETRAINED
from orchestrator.steps.job import Compute, Progress
from orchestrator.store import inputs
from orchestrator.store.filesystem import is_local, redacted
from orchestrator.store.inputs import InputFile, find_files, local_size, open_input

_UPLOADS_AT_ONCE = 8


def resolved(config: Config, relocate: Callable[[str, str], str] = lambda key, place: place) -> dict[str, Any]:
    """The config as plain values that mean the same on any machine. `relocate(key, place)` may move each input."""

    def walk(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: walk(inner, f"{key}.{name}".lstrip(".")) for name, inner in value.items()}
        if isinstance(value, list | tuple):
            return [walk(inner, f"{key}.{index}") for index, inner in enumerate(value)]
        if isinstance(value, str) and redacted(value, key.rpartition(".")[2]) != value:
            raise InputError("holds a secret, which would be written into the job. Leave it to the nodes", key)
        return relocate(key, str(value)) if isinstance(value, Place) and key != "store" else value

    return walk(config.model_dump(exclude_unset=True) | {"name": config.name, "store": config.store}, "")


def is_within(place: str, folders: Sequence[str]) -> bool:
    return any(f"{place}/".startswith(f"{folder.rstrip('/')}/") for folder in folders)


def stage(config: Config, profile: BaseProfile, progress: Progress) -> dict[str, Any]:
    """Returns the resolved config, with the places of the copies."""
    left_alone = [config.store, *profile.cluster_only]
    models = {}
    for step in steps_of(config):
        if step.kind == PRETRAINED and not is_within(source := step.argument[0], profile.cluster_only):
            copy = build_alone(config, step, cast(Compute, _Here()), progress)
            # A hub name stays, and is found in the store by a node that cannot reach the hub.
            moved = os.path.isabs(source) and not is_within(source, left_alone)
            if source not in models or step.settings["weights"]:
                models[source] = copy.url if moved else source

    # Only what a source reads is copied: the nodes could not tell a copy of a task's file from the data beside it.
    extracting = {f"{step.config_key}.path": step for step in steps_of(config) if step.kind == "extract"}

    def relocate(key: str, place: str) -> str:
        if place in models or is_within(place, left_alone):
            return models.get(place, place)
        if os.path.isabs(place) and local_size(place, [config.store]) > profile.upload_limit << 20:
            progress.note(f"{key}: {place} is over the profile's upload_limit, so every node must see it there")
        elif os.path.isabs(place) or (place.startswith("hf://") and not place.startswith("hf://datasets/")):
            if step := extracting.get(key):
                files = step.find_inputs()
                for note in step.notes:
                    progress.note(note)
            else:
                files = find_files(place, key, without=[config.store])
            return _upload(place, files, config.store, progress)
        return place

    return resolved(config, relocate)


def _upload(place: str, files: list[InputFile], store: str, progress: Progress) -> str:
    """Returns the place that stands for the copies, which keep their names and their order."""
    root = place.rstrip("/")
    while not all(file.url.startswith(f"{root}/") for file in files):
        root = root.rpartition("/")[0]
    by_name = {file.url[len(root) + 1 :]: file for file in files}
    folder, manifest = inputs.describe(store, {name: (file.size, file.digest) for name, file in by_name.items()})
    target = folder / inputs.FILES

    def copy(name: str) -> None:
        file = by_name[name]
        with open_input(file.url, patiently=True) as stream, target.writing(name) as output:
            shutil.copyfileobj(stream, output)
        if is_local(file.url) and target.written[name].checksum != file.digest and not file.is_unchanged():
            raise InputError(f"{file.url} changed while it was being uploaded; submit again once it is complete")

    if not folder.exists(inputs.MANIFEST):
        progress.note(f"uploading {place}")
        with ThreadPoolExecutor(_UPLOADS_AT_ONCE) as pool:
            list(pool.map(copy, by_name))
        folder.write_json(inputs.MANIFEST, manifest)
    return target.url_of(next(iter(by_name))) if len(files) == 1 and root != place.rstrip("/") else target.url


class _Here:
    """As much of a `Compute` as copying a model needs."""

    def map(self, function: Callable[[Any], Any], tasks: Sequence[Any], workers: int | None = None) -> Iterator[Any]:
        return enumerate(map(function, tasks))
