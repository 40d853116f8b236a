"""Scores and generates text with a causal, masked or encoder-decoder model."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import GenerationConfig

from orchestrator.data.sampling import mix
from orchestrator.errors import InputError
from orchestrator.evaluation.encoding import InputBuilder, by_length, padded, windows
from orchestrator.evaluation.models import (
    load_config,
    load_model,
    load_tokenizer,
    longest_input,
    require_finite,
    style_of,
)

_AUTO_CLASSES = {"causal": "AutoModelForCausalLM", "masked": "AutoModelForMaskedLM", "seq2seq": "AutoModelForSeq2SeqLM"}
_QUERIES_AT_ONCE = 256


class Query(NamedTuple):
    """Asks how likely `targets` are as the model's output at `positions`."""

    owner: int
    ids: list[int]
    positions: list[int]
    targets: list[int]
    source: tuple[int, ...] = ()
    """For the encoder of an encoder-decoder."""


class Likelihood(NamedTuple):
    log_probability: float = 0.0
    tokens: int = 0
    guessed: int = 0
    """The tokens that were the model's own first choice."""


class LanguageModel:
    def __init__(self, model: Any, tokenizer: Any, max_length: int | None, most_rows: int) -> None:
        self.model, self.tokenizer, self.most_rows = model, tokenizer, most_rows
        self.style, self.device, longest = style_of(model.config), model.device, longest_input(model, tokenizer)
        self.builder = InputBuilder(tokenizer, min(max_length or longest, longest))

    def opening(self, context: list[int]) -> list[int]:
        """A decoder's input: `context` after any start token. Where both are empty, what parts documents."""
        framed = self.builder.frame([])
        marks = (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id, self.tokenizer.unk_token_id)
        return framed.ids[: framed.starts[0]] + context or [next(mark for mark in marks if mark is not None)]

    def continuation(self, owner: int, context: list[int], answer: list[int], after: list[int]) -> Iterator[Query]:
        """Each piece of `answer` given those before it. Masked models see `after`. `context` may lose its start."""
        room = self.builder.room()
        if len(answer) + len(after) >= room:
            raise InputError(f"an answer of {len(answer)} tokens does not fit in the model's {room}")
        context = context[-(room - len(answer) - len(after)) :]
        if self.style == "seq2seq":
            ids = [self.model.config.decoder_start_token_id, *answer[:-1]]
            yield Query(owner, ids, list(range(len(answer))), answer, tuple(self.builder.frame(context).ids))
        elif self.style == "causal":
            ids = (self.opening(context) + answer)[:-1]
            yield Query(owner, ids, list(range(len(ids) - len(answer), len(ids))), answer)
        else:
            for known, piece in enumerate(answer):
                hidden = [self.tokenizer.mask_token_id] * (len(answer) - known)
                row = self.builder.frame(context + answer[:known] + hidden + after)
                yield Query(owner, row.ids, [row.starts[0] + len(context) + known], [piece])

    def document(self, owner: int, pieces: list[int], overlap: int) -> Iterator[Query]:
        """Each piece once: given those before it, or for a masked model all the others in its window."""
        if self.style == "seq2seq":
            raise InputError("an encoder-decoder gives no probability to a text by itself: use a `prompt` task")
        inputs, done = (self.opening([])[-1:] + pieces)[:-1], 0
        for window in windows(len(pieces), self.builder.room(), overlap):
            fresh = range(done, window.stop)
            if self.style == "causal" and fresh:
                positions = [index - window.start for index in fresh]
                yield Query(owner, inputs[window.start : window.stop], positions, pieces[done : window.stop])
            for index in fresh if self.style == "masked" else ():
                row = self.builder.frame(pieces[window.start : window.stop])
                position = row.starts[0] + index - window.start
                row.ids[position] = self.tokenizer.mask_token_id
                yield Query(owner, row.ids, [position], [pieces[index]])
            done = window.stop

    def score(self, queries: Iterable[Query], owners: int, on_progress: Any = lambda share: None) -> list[Likelihood]:
        """The sums for each owner. Queries with one input, such as options of one token, share a forward pass."""
        sums, waiting = [Likelihood()] * owners, iter(queries)
        while chunk := list(itertools.islice(waiting, _QUERIES_AT_ONCE)):
            by_input: dict[Any, list[Query]] = {}
            for query in chunk:
                by_input.setdefault((tuple(query.ids), query.source), []).append(query)
            groups, done = list(by_input.values()), 0
            for batch in by_length([len(group[0].ids) + len(group[0].source) for group in groups], self.most_rows):
                asked = [(row, query) for row, index in enumerate(batch) for query in groups[index]]
                logits = self.logits([groups[index][0] for index in batch], asked)
                for (_, query), own in zip(asked, logits.split([len(one.targets) for _, one in asked]), strict=True):
                    targets = torch.tensor(query.targets, dtype=torch.long, device=self.device)
                    chosen = (own.gather(1, targets[:, None])[:, 0] - own.logsumexp(1)).double().sum().item()
                    found = (chosen, len(targets), int((own.argmax(1) == targets).sum()))
                    sums[query.owner] = Likelihood(*map(sum, zip(sums[query.owner], found, strict=True)))  # type: ignore[arg-type]
                done += len(batch)
                on_progress((chunk[0].owner + (chunk[-1].owner - chunk[0].owner) * done / len(groups)) / owners)
        return sums

    @torch.inference_mode()
    def logits(self, rows: list[Query], asked: list[tuple[int, Query]]) -> Tensor:
        """One line for each position that is asked of a row. The output layer, a third of the work, skips the rest."""
        inputs = self._padded([row.ids for row in rows])
        if self.style == "seq2seq":
            inputs = {"decoder_input_ids": inputs["input_ids"], **self._padded([row.source for row in rows])}
        lines = [row for row, query in asked for _ in query.positions]
        positions = [position for _, query in asked for position in query.positions]
        layer = self.model.get_output_embeddings()
        with layer.register_forward_pre_hook(lambda _, given: given[0][lines, positions][None]):
            logits = self.model(**inputs, **({} if self.style == "masked" else {"use_cache": False})).logits[0]
        require_finite(logits)
        return logits

    def _padded(self, rows: list[Any]) -> dict[str, Tensor]:
        arrays = {
            "input_ids": padded(rows, self.model.config.pad_token_id),
            "attention_mask": padded([[1] * len(row) for row in rows], 0),
        }
        return {name: torch.from_numpy(array).to(self.device) for name, array in arrays.items()}


