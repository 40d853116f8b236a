"""The token shard: documents end to end, each closed by [SEP], in one safetensors file. See docs/formats.md."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy

from orchestrator.steps.result import Result, check_format
from orchestrator.store.folder import StoredFile
from orchestrator.store.tensors import view_tensors

FORMAT = 1


@dataclass(frozen=True)
class Part:
    """The tokens of one language in a shard. Training weighs parts, and no sequence spans two."""

    file: StoredFile
    source: int
    language: str
    start: int
    stop: int


def parts_of(tokens: Result, split: str) -> list[Part]:
    """`split` is `train` or `validation`."""
    check_format(tokens.url, tokens.summary["format"], FORMAT)
    return [
        Part(tokens.files[part["name"]], part["source"], part["language"], part["start"], part["stop"])
        for part in tokens.summary["parts"][split]
    ]


def pack_shard(
    tokens: np.ndarray, document_starts: np.ndarray, word_starts: np.ndarray, sentence_starts: np.ndarray
) -> bytes:
    arrays = {
        "tokens": tokens,
        "document_starts": document_starts.astype(np.int64),
        "word_starts": np.packbits(word_starts),
        "sentence_starts": np.packbits(sentence_starts),
    }
    return safetensors.numpy.save(arrays, metadata={"format": str(FORMAT)})


class Shard:
    def __init__(self, content: Any) -> None:
        self._arrays = view_tensors(content)
        self.tokens = self._arrays["tokens"]
        self.document_starts = self._arrays["document_starts"]
        self.packed_word_starts = self._arrays["word_starts"]

    def word_starts(self, start: int, stop: int) -> np.ndarray:
        return self._bits("word_starts", start, stop)

    def sentence_starts(self, start: int, stop: int) -> np.ndarray:
        return self._bits("sentence_starts", start, stop)

    def _bits(self, name: str, start: int, stop: int) -> np.ndarray:
        bits = np.unpackbits(self._arrays[name][start // 8 : (stop + 7) // 8])
        return bits[start % 8 : start % 8 + stop - start].view(bool)
