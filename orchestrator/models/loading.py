"""Loads an export."""

from __future__ import annotations

import os
from typing import Any

import transformers

from orchestrator.errors import InputError, OrchestratorError
from orchestrator.models.own import class_named
from orchestrator.steps.recorded import recorded_files


def load_export(folder: str) -> Any:
    """Refuses one that is damaged, or lacks a weight or has one too many, which transformers would only warn of."""
    for name, file in recorded_files(os.path.abspath(folder)).items():
        if name != "README.md":  # People edit the card of their copy before they publish it.
            file.verify()
    if not os.path.isfile(os.path.join(folder, "config.json")):
        raise InputError(f"{folder} is no export: it has no config.json. `checkpoints pull` fetches one from a store")
    config = transformers.AutoConfig.from_pretrained(folder)
    model, report = class_named(config.architectures[0]).from_pretrained(folder, output_loading_info=True)
    if faults := {kind: keys for kind, keys in report.items() if keys}:
        raise OrchestratorError(f"the export does not load whole: {faults}")
    return model
