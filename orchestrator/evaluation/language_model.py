"""How likely a model finds text, whether it is causal, masked or an encoder-decoder."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from orchestrator.errors import InputError
from orchestrator.evaluation.divergence import require_finite
from orchestrator.evaluation.framing import Framer, by_length, padded, windows
from orchestrator.evaluation.loading import load_config, load_model, load_tokenizer, longest_input, style_of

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
        self.framer = Framer(tokenizer, min(max_length or longest, longest))

    def opening(self, context: list[int]) -> list[int]:
        """A decoder's input: `context` after any start token. Where both are empty, what parts documents."""
        framed = self.framer.frame([])
        marks = (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id, self.tokenizer.unk_token_id)
        return framed.ids[: framed.starts[0]] + context or [next(mark for mark in marks if mark is not None)]

    def continuation(self, owner: int, context: list[int], answer: list[int], after: list[int]) -> Iterator[Query]:
        """Each piece of `answer` given those before it. Masked models see `after`. `context` may lose its start."""
        room = self.framer.room()
        if len(answer) + len(after) >= room:
            raise InputError(f"an answer of {len(answer)} tokens does not fit in the model's {room}")
        context = context[-(room - len(answer) - len(after)) :]
        if self.style == "seq2seq":
            ids = [self.model.config.decoder_start_token_id, *answer[:-1]]
            yield Query(owner, ids, list(range(len(answer))), answer, tuple(self.framer.frame(context).ids))
        elif self.style == "causal":
            ids = (self.opening(context) + answer)[:-1]
            yield Query(owner, ids, list(range(len(ids) - len(answer), len(ids))), answer)
        else:
            for known, piece in enumerate(answer):
                hidden = [self.tokenizer.mask_token_id] * (len(answer) - known)
                row = self.framer.frame(context + answer[:known] + hidden + after)
                yield Query(owner, row.ids, [row.starts[0] + len(context) + known], [piece])

    def document(self, owner: int, pieces: list[int], overlap: int) -> Iterator[Query]:
        """Each piece once: given those before it, or for a masked model all the others in its window."""
        if self.style == "seq2seq":
            raise InputError("an encoder-decoder gives no probability to a text by itself: use a `prompt` task")
        inputs, done = (self.opening([])[-1:] + pieces)[:-1], 0
        for window in windows(len(pieces), self.framer.room(), overlap):
            fresh = range(done, window.stop)
            if self.style == "causal" and fresh:
                positions = [index - window.start for index in fresh]
                yield Query(owner, inputs[window.start : window.stop], positions, pieces[done : window.stop])
            for index in fresh if self.style == "masked" else ():
                row = self.framer.frame(pieces[window.start : window.stop])
                position = row.starts[0] + index - window.start
                row.ids[position] = self.tokenizer.mask_token_id
                yield Query(owner, row.ids, [position], [pieces[index]])
            done = window.stop

    def weigh(self, queries: Iterable[Query], owners: int, on_progress: Any = lambda share: None) -> list[Likelihood]:
        """The sums for each owner. Queries with one input, such as options of one token, share their pass."""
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
    tokenizer, model = (
        load_tokenizer(folder, config),
        load_model(getattr(transformers, _AUTO_CLASSES[style]), folder, config),
    )
    return LanguageModel(model.to(device).eval(), tokenizer, max_length, most_rows)
