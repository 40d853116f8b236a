"""Which of a model's files are taken. None of them is a pickle or code."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from typing import Any

from orchestrator.errors import InputError

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
VOCABULARIES = (
    "tokenizer.json",
    "vocab.txt",
    "vocab.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.model",
    "sentencepiece.bpe.model",
    "spm.model",
)
_COMPANIONS = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "bpe.codes",
    "knowledge.tensors",
)
_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
_UNSAFE = (".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack")


def choose(names: Collection[str], weights: bool, source: str) -> list[str]:
    """The files to take from a model that has `names`, sorted."""
    chosen = [name for name in (CONFIG, *VOCABULARIES, *_COMPANIONS) if name in names]
    if not weights:
        if not has_tokenizer(names):
            raise InputError(f"{source} has no tokenizer: none of {', '.join(VOCABULARIES)} is there")
        return sorted(chosen)
    if CONFIG not in names:
        raise InputError(f"{source} is no transformers model: it has no {CONFIG}")
    if WEIGHTS in names:
        return sorted([*chosen, WEIGHTS])
    if INDEX in names:
        return sorted([*chosen, INDEX, *filter(_SHARD.fullmatch, names)])
    if unsafe := sorted(name for name in names if name.endswith(_UNSAFE) and "model" in name):
        raise InputError(
            f"{source} has its weights only as {unsafe[0]}, and only safetensors are read, since a pickle can run "
            "code. If you trust it, load it with transformers, call save_pretrained(FOLDER), and name that folder"
        )
    raise InputError(f"{source} has no weights: it has neither {WEIGHTS} nor {INDEX}")


def has_tokenizer(names: Collection[str]) -> bool:
    return any(name in names for name in VOCABULARIES)


def parse(content: bytes, where: str) -> dict[str, Any]:
    try:
        value = json.loads(content)
    except ValueError as error:
        raise InputError(f"{where} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{where} should hold a JSON object")
    return value
