"""Writes a checkpoint as a folder that transformers loads, with one tensor in memory at a time."""

from __future__ import annotations

import math

from orchestrator.checkpoints.catalog import MODEL_FILES
from orchestrator.checkpoints.reading import WEIGHTS, Checkpoint
from orchestrator.steps.recorded import recorded_files
from orchestrator.store.folder import Folder
from orchestrator.store.tensors import FLOAT_BYTES, float_layout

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
        output.write(name, recorded[name].read() if recorded else model.read(name))
