"""Scores the model on held-out text, and records logits for the export to be checked against."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import safetensors.numpy
import torch

from orchestrator.objectives.base import Objective
from orchestrator.objectives.randomness import mix
from orchestrator.store.folder import StoredFile
from orchestrator.store.tensors import view_tensors
from orchestrator.training.engine import Engine
from orchestrator.training.feed import Feed
from orchestrator.training.group import Group

_PROBE_TOKENS = 8


@dataclass
class Validation:
    engine: Engine
    group: Group
    feed: Feed
    statistics: StoredFile
    most_sequences: int
    predicts_pieces: bool

    def __call__(self, sequence_length: int) -> dict[str, float]:
        """The loss, beside that of guessing pieces by their frequency, which a model without context reaches."""
        pieces = view_tensors(self.statistics.read())
        surprise = -np.log((pieces["counts"] + 1) / (pieces["counts"] + 1).sum())
        own = np.zeros(4)
        with _evaluating(self.engine):
            for batch in self.feed.validation_passes(sequence_length, self.most_sequences):
                labels = batch["labels"]
                own += (
                    self.engine(batch)["tokens"].item(),
                    surprise[labels].sum(),
                    len(labels),
                    pieces["bytes"][labels].sum(),
                )
        loss, unigram_loss, labelled, size = self.group.sum(own.tolist())
        if not labelled:
            return {}
        if not (size and self.predicts_pieces):
            return {"validation_loss": loss / labelled}
        return {
            "validation_loss": loss / labelled,
            "unigram_loss": unigram_loss / labelled,
            "bits_per_byte": loss / size / math.log(2),
        }


def probe(engine: Engine, objective: Objective) -> bytes:
    """A short input and the live engine's logits for it. Under ZeRO 3 all ranks must take part."""
    ordinary = np.setdiff1d(np.arange(objective.vocabulary.size), objective.vocabulary.special)
    inputs = objective.probe(ordinary[mix(np.arange(_PROBE_TOKENS)) % np.uint64(len(ordinary))][None])
    with _evaluating(engine):
        logits = engine(inputs)["logits"]
    return safetensors.numpy.save({**inputs, "logits": logits.float().cpu().numpy()})


@contextmanager
def _evaluating(engine: Engine) -> Iterator[None]:
    engine.learner.eval()
    with torch.no_grad():
        yield
    engine.learner.train()
