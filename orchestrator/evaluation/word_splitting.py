"""Makes a tagger's tokenizer give the same ids for a sentence as for the list of its words.

Most tokenizers spell a word in one way after a space and in another without. A tagger learns from lists of words,
and is then given running text, or lists through `is_split_into_words`, which adds no space.
"""

from __future__ import annotations

import json
from typing import Any

import regex
from tokenizers import Regex, Tokenizer, decoders, pre_tokenizers

from orchestrator.corpus.characters import IDEOGRAPHS, UNSPACED_LETTERS
from orchestrator.evaluation.loading import around
from orchestrator.tokenization.normalizing import JOINERS
from orchestrator.tokenization.special import SPACE

# Both `regex` and the tokenizers library read this. A Chinese character or a kana is a word, as is any other sign.
_LETTERS = rf"(?:(?![{IDEOGRAPHS}])[\p{{L}}\p{{M}}\p{{N}}_{JOINERS}])+"
_WORD = rf"{_LETTERS}(?:[-'’]{_LETTERS})*|[^\s{SPACE}][\p{{M}}{JOINERS}]*"


def split_words(text: str) -> list[str]:
    return regex.findall(_WORD, text)


def splitting_words(tokenizer: Any) -> Any:
    """A tokenizer that first finds the words, and puts one space before each, in the scripts that have spaces."""
    if not tokenizer.is_fast:  # These split words by themselves.
        return tokenizer
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    _keep_offsets(description["post_processor"] or {})
    backend = Tokenizer.from_str(json.dumps(description))
    space = " " if backend.normalizer is None else backend.normalizer.normalize_str("a b")[-2]
    steps = [
        pre_tokenizers.Split(Regex(_WORD), "removed", invert=True),
        pre_tokenizers.Metaspace(space, prepend_scheme="always", split=False),
        pre_tokenizers.Split(Regex(f"{space}(?=[{IDEOGRAPHS}{UNSPACED_LETTERS}])"), "removed"),
    ]
    own = [] if backend.pre_tokenizer is None else [backend.pre_tokenizer]
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, *own])
    if backend.decoder is not None:
        backend.decoder = decoders.Sequence([backend.decoder, decoders.Fuse(), decoders.Replace(Regex(r"\A "), "")])
    return around(backend, tokenizer, tokenizer.model_input_names)


def _keep_offsets(processor: dict[str, Any]) -> None:
    """The added space is not in the text, so trimming it off a piece's offsets would take the word's first letter."""
    if "trim_offsets" in processor:
        processor["trim_offsets"] = False
    for inner in processor.get("processors", ()):
        _keep_offsets(inner)
