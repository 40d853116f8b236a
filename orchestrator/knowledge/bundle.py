"""All that a model needs of a graph, as one file. It lies beside the weights in an export, and is never trained."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import safetensors.numpy

from orchestrator.knowledge.mentions import Mentions
from orchestrator.knowledge.paths import PathFinder
from orchestrator.steps.step import check_format

FILE = "knowledge.tensors"
"""It is in safetensors' format. Under that suffix, it would be taken for weights."""
_FORMAT = 1


@dataclass
class Knowledge:
    triples: np.ndarray
    entities: np.ndarray
    relations: np.ndarray
    mentions: Mentions
    names: dict[str, list[str]]
    """Of the `entities` and the `relations`."""
    separator: int
    """The id of [SEP]."""

    @cached_property
    def paths(self) -> PathFinder:
        return PathFinder(self.triples, self.entities, self.relations)

    def to_bytes(self) -> bytes:
        about = json.dumps({"format": _FORMAT, "names": self.names, "separator": self.separator}).encode()
        arrays = {"triples": self.triples, "entities": self.entities, "relations": self.relations}
        arrays |= {f"mentions.{name}": values for name, values in self.mentions._asdict().items()}
        return safetensors.numpy.save(arrays | {"about": np.frombuffer(about, np.uint8)})

    @classmethod
    def from_bytes(cls, content: bytes) -> Knowledge:
        arrays = safetensors.numpy.load(bytes(content))
        about = json.loads(arrays["about"].tobytes())
        check_format(FILE, about["format"], _FORMAT)
        mentions = Mentions(*(arrays[f"mentions.{name}"] for name in Mentions._fields))
        return cls(
            arrays["triples"], arrays["entities"], arrays["relations"], mentions, about["names"], about["separator"]
        )
