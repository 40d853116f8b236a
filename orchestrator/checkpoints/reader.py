"""Reads any part of any tensor from a checkpoint, and writes one out as a folder that transformers loads."""

from __future__ import annotations

import json
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from orchestrator.checkpoints.catalog import MODEL_FILES
from orchestrator.errors import DamagedError
from orchestrator.steps.step import MANIFEST, check_format, locate_files, recorded_files
from orchestrator.store.cache import FLOAT_BYTES, float_layout
from orchestrator.store.folder import Folder, checksum

FORMAT = 2
WEIGHTS = "weights"
_PARALLEL_READS = 8


def content_checksum(content: dict[str, Any]) -> str:
    """Guards the manifest itself: one flipped bit in an offset or a step count is still valid JSON."""
    return checksum(json.dumps(content, sort_keys=True).encode())


class Checkpoint:
    def __init__(self, folder: Folder) -> None:
        self.url = folder.url
        manifest, where = folder.read_json(MANIFEST), folder.url_of(MANIFEST)
        if not isinstance(manifest, dict):
            raise DamagedError(f"{where} is missing")
        version, recorded = manifest.pop("format", None), manifest.pop("checksum", None)
        if recorded != content_checksum(manifest) or not isinstance(version, int):
            raise DamagedError(f"{where} is damaged: its checksum is not the one that was recorded")
        check_format(where, version, FORMAT)
        self.checksum: str = recorded
        self.state: dict[str, Any] = manifest["state"]
        self.files = locate_files(folder, manifest["files"])
        self._tensors = manifest["tensors"]

    def shapes(self, group: str) -> dict[str, tuple[int, ...]]:
        return {name: tuple(tensor["shape"]) for name, tensor in self._tensors.get(group, {}).items()}

    def read(self, group: str, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Elements `start` to `stop` of the flattened tensor. Only the slices that hold them are fetched."""
        tensor = self._tensors[group][name]
        stop = math.prod(tensor["shape"]) if stop is None else stop
        values = np.empty(stop - start, np.float32)

        def fill(part: dict[str, Any]) -> int:
            low, high = max(start, part["start"]), min(stop, part["stop"])
            end = part["offset"] + FLOAT_BYTES * (part["stop"] - part["start"])
            stored = np.frombuffer(
                self.files[part["file"]].read_range(part["offset"], end, part["checksum"]), np.float32
            )
            values[low - start : high - start] = stored[low - part["start"] : high - part["start"]]
            return high - low

        parts = [part for part in tensor["slices"] if max(start, part["start"]) < min(stop, part["stop"])]
        with ThreadPoolExecutor(_PARALLEL_READS) as pool:
            if sum(pool.map(fill, parts) if len(parts) > 1 else map(fill, parts)) != len(values):
                raise DamagedError(f"{self.url} is damaged: it lacks a part of {group}/{name}")
        return values


def state_of(folder: Folder) -> dict[str, Any]:
    """Empty for a checkpoint that is gone or damaged."""
    try:
        return Checkpoint(folder).state
    except DamagedError:
        return {}


def faults_of(folder: Folder) -> list[str]:
    """Reads a whole checkpoint, and says what is wrong with each damaged file."""
    faults = []
    try:
        files = Checkpoint(folder).files
    except DamagedError as error:
        return [str(error)]
    for file in files.values():
        try:
            file.read()
        except DamagedError as error:
            faults.append(str(error))
    return faults


EXPORTED = "model."
"""Weights under this prefix are the model's. An objective may keep others, which only training needs."""
SHARD_BYTES = 2 << 30


def exported_shapes(checkpoint: Checkpoint) -> dict[str, tuple[int, ...]]:
    shapes = checkpoint.shapes(WEIGHTS)
    return {name.removeprefix(EXPORTED): shapes[name] for name in sorted(shapes) if name.startswith(EXPORTED)}


def write_model_folder(training: Folder, checkpoint: Checkpoint, output: Folder) -> None:
    shards: list[dict[str, tuple[int, ...]]] = [{}]
    used = total = 0
    for name, shape in exported_shapes(checkpoint).items():
        size = FLOAT_BYTES * math.prod(shape)
        if used and used + size > SHARD_BYTES:
            shards.append({})
            used = 0
        shards[-1][name] = shape
        used, total = used + size, total + size

    file_of: dict[str, str] = {}
    for number, shapes in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else "model.safetensors"
        with output.writing(file) as stream:
            stream.write(float_layout(shapes)[0])
            for name in shapes:
                stream.write(checkpoint.read(WEIGHTS, EXPORTED + name).data)
        file_of |= dict.fromkeys(shapes, file)
    if len(shards) > 1:
        output.write_json("model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": file_of})
    model = training / MODEL_FILES
    recorded = recorded_files(model.url)  # A training has its manifest only once it is finished.
    for name in recorded or model.names():
        content = recorded[name].read() if recorded else model.read(name)
        if name == "config.json" and (rope := checkpoint.state.get("rope_parameters")):
            content = json.dumps(json.loads(content) | {"rope_parameters": rope}, indent=2).encode()
        output.write(name, content)
