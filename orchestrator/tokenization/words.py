"""Finds where words start among the pieces of a text, for any tokenizer. Punctuation is a word, as in BERT."""

from __future__ import annotations

import re
import sys
from functools import cache

import numpy as np
import regex

from orchestrator.tokenization.alphabet import CJK
from orchestrator.tokenization.cutting import Cut

SPACELESS = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
"""Thai, Lao, Tibetan, Burmese, Khmer, kana and Han. They write no spaces, so each piece counts as a word."""

_JOINS, _ALONE, _SPACELESS, _SPACE, _NEWLINE = range(5)
_CHINESE = re.compile(f"[{CJK}]{{2,}}")


def count_words(text: str) -> int:
    """Without punctuation, and whatever the tokenizer. Two Chinese characters count as one word."""
    from orchestrator.corpus.characters import PUNCTUATION
    from orchestrator.corpus.words import split_words

    return int(np.count_nonzero(split_words(text).kinds != PUNCTUATION))


@cache
def _kinds() -> np.ndarray:
    everything = "".join(map(chr, range(sys.maxunicode + 1)))
    kinds = np.full(len(everything), _JOINS, np.uint8)
    classes = {_SPACELESS: SPACELESS, _ALONE: r"\p{P}\p{S}\p{Cc}", _SPACE: r"\s\u200b", _NEWLINE: r"\n"}
    for kind, members in classes.items():
        for run in regex.finditer(f"[{members}]+", everything):
            kinds[run.start() : run.end()] = kind
    return kinds


def word_starts(text: str, cut: Cut, continues_word: np.ndarray, segmenter: str = "none") -> np.ndarray:
    """`continues_word` marks the ids that say so themselves, as WordPiece's `##` does."""
    kinds = np.append(_kinds()[np.frombuffer(text.encode("utf-32-le"), np.uint32)], _NEWLINE)
    opens = (kinds != _JOINS) | np.roll(kinds != _JOINS, 1)
    if segmenter == "jieba":
        _join_chinese_words(text, opens)
    starts = opens[cut.starts]
    spaceless = (kinds == _SPACELESS) | np.roll(kinds == _SPACELESS, 1)
    starts &= ~continues_word[cut.ids] | spaceless[cut.starts]
    # The pieces of one character stay together, and a piece of bare space belongs to the word that follows it.
    starts[1:] &= (cut.starts[1:] >= cut.ends[:-1]) & (cut.starts[1:] > cut.starts[:-1])
    solid = np.append(0, np.cumsum(kinds != _SPACE))
    blank = solid[cut.ends] == solid[cut.starts]
    starts[1:] &= ~blank[:-1] | (kinds[cut.starts[1:]] == _NEWLINE)
    starts[:1] = True
    return starts


def _join_chinese_words(text: str, opens: np.ndarray) -> None:
    import rjieba

    for run in _CHINESE.finditer(text):
        opens[run.start() + 1 : run.end()] = False
        opens[run.start() + np.cumsum([len(word) for word in rjieba.cut(run[0])])] = True
