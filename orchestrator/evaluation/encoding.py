"""Turns a task's text into model inputs: special tokens, padding, and a tagger's words.

Most tokenizers spell a word in one way after a space and in another without. A tagger learns from lists of words,
and is then given running text, or lists through `is_split_into_words`, which adds no space.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import regex
from tokenizers import Regex, Tokenizer, decoders, pre_tokenizers

from orchestrator.tokenization.text import JOINERS, SPACE

if TYPE_CHECKING:
    from orchestrator.objectives.base import Batch

SETUP = "orchestrator_task"
"""The key of a fine-tuned model's config.json that holds what it needs of its task."""

_SPACE = re.compile(r"\s")


@dataclass
class Row:
    ids: list[int]
    types: list[int]
    starts: list[int]
    """Where each segment begins."""
    is_cut: bool = False


class InputBuilder:
    """Tokenizes, truncates and adds special tokens, by a template such as `[CLS] A [SEP] B [SEP]` that it infers."""

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self.tokenizer, self.max_length = tokenizer, max_length
        self._patterns = {count: self._pattern(["a", "b"][:count]) for count in (1, 2)}

    def pieces(self, texts: Sequence[str]) -> list[list[int]]:
        return self._encode(texts)["input_ids"] if texts else []

    def pieces_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        if self.tokenizer.is_fast:
            encoded = self._encode([text], return_offsets_mapping=True)
            return encoded["input_ids"][0], encoded["offset_mapping"][0]
        # A tokenizer in Python knows no offsets, so each piece gets those of its word.
        words = list(re.finditer(r"\w+|\S", text))
        pieces = self.pieces([f" {word[0]}" for word in words])
        spans = [word.span() for word, own in zip(words, pieces, strict=True) for _ in own]
        return list(itertools.chain(*pieces)), spans

    def passages(self, text: str, room: int) -> list[tuple[int, int]]:
        """Overlapping ranges of characters that cover `text`, fit in `room` tokens, and if possible split no word."""
        offsets = self.pieces_with_offsets(text)[1]
        room = max(room - 2, 2)  # By itself, a passage's first word may take more pieces.

        def word_start(at: int, least: int) -> int:
            starts = (
                one for one in range(at, least, -1) if _SPACE.search(text, offsets[one][0] - 1, offsets[one][0] + 1)
            )
            return next(starts, at)

        spans, first, start = [], 0, 0
        while first + room < len(offsets):
            stop = word_start(first + room, first + room // 2)
            spans.append((start, offsets[stop][0]))
            first = word_start(stop - room // 8, first + room // 4)
            start = offsets[first][0]
        return [*spans, (start, len(text))]

    def room(self, segments: int = 1) -> int:
        return self.max_length - sum(piece is not None for piece, _ in self._patterns[segments])

    def frame(self, *segments: list[int]) -> Row:
        """Segments that do not fit lose their ends, the longer one first."""
        room = self.room(len(segments))
        row = Row([], [], [], sum(map(len, segments)) > room)
        if row.is_cut:
            short = min(min(map(len, segments)), room // 2) if len(segments) == 2 else 0
            longest = max(reversed(range(len(segments))), key=lambda index: len(segments[index]))
            segments = tuple(own[: room - short if at == longest else short] for at, own in enumerate(segments))
        waiting = iter(segments)
        for piece, kind in self._patterns[len(segments)]:
            if piece is None:
                row.starts.append(len(row.ids))
            pieces = next(waiting) if piece is None else [piece]
            row.ids += pieces
            row.types += [kind] * len(pieces)
        return row

    def _encode(self, texts: Sequence[str], **options: bool) -> Any:
        # A "[SEP]" in a user's text is text.
        options |= {"add_special_tokens": False, "split_special_tokens": True, "return_attention_mask": False}
        return self.tokenizer(list(texts), verbose=False, **options)

    def _pattern(self, words: list[str]) -> list[tuple[int | None, int]]:
        """Each special token with its segment's number, and None where a segment goes."""
        encoded = self.tokenizer(*words, return_special_tokens_mask=True, return_token_type_ids=True)
        entries = zip(encoded["input_ids"], encoded["token_type_ids"], encoded["special_tokens_mask"], strict=True)
        lengths, pattern = iter(map(len, self.pieces(words))), list[tuple[int | None, int]]()
        for piece, kind, is_special in entries:
            pattern.append((piece if is_special else None, kind))
            for _ in range(0 if is_special else next(lengths) - 1):
                next(entries)
        return pattern


def padded(lists: Sequence[Sequence[Any]], filler: int, dtype: Any = np.int64) -> np.ndarray:
    array = np.full((len(lists), max(map(len, lists))), filler, dtype)
    for line, values in zip(array, lists, strict=True):
        line[: len(values)] = values
    return array


def batch_of(rows: Sequence[Row], pad: int) -> Batch:
    return {
        "input_ids": padded([row.ids for row in rows], pad),
        "token_type_ids": padded([row.types for row in rows], 0),
        "attention_mask": padded([[1] * len(row.ids) for row in rows], 0),
    }


def by_length(lengths: Sequence[int], most_rows: int) -> Iterator[list[int]]:
    """Indices in batches that need little padding. Long rows go fewer at a time, and first, to meet any limit early."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    done = 0
    while done < len(order):
        count = max(1, min(most_rows, most_rows * 128 // max(lengths[order[done]], 1)))
        yield order[done : done + count]
        done += count


def windows(length: int, room: int, overlap: int) -> Iterator[range]:
    """Ranges of at most `room` that cover `length`, each sharing `overlap` with the one before."""
    step = room - min(overlap, room // 2)
    for start in range(0, max(length - room, 0) + step, step):
        yield range(start, min(start + room, length))


@cache
def _word_pattern() -> str:
    """Both `regex` and the tokenizers library read it. A Chinese character or a kana is a word, as is any sign."""
    from orchestrator.corpus.words import IDEOGRAPHS  # It imports numba.

    letters = rf"(?:(?![{IDEOGRAPHS}])[\p{{L}}\p{{M}}\p{{N}}_{JOINERS}])+"
    return rf"{letters}(?:[-'’]{letters})*|[^\s{SPACE}][\p{{M}}{JOINERS}]*"


def word_spans(text: str) -> list[tuple[int, int]]:
    return [found.span() for found in regex.finditer(_word_pattern(), text)]


def split_words(text: str) -> list[str]:
    return [text[start:end] for start, end in word_spans(text)]


def splitting_words(tokenizer: Any) -> Any:
    """A tokenizer that first finds the words, and puts one space before each, in the scripts that have spaces."""
    from orchestrator.corpus.words import IDEOGRAPHS, UNSPACED_LETTERS

    if not tokenizer.is_fast:  # These split words by themselves.
        return tokenizer
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    _keep_offsets(description["post_processor"] or {})
    backend = Tokenizer.from_str(json.dumps(description))
    space = " " if backend.normalizer is None else backend.normalizer.normalize_str("a b")[-2]
    steps = [
        pre_tokenizers.Split(Regex(_word_pattern()), "removed", invert=True),
        pre_tokenizers.Metaspace(space, prepend_scheme="always", split=False),
        pre_tokenizers.Split(Regex(f"{space}(?=[{IDEOGRAPHS}{UNSPACED_LETTERS}])"), "removed"),
    ]
    own = [] if backend.pre_tokenizer is None else [backend.pre_tokenizer]
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, *own])
    if backend.decoder is not None:
        backend.decoder = decoders.Sequence([backend.decoder, decoders.Fuse(), decoders.Replace(Regex(r"\A "), "")])
    return with_backend(backend, tokenizer, tokenizer.model_input_names)


def _keep_offsets(processor: dict[str, Any]) -> None:
    """The added space is not in the text, so trimming it off a piece's offsets would take the word's first letter."""
    if "trim_offsets" in processor:
        processor["trim_offsets"] = False
    for inner in processor.get("processors", ()):
        _keep_offsets(inner)


def with_backend(backend: Any, tokenizer: Any, input_names: list[str]) -> Any:
    """`tokenizer` with a changed backend. The generic class keeps it, where a model's own class would build it anew."""
    import transformers

    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_max_length=tokenizer.model_max_length,
        model_input_names=input_names,
        **tokenizer.special_tokens_map,
    )
