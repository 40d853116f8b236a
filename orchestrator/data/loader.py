"""The `DataLoader`: makes one data parallel rank's micro-batches, a few steps ahead of the loop."""

from __future__ import annotations

import queue
import sys
import threading
from collections.abc import Generator, Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from orchestrator.config.schema import Config, source_weights, train_settings
from orchestrator.data.packing import PackedSequences, Rows, count_sequences
from orchestrator.data.sampling import Examples, part_weights
from orchestrator.data.shards import Parts, parts_of
from orchestrator.steps.step import Result
from orchestrator.store.cache import FileCache

if TYPE_CHECKING:
    from orchestrator.objectives.base import Batch, Objective

_STEPS_AHEAD = 3

Item = TypeVar("Item")


class DataLoader:
    def __init__(
        self,
        config: Config,
        objective: Objective,
        tokens: Result,
        cache: FileCache,
        rank: int = 0,
        world_size: int = 1,
        micro_batch_tokens: int = sys.maxsize,
    ) -> None:
        self._train, self._seed, self._objective, self._cache = train_settings(config), config.seed, objective, cache
        self._rank, self._world_size, self._micro_batch_tokens = rank, world_size, micro_batch_tokens
        self._tokens, self._source_weights = tokens, source_weights(config)
        self._by_length: dict[int, PackedSequences] = {}

    @cached_property
    def _parts(self) -> Parts:
        """Read late, since a rank has loaders that only validate, or that wait for a spike."""
        return parts_of(self._tokens, "train")

    @cached_property
    def _held_out(self) -> Parts:
        return parts_of(self._tokens, "validation")

    @property
    def epoch_tokens(self) -> int:
        return self._sequences(self._train.sequence_length).epoch_size * self._train.sequence_length

    def micro_batches(self, tokens_before: int, batch_size: int, length: int) -> list[Batch]:
        """This rank's share of the step that follows `tokens_before` tokens of training."""
        sequences, first = self._sequences(length), tokens_before // length
        batches = [self._objective.batch(rows) for rows in self._own_rows(sequences, length, first, batch_size)]
        sequences.fetch_ahead(first + batch_size)
        return batches

    def validation_size(self, length: int) -> int:
        """The held-out sequences that there are."""
        return int(count_sequences(self._held_out, self._objective.cut(length)).sum())

    def validation_micro_batches(self, length: int, most: int) -> Iterator[Batch]:
        """The same sequences under the same masks every time, whatever the run's seed."""
        weights, cut = np.ones(len(self._held_out)), self._objective.cut(length)
        if most and self.validation_size(length):
            sequences = PackedSequences(self._held_out, weights, cut, seed=0, cache=self._cache)
            for rows in self._own_rows(sequences, length, 0, min(most, sequences.epoch_size)):
                yield self._objective.batch(rows, validation=True)

    def _sequences(self, length: int) -> PackedSequences:
        if length not in self._by_length:
            weights = part_weights(self._parts, self._source_weights, self._train.language_exponent)
            self._by_length[length] = self._objective.sequences(self._parts, weights, length, self._seed, self._cache)
        return self._by_length[length]

    def _own_rows(self, sequences: PackedSequences, length: int, first: int, count: int) -> Iterator[Rows]:
        examples = sequences.examples(np.arange(first, first + count))
        most = self._train.within_micro_batch(max(1, self._micro_batch_tokens // length))
        # Under ZeRO 2 and 3 each micro-batch is a collective, so every rank makes as many as the busiest.
        accumulation_steps = max(1, -(-len(examples.parts) // (self._world_size * most)))
        own = np.array_split(np.arange(len(examples.parts)), self._world_size)[self._rank]
        rows = sequences.rows(Examples(*(values[own] for values in examples)))
        for chosen in np.array_split(np.arange(len(own)), accumulation_steps):
            empty_row = type(rows)(*(np.zeros((1, *values.shape[1:]), values.dtype) for values in rows))
            yield type(rows)(*(values[chosen] for values in rows)) if len(chosen) else empty_row


def prefetched(items: Iterable[Item]) -> Generator[Item, None, None]:
    """The same items, made in another thread while the caller works. Closing it ends that thread."""
    ready: queue.Queue[list[Item] | BaseException] = queue.Queue(_STEPS_AHEAD)
    closed = threading.Event()

    def produce() -> None:
        try:
            for item in items:
                ready.put([item])
                if closed.is_set():
                    return
            ready.put([])
        except BaseException as error:
            ready.put(error)

    threading.Thread(target=produce, name="prefetch", daemon=True).start()
    try:
        while made := ready.get():
            if isinstance(made, BaseException):
                raise made
            yield made[0]
    finally:
        closed.set()
        while not ready.empty():
            ready.get()
