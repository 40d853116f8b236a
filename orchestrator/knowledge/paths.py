"""KagNet's paths: up to three hops from a concept in a question to one in an answer, pruned by TransE's scores."""

from __future__ import annotations

import numba
import numpy as np

from orchestrator.knowledge.mentions import Mentions

HOPS = 3
MOST_PAIRS, MOST_PATHS = 16, 8
"""For one statement, and for one pair of concepts."""
_LEAST_SCORE, _FEWEST_TO_PRUNE = 0.15, 3


class PathFinder:
    """Concepts and relations count from 1, and 0 is padding. Relation r + R is r backwards, where there are R."""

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


@numba.njit(cache=True, nogil=True)
def _search(
    start: int, end: int, offsets: np.ndarray, targets: np.ndarray, kinds: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, int]:
    paths, scores, count = np.zeros((MOST_PATHS, 2 * HOPS + 1), np.int64), np.full(MOST_PATHS, -1.0), 0
    for first in range(offsets[start], offsets[start + 1]):
        near = targets[first]
        if near == end:
            count += _keep(paths, scores, weights[first], (start, kinds[first], end, 0, 0, 0, 0))
            continue
        for second in range(offsets[near], offsets[near + 1]):
            far, score = targets[second], weights[first] * weights[second]
            if far == end:
                count += _keep(paths, scores, score, (start, kinds[first], near, kinds[second], end, 0, 0))
            elif far != start and score > scores[-1]:  # A further hop only lowers the score.
                third = offsets[far] + np.searchsorted(targets[offsets[far] : offsets[far + 1]], end)
                while third < offsets[far + 1] and targets[third] == end:
                    path = (start, kinds[first], near, kinds[second], far, kinds[third], end)
                    count += _keep(paths, scores, score * weights[third], path)
                    third += 1
    return paths, scores, count


@numba.njit(cache=True, nogil=True)
def _keep(paths: np.ndarray, scores: np.ndarray, score: float, path: tuple[int, ...]) -> int:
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
