"""Has a model write on from prompts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from orchestrator.errors import InputError
from orchestrator.evaluation.divergence import require_finite
from orchestrator.evaluation.framing import by_length, padded
from orchestrator.evaluation.language_model import LanguageModel
from orchestrator.objectives.randomness import mix


@dataclass
class Writer:
    language: LanguageModel
    max_new_tokens: int
    stop: Sequence[str] = ()
    top_k: int = 1
    seed: int = 0

    def __post_init__(self) -> None:
        if self.language.style == "masked":
            raise InputError("a masked model writes no text: give the task `choices` or `options`")
        room, shares_it = self.language.framer.room(), self.language.style == "causal"
        self.max_new_tokens = min(self.max_new_tokens, room // 2 if shares_it else room)
        self.room = room - self.max_new_tokens * shares_it

    def write(self, prompts: list[list[int]], on_progress: Callable[[float], None] = lambda share: None) -> list[str]:
        """A prompt longer than `room` loses its start."""
        language, texts = self.language, dict[int, str]()
        kept = [prompt[-self.room :] for prompt in prompts]
        rows = [language.opening(ids) if language.style == "causal" else language.framer.frame(ids).ids for ids in kept]
        # GPT-1, which keeps no cache, would also take the padding for text.
        most_rows = language.most_rows if hasattr(language.model.config, "use_cache") else 1
        for batch in by_length([len(row) for row in rows], most_rows):
            texts.update(zip(batch, self._write_batch([rows[index] for index in batch], batch), strict=True))
            on_progress(len(texts) / len(rows))
        return [texts[index] for index in range(len(rows))]

    def settings(self) -> GenerationConfig:
        """In place of the model's own, which may ask for beams or penalties."""
        config, tokenizer = self.language.model.config, self.language.tokenizer
        return GenerationConfig(
            max_new_tokens=self.max_new_tokens,
            do_sample=False,
            pad_token_id=config.pad_token_id,
            eos_token_id=tokenizer.eos_token_id,
            decoder_start_token_id=getattr(config, "decoder_start_token_id", None),
            suppress_tokens=list(range(len(tokenizer), config.vocab_size)) or None,  # These spell nothing.
        )

    def _write_batch(self, rows: list[list[int]], numbers: list[int]) -> list[str]:
        model, device = self.language.model, self.language.device
        pad, is_causal = model.config.pad_token_id, self.language.style == "causal"
        order = -1 if is_causal else 1  # A decoder writes on from the right, so its padding goes on the left.
        ids, mask = (
            torch.from_numpy(padded(lists, filler)[:, ::order].copy()).to(device)
            for lists, filler in (([row[::order] for row in rows], pad), ([[1] * len(row) for row in rows], 0))
        )
        first = ids.shape[1] if is_causal else 1

        def choose(so_far: Tensor, scores: Tensor) -> Tensor:
            require_finite(scores)
            # Gumbel noise from the seed, the example and the step: no draw depends on who shares the batch.
            best, places = scores[:, : len(self.language.tokenizer)].topk(min(self.top_k, len(self.language.tokenizer)))
            bits = mix(self.seed, np.array(numbers)[:, None], so_far.shape[1] - first, np.arange(best.shape[1]))
            noise = -np.log(-np.log(((bits >> np.uint64(12)) + 0.5) / 2**52))
            return torch.full_like(scores, -torch.inf).scatter(1, places, best + torch.from_numpy(noise).to(best))

        def has_stopped(so_far: Tensor, scores: Tensor, **_: object) -> Tensor:
            texts = self._decode(so_far[:, first:])
            return torch.tensor([any(mark in text.lstrip() for mark in self.stop) for text in texts], device=device)

        with mock.patch.object(model, "generation_config", self.settings()):
            written = model.generate(
                ids, attention_mask=mask, logits_processor=[choose], stopping_criteria=[has_stopped]
            )
        return [self._until_stop(text) for text in self._decode(written[:, first:])]

    def _decode(self, ids: Tensor) -> list[str]:
        return [self.language.tokenizer.decode(row, skip_special_tokens=True) for row in ids.tolist()]

    def _until_stop(self, text: str) -> str:
        start = len(text) - len(text.lstrip())
        return text[: min((end for mark in self.stop if (end := text.find(mark, start)) >= 0), default=len(text))]
