"""A knowledge graph as a model uses it: its vectors, its names in token ids, and the paths between its entities."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from orchestrator.plugins import check_format, compiled

FILE = "knowledge.tensors"
"""It is in safetensors' format. Under that suffix, it would be taken for weights."""
_FORMAT = 1


@dataclass
class KnowledgeGraph:
    """It is one file beside the weights of an export, and is never trained."""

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
    def from_bytes(cls, content: bytes) -> KnowledgeGraph:
        arrays = safetensors.numpy.load(bytes(content))
        about = json.loads(arrays["about"].tobytes())
        check_format(FILE, about["format"], _FORMAT)
        mentions = Mentions(*(arrays[f"mentions.{name}"] for name in Mentions._fields))
        return cls(
            arrays["triples"], arrays["entities"], arrays["relations"], mentions, about["names"], about["separator"]
        )


LONGEST_NAME = 12
"""In pieces."""
_MULTIPLIER = 0x9E3779B97F4A7C15


def hash_of(pieces: Sequence[int]) -> int:
    value = 0
    for piece in pieces:
        value = (value + piece + 1) * _MULTIPLIER % 2**64
    return value


class Mentions(NamedTuple):
    """Finds the graph's names in token ids, by hashes of runs of pieces."""

    hashes: np.ndarray
    """Of each name, sorted."""
    entities: np.ndarray
    continues: np.ndarray
    """For each piece, whether it goes on with the word before it."""
    special: np.ndarray

    def all(self, ids: np.ndarray) -> np.ndarray:
        """`[length - 1, row, place]`: one more than the entity whose name, in whole words, starts there, or 0."""
        # The tokens that fine-tuning adds count as special ones.
        is_added, known = ids >= len(self.continues), ids.clip(max=len(self.continues) - 1)
        after_special = np.pad(self.special[known] | is_added, ((0, 0), (1, 0)), constant_values=True)[:, :-1]
        is_edge = np.pad(~self.continues[known] | is_added | after_special, ((0, 0), (0, 1)), constant_values=True)
        found, values = np.zeros((LONGEST_NAME, *ids.shape), np.int64), np.zeros(ids.shape, np.uint64)
        for extra in range(min(LONGEST_NAME, ids.shape[1])):
            values = (values[:, : ids.shape[1] - extra] + (ids[:, extra:] + 1).astype(np.uint64)) * np.uint64(
                _MULTIPLIER
            )
            rows, places = np.nonzero(is_edge[:, : values.shape[1]] & is_edge[:, extra + 1 :])
            nearest = np.searchsorted(self.hashes, values[rows, places]).clip(max=len(self.hashes) - 1)
            found[extra, rows, places] = (self.entities[nearest] + 1) * (self.hashes[nearest] == values[rows, places])
        return found

    def longest(self, ids: np.ndarray) -> np.ndarray:
        """`[row, place]`: as `all`, for the longest name at each place that lies within no earlier one."""
        found = self.all(ids)
        extra = LONGEST_NAME - 1 - (found[::-1] > 0).argmax(0)
        entities, places = np.take_along_axis(found, extra[None], 0)[0], np.arange(ids.shape[1])
        reach = np.maximum.accumulate(np.where(entities > 0, places + extra, -1), axis=1)
        return entities * (places > np.pad(reach, ((0, 0), (1, 0)), constant_values=-1)[:, :-1])


HOPS = 3
MOST_PAIRS, MOST_PATHS = 16, 8
"""For one statement, and for one pair of concepts."""
_LEAST_SCORE, _FEWEST_TO_PRUNE = 0.15, 3


