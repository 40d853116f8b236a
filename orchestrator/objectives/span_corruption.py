"""T5's span corruption: sentinels stand in for runs of the input, and the target spells each run after its sentinel."""

from __future__ import annotations

import bisect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field

from orchestrator.config.schema import models_keeping_vocabulary
from orchestrator.data.packing import Cut, Rows
from orchestrator.data.sampling import mix
from orchestrator.errors import InputError
from orchestrator.models.architectures import matrix_weights
from orchestrator.objectives.base import Batch, Objective

if TYPE_CHECKING:
    from torch import Tensor

    from orchestrator.models.forward import Learner


class SpanCorruption(Objective):
    """T5's span corruption (Raffel et al. 2020)."""

    family, predicts_pieces = "span_corruption", False

    mask_rate: Annotated[float, Field(gt=0, lt=1)] = 0.15
    """The share of tokens to hide."""
    mean_span: Annotated[float, Field(ge=1)] = 3.0
    """The mean number of tokens in a hidden span."""

    @property
    def _opening(self) -> int:
        """The number of [CLS] tokens. Our tokenizers open a text with one, so training does too. T5's own has none."""
        return int(self.vocabulary.cls != self.vocabulary.sep)

    def check_vocabulary(self) -> None:
        config, vocabulary, needs = self.spec.config, self.vocabulary, self.spec.needs
        needed = self._noise(self.cut(config.train.longest_sequence).width)[1] if config.train else 0
        models = models_keeping_vocabulary(config)
        is_brought = models or (config.tokenizer and (config.tokenizer.from_ or config.tokenizer.pretrained))
        if vocabulary.sentinels < needed and (needs.get("tokenizer") or not is_brought):  # Else it is not known yet.
            raise InputError(f"is {vocabulary.sentinels}, and a sequence has {needed} spans", "tokenizer.sentinels")

    @property
    def predicted_share(self) -> float:
        return self.mask_rate * (1 + 1 / self.mean_span)

    def cut(self, sequence_length: int) -> Cut:
        """The most text whose input, once corrupted, still fits."""

        def input_length(width: int) -> int:
            noise, spans = self._noise(width)
            return self._opening + width - noise + spans + 1

        widths = range(2, 100 * sequence_length)
        return Cut(widths[bisect.bisect_right(widths, sequence_length, key=input_length) - 1])

    def logits(self, learner: Learner, batch: Mapping[str, Tensor]) -> Tensor:
        inputs = {name: value for name, value in batch.items() if name not in ("labels", "positions")}
        logits = learner.model(**inputs, use_cache=False).logits.flatten(0, 1)
        return logits[batch["positions"]] if "positions" in batch else logits

    def active_weights(self, learner: Learner) -> float:
        model = learner.model
        decoding = matrix_weights(model.decoder) + model.lm_head.weight.numel()
        return matrix_weights(model.encoder) + self.predicted_share * decoding

    def probe(self, input_ids: np.ndarray) -> Batch:
        return {"input_ids": input_ids, "decoder_input_ids": input_ids[:, ::-1].copy()}

    def batch(self, rows: Rows, validation: bool = False) -> Batch:
        ids, tokens = self.vocabulary, rows.tokens
        present = np.arange(tokens.shape[1]) < rows.lengths[:, None]
        is_noise = self._choose(rows)
        opens_span = is_noise & ~np.pad(is_noise, ((0, 0), (1, 0)))[:, :-1]
        if (most := opens_span.sum(1).max()) > ids.sentinels:
            raise InputError(f"has {ids.sentinels} sentinels, and a sequence has {most} spans", "tokenizer")
        sentinels = ids.size - np.cumsum(opens_span, axis=1)

        shown, is_shown = self._compact(np.where(is_noise, sentinels, tokens), present & ~is_noise | opens_span)
        both = np.stack([sentinels, tokens], axis=-1).reshape(len(tokens), -1)
        target, is_target = self._compact(both, np.stack([opens_span, is_noise], axis=-1).reshape(both.shape))
        is_target &= is_noise.any(1, keepdims=True)

        opening = ((0, 0), (self._opening, 0))
        batch = {
            "input_ids": np.pad(shown, opening, constant_values=ids.cls),
            "decoder_input_ids": np.pad(target, ((0, 0), (1, 0)), constant_values=ids.pad)[:, :-1].copy(),
            "positions": np.flatnonzero(is_target),
            "labels": target[is_target],
        }
        return batch if is_shown.all() else batch | {"attention_mask": np.pad(is_shown, opening, constant_values=True)}

    def _noise(self, length: int) -> tuple[int, int]:
        """The number of tokens to hide, and of the spans that they make."""
        noise = min(max(round(length * self.mask_rate), 1), length - 1)
        return noise, min(max(round(noise / self.mean_span), 1), noise, length - noise)

    def _choose(self, rows: Rows) -> np.ndarray:
        """Clean and hidden runs in turn, clean first. Every way to cut each kind into that many runs is as likely."""
        is_noise = np.zeros(rows.tokens.shape, bool)
        for length in np.unique(rows.lengths[rows.lengths > 1]).tolist():
            alike, (noise, spans) = np.flatnonzero(rows.lengths == length), self._noise(length)
            runs = np.empty((len(alike), spans, 2), np.int64)
            for kind, total in enumerate((length - noise, noise)):
                draws = mix(rows.keys[alike, None], kind, np.arange(total - 1))
                cuts = np.sort(np.argsort(draws, axis=1)[:, : spans - 1] + 1, axis=1)
                runs[:, :, kind] = np.diff(cuts, axis=1, prepend=0, append=total)
            kinds = np.tile([False, True], len(alike) * spans)
            is_noise[alike, :length] = np.repeat(kinds, runs.ravel()).reshape(len(alike), length)
        return is_noise

    def _compact(self, values: np.ndarray, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's kept values and a closing token, and which places they fill."""
        counts = kept.sum(1, keepdims=True)
        places = np.arange(counts.max() + 1)
        compact = np.where(places == counts, self.vocabulary.sep, self.vocabulary.pad)
        compact[places < counts] = values[kept]
        return compact, places <= counts
