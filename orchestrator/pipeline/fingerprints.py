"""A step's fingerprint, and the words for why two of them differ."""

from __future__ import annotations

import hashlib
import json
from typing import Any

from orchestrator.steps.step import Step
from orchestrator.store.filesystem import redacted, without_secrets
from orchestrator.store.inputs import InputFile

Record = dict[str, Any]
"""All that identifies a step, as JSON. The lock and the manifest both keep it."""


def record_of(step: Step, needs: list[str], inputs: list[InputFile], version: int) -> Record:
    settings = json.dumps(step.settings, sort_keys=True)
    content = [[file.size, file.digest, *_name_of(file).values()] for file in inputs]
    identity = json.dumps([step.kind, version, json.loads(settings), needs, content], separators=(",", ":"))
    return {
        "kind": step.kind,
        "fingerprint": hashlib.sha256(identity.encode()).hexdigest()[:20],
        "version": version,
        "settings": redacted(json.loads(settings)),
        "needs": needs,
        "inputs": [
            {"url": without_secrets(file.url), "size": file.size, "digest": file.digest, **_name_of(file)}
            for file in inputs
        ],
    }


def _name_of(file: InputFile) -> dict[str, str]:
    return {"name": file.name} if file.name else {}


def inputs_of(record: Record) -> list[InputFile]:
    return [InputFile(**entry) for entry in record["inputs"]]


def differences(before: Record, now: Record) -> list[str]:
    """What changed in a step itself, leaving aside the steps that it needs."""
    old, new = before["settings"], now["settings"]
    found = [
        f"{key} changed from {_show(old.get(key))} to {_show(new.get(key))}"
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key)
    ]
    old_files, new_files = (
        {(file.size, file.digest, file.name): file.url for file in inputs_of(side)} for side in (before, now)
    )
    if added := [url for content, url in new_files.items() if content not in old_files]:
        found.append(f"{_first_of(added)} is new or has changed")
    elif gone := [url for content, url in old_files.items() if content not in new_files]:
        found.append(f"{_first_of(gone)} is no longer read")
    elif list(old_files) != list(new_files) or len(before["inputs"]) != len(now["inputs"]):
        found.append("the order or the number of its input files changed")
    if before["version"] != now["version"]:
        found.append(f"this release builds {now['kind']} differently")
    return found


def _show(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:77]}..."


def _first_of(urls: list[str]) -> str:
    return urls[0] if len(urls) == 1 else f"{urls[0]} (and {len(urls) - 1} more)"