class PathFinder:
    """KagNet's paths: up to three hops between two concepts, pruned by TransE's scores.

    Concepts and relations count from 1, and 0 is padding. Relation r + R is r backwards, where there are R.
    """

    def __init__(self, triples: np.ndarray, entities: np.ndarray, relations: np.ndarray) -> None:
        heads, kinds, tails = triples[triples[:, 0] != triples[:, 2]].T
        scores = np.empty(len(heads))
        for start in range(0, len(heads), 1 << 16):
            part = slice(start, start + (1 << 16))
            moves, meant = entities[tails[part]] - entities[heads[part]], relations[kinds[part]]
            lengths = np.linalg.norm(moves, axis=1) * np.linalg.norm(meant, axis=1)
            scores[part] = (1 + (moves * meant).sum(1) / lengths.clip(1e-9)) / 2
        starts, ends = np.concatenate([heads, tails]) + 1, np.concatenate([tails, heads]) + 1
        order = np.lexsort((ends, starts))
        self._edges = (
            np.searchsorted(starts[order], np.arange(len(entities) + 2)),
            ends[order],
            np.concatenate([kinds, kinds + len(relations)])[order] + 1,
            np.tile(scores, 2)[order],
        )

    def between(self, start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        """The best paths, each `concept, relation, concept, …` with padding after it, and their scores."""
        paths, scores, count = _search(start, end, *self._edges)
        kept = scores >= (_LEAST_SCORE if count >= _FEWEST_TO_PRUNE else 0)
        return paths[kept], scores[kept]

    def of_statements(self, ids: np.ndarray, mentions: Mentions, separator: int) -> tuple[np.ndarray, np.ndarray]:
        """For rows of `question [SEP] answer`: `[row, pair, 2]` concepts, and `[row, pair, path, step]`."""
        found, is_end = mentions.all(ids), ids == separator
        in_answer = np.cumsum(is_end, axis=1) > 0
        pairs = np.zeros((len(ids), MOST_PAIRS, 2), np.int32)
        paths = np.zeros((len(ids), MOST_PAIRS, MOST_PATHS, 2 * HOPS + 1), np.int32)
        for row, side in enumerate(in_answer):
            asked, answered = (set(found[:, row, part].ravel().tolist()) - {0} for part in (~side, side))
            joined = [
                ((start, end), *self.between(start, end))
                for start in sorted(asked)
                for end in sorted(answered - {start})
            ]
            joined.sort(key=lambda entry: -entry[2].max(initial=0))
            for place, (pair, best, _) in enumerate(joined[:MOST_PAIRS]):
                pairs[row, place], paths[row, place, : len(best)] = pair, best
        return pairs, paths


@compiled
def _search(
    start: int, end: int, offsets: np.ndarray, targets: np.ndarray, kinds: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, int]:
    paths, scores, count = np.zeros((MOST_PATHS, 2 * HOPS + 1), np.int64), np.full(MOST_PATHS, -1.0), 0

    def keep(score: float, path: tuple[int, ...]) -> int:
        """Puts a path in its place among the best, and returns 1 for the count."""
        place = len(scores) - 1
        if score > scores[place]:
            while place and scores[place - 1] < score:
                paths[place], scores[place] = paths[place - 1], scores[place - 1]
                place -= 1
            scores[place] = score
            for step in range(len(path)):
                paths[place, step] = path[step]
        return 1

    for first in range(offsets[start], offsets[start + 1]):
        near = targets[first]
        if near == end:
            count += keep(weights[first], (start, kinds[first], end, 0, 0, 0, 0))
            continue
        for second in range(offsets[near], offsets[near + 1]):
            far, score = targets[second], weights[first] * weights[second]
            if far == end:
                count += keep(score, (start, kinds[first], near, kinds[second], end, 0, 0))
            elif far != start and score > scores[-1]:  # A further hop only lowers the score.
                third = offsets[far] + np.searchsorted(targets[offsets[far] : offsets[far + 1]], end)
                while third < offsets[far + 1] and targets[third] == end:
                    path = (start, kinds[first], near, kinds[second], far, kinds[third], end)
                    count += keep(score * weights[third], path)
                    third += 1
    return paths, scores, count