def load_language_model(folder: str, max_length: int | None, most_rows: int, device: torch.device) -> LanguageModel:
    config = load_config(folder)
    if (style := style_of(config)) not in _AUTO_CLASSES:
        raise InputError(f"{config.model_type} is neither a causal nor a masked language model")
    tokenizer = load_tokenizer(folder, config)
    model = load_model(getattr(transformers, _AUTO_CLASSES[style]), folder, config)
    return LanguageModel(model.to(device).eval(), tokenizer, max_length, most_rows)


@dataclass
class Generator:
    language: LanguageModel
    max_new_tokens: int
    stop: Sequence[str] = ()
    top_k: int = 1
    seed: int = 0

    def __post_init__(self) -> None:
        if self.language.style == "masked":
            raise InputError("a masked model writes no text: give the task `choices` or `options`")
        room, shares_it = self.language.builder.room(), self.language.style == "causal"
        self.max_new_tokens = min(self.max_new_tokens, room // 2 if shares_it else room)
        self.room = room - self.max_new_tokens * shares_it

    def generate(
        self, prompts: list[list[int]], on_progress: Callable[[float], None] = lambda share: None
    ) -> list[str]:
        """A prompt longer than `room` loses its start."""
        language, texts = self.language, dict[int, str]()
        kept = [prompt[-self.room :] for prompt in prompts]
        rows = [
            language.opening(ids) if language.style == "causal" else language.builder.frame(ids).ids for ids in kept
        ]
        # GPT-1, which keeps no cache, would also take the padding for text.
        most_rows = language.most_rows if hasattr(language.model.config, "use_cache") else 1
        for batch in by_length([len(row) for row in rows], most_rows):
            texts.update(zip(batch, self._generate_batch([rows[index] for index in batch], batch), strict=True))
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

    def _generate_batch(self, rows: list[list[int]], numbers: list[int]) -> list[str]:
        model, device = self.language.model, self.language.device
        pad, is_causal = model.config.pad_token_id, self.language.style == "causal"
        order = -1 if is_causal else 1  # A decoder continues from the right, so its padding goes on the left.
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

        # As an argument, these settings would still be completed from the model's own.
        model.generation_config = self.settings()
        written = model.generate(ids, attention_mask=mask, logits_processor=[choose], stopping_criteria=[has_stopped])
        return [self._until_stop(text) for text in self._decode(written[:, first:])]

    def _decode(self, ids: Tensor) -> list[str]:
        return [self.language.tokenizer.decode(row, skip_special_tokens=True) for row in ids.tolist()]

    def _until_stop(self, text: str) -> str:
        start = len(text) - len(text.lstrip())
        return text[: min((end for mark in self.stop if (end := text.find(mark, start)) >= 0), default=len(text))]
