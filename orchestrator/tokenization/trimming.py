"""Trims a pretrained vocabulary to the pieces that a text uses, and extends it with those that save most tokens.

A model knows a rare word or a name only in the pieces that it was trained on. A small corpus cannot teach it others.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise

from tokenizers import Tokenizer, models

from orchestrator.tokenization.pieces import Pieces
from orchestrator.tokenization.text import INSIDE

# An old piece is worth 1 each time that the text uses it. These are tuned on Dutch: see docs/adaptation.md.
_IN_A_NAME, _UNUSED, _TOKEN_SAVED = 5, 0.9, 0.03
_LEAST_NEW_SHARE = 0.05
_MOST_WORDS = 500_000


def rank_pieces(
    words: Counter[str], symbols: list[str], learnt: list[str], pretrained: Tokenizer, room: int
) -> list[str]:
    """WordPiece pieces, the best first. `learnt` are the text's own, and `room` pieces fit beside the `symbols`."""
    own = models.WordPiece({piece: number for number, piece in enumerate(["", *symbols, *learnt])}, unk_token="")
    alphabet = set(symbols)
    worth = defaultdict(float, dict.fromkeys(_spellable(pretrained, alphabet), _UNUSED))
    saved: Counter[str] = Counter()
    replaced: dict[str, Counter[str]] = defaultdict(Counter)
    for word, count in words.most_common(_MOST_WORDS):
        cuts, uses = _cuts(word, pretrained), count * (_IN_A_NAME if word[0].isupper() else 1)
        old = [INSIDE * (start > 0) + word[start:stop] for start, stop in pairwise(cuts)]
        for piece in old:
            worth[piece] += uses
        stop = 0
        for new in (token.value for token in own.tokenize(word)):
            start, stop = stop, stop + len(new.removeprefix(INSIDE))
            if start in cuts and stop in cuts and len(joined := old[cuts.index(start) : cuts.index(stop)]) > 1:
                saved[new] += count * (len(joined) - 1)
                replaced[new].update(dict.fromkeys(joined, uses))
    for new in learnt:
        worth[new] += _TOKEN_SAVED * saved[new]
    certain = [new for new, _ in saved.most_common(round(_LEAST_NEW_SHARE * room))]

    def ranked() -> list[str]:
        pieces = dict.fromkeys([*certain, *sorted(worth, key=worth.__getitem__, reverse=True)])
        return [piece for piece in pieces if piece not in alphabet]

    for new in ranked()[:room]:  # An old piece is not needed where a new one takes its place.
        for piece, uses in replaced[new].items():
            worth[piece] -= uses
    return ranked()


def _cuts(word: str, pretrained: Tokenizer) -> list[int]:
    """Where its pieces start, and its end. A word that the tokenizer cannot spell falls into characters."""
    encoding = pretrained.encode(f" {word}", add_special_tokens=False)
    if getattr(pretrained.model, "unk_token", None) in encoding.tokens:
        return list(range(len(word) + 1))
    return sorted({0, len(word), *(max(start - 1, 0) for start, _ in encoding.offsets)})


def _spellable(pretrained: Tokenizer, alphabet: set[str]) -> Iterator[str]:
    """Its pieces of the text's letters, in the order of their ids: about that of their use in pretraining."""
    pieces = Pieces(pretrained)
    for name in sorted(pieces.ids, key=pieces.ids.__getitem__):
        spelling = pieces.spelling(name).decode(errors="replace")
        letters = spelling.removeprefix(" ")
        if letters and all(INSIDE + letter in alphabet for letter in letters):
            yield INSIDE * (letters == spelling) + letters
