"""Proofs that an export is the model that was trained."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from orchestrator.checkpoints.reader import EXPORTED, WEIGHTS, Checkpoint, exported_shapes
from orchestrator.errors import OrchestratorError
from orchestrator.store.cache import read_header, view_tensors
from orchestrator.store.folder import StoredFile, checksum
from orchestrator.store.inputs import open_input

# The export runs in fp32. This is how far from it the engine's own precision may be; fp32 allows for TF32.
_TOLERANCES = {"fp32": 5e-3, "fp16": 3e-2, "bf16": 1e-1}


def check_ids(tokenizer: Any, samples: list[dict[str, Any]]) -> None:
    for sample in samples:
        ids = tokenizer(sample["text"], add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]
        if ids != sample["ids"]:
            raise OrchestratorError(
                f"the exported tokenizer gives other ids than training saw for {sample['text']!r:.200}"
            )


def check_logits(model: Any, probe: bytes, precision: str) -> float:
    """Returns the distance from the live engine's logits, relative to their size."""
    recorded = {name: torch.tensor(values) for name, values in view_tensors(probe).items()}
    trained = recorded.pop("logits")
    with torch.no_grad():
        logits = model(**recorded)[0][0]  # By place: the models with a sentence head call them otherwise.
    difference = float((logits - trained).norm() / trained.norm())
    if not difference <= _TOLERANCES[precision]:
        raise OrchestratorError(f"the export's logits differ from the trained model's by {difference:.2%}")
    return difference


def check_checksums(checkpoint: Checkpoint, files: Mapping[str, StoredFile]) -> None:
    """Reads each tensor back from the store, one at a time."""
    unseen = set(exported_shapes(checkpoint))
    for file in (file for name, file in files.items() if name.endswith(".safetensors")):
        with open_input(file.url, wait=True) as stream:
            for name, (_, _, start, stop) in read_header(stream).items():
                stream.seek(start)
                if checksum(stream.read(stop - start)) == checksum(checkpoint.read(WEIGHTS, EXPORTED + name).data):
                    unseen.discard(name)
    if unseen:
        raise OrchestratorError(f"the export's {min(unseen)} is not the trained one")
