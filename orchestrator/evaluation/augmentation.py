"""TinyBERT's data augmentation (Jiao et al. 2020): copies of each example in which some words are replaced."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import regex
import torch

from orchestrator.errors import InputError
from orchestrator.evaluation.data.examples import Example
from orchestrator.evaluation.framing import by_length
from orchestrator.evaluation.language_model import LanguageModel, Query
from orchestrator.objectives.randomness import mix

CANDIDATES, PERCENT_REPLACED = 15, 40

# The standard `re` would cut a Hindi word at each of its vowel signs.
_WORD, _LETTERS = regex.compile(r"(\w+)"), regex.compile(r"\p{L}[\p{L}\p{M}\u200c\u200d]*")
# In place of a list of English stop words: the commonest words, until they make up this share of the text.
_STOP_WORD_SHARE = 0.35


class Augmenter:
    def __init__(self, language: LanguageModel, texts: Sequence[str]) -> None:
        if language.style != "masked":
            raise InputError("`augment` needs a masked language model: set `augment_with`")
        self._language, tokenizer = language, language.tokenizer
        counts = Counter(word.lower() for text in texts for word in _WORD.findall(text)).most_common()
        covered = np.cumsum([count for _, count in counts])
        self.stop_words = {
            word for (word, _), sum_ in zip(counts, covered, strict=True) if sum_ <= _STOP_WORD_SHARE * covered[-1]
        }
        spelt = [tokenizer.decode([piece]).strip() for piece in range(len(tokenizer))]
        again = language.framer.pieces([f" {word}" for word in spelt])
        whole = [piece for piece, word in enumerate(spelt) if _LETTERS.fullmatch(word) and again[piece] == [piece]]
        self._whole, self._words = torch.tensor(whole, device=language.device), [spelt[piece] for piece in whole]
        self._table = language.model.get_input_embeddings().weight.detach()
        self._directions = torch.nn.functional.normalize(self._table[self._whole], dim=1)

    def candidates(self, parts: list[str]) -> dict[int, list[str]]:
        """For a word of one piece, the best guesses under a mask. For another, its nearest input embeddings."""
        framer, found, queries = self._language.framer, {}, []
        chosen = [
            at for at, part in enumerate(parts) if _LETTERS.fullmatch(part) and part.lower() not in self.stop_words
        ]
        for at, pieces in zip(chosen, framer.pieces([f" {parts[at]}" for at in chosen]), strict=True):
            if len(pieces) > 1:
                found[at] = self._best(self._directions @ self._table[pieces].mean(0))
                continue
            before, after = framer.pieces(["".join(parts[:at]).rstrip(" "), "".join(parts[at + 1 :])])
            before = before[-(framer.room() // 2) :]
            row = framer.frame([*before, self._language.tokenizer.mask_token_id, *after])
            queries.append(Query(at, row.ids, [row.starts[0] + len(before)], []))
        for batch in by_length([len(query.ids) for query in queries], self._language.most_rows):
            rows = [queries[index] for index in batch]
            for query, logits in zip(rows, self._language.logits(rows, list(enumerate(rows))), strict=True):
                found[query.owner] = self._best(logits[self._whole])
        return found

    def _best(self, scores: torch.Tensor) -> list[str]:
        return [self._words[index] for index in scores.topk(min(CANDIDATES, len(scores))).indices.tolist()]

    def variants(self, text: str, count: int, *keys: int) -> list[str]:
        parts = _WORD.split(text)
        variants = [list(parts) for _ in range(count)]
        for at, words in self.candidates(parts).items():
            for variant, bits in zip(variants, mix(*keys, at, np.arange(count)).tolist(), strict=True):
                if bits % 100 < PERCENT_REPLACED:
                    variant[at] = words[bits // 100 % len(words)]
        return ["".join(variant) for variant in variants]


def augmented(examples: Sequence[Example], language: LanguageModel, count: int, seed: int) -> list[Example]:
    """Each example, and up to `count` copies that differ from it and from each other."""
    augmenter, result = Augmenter(language, [text for example in examples for text in example.texts]), []
    for number, example in enumerate(examples):
        columns = [augmenter.variants(text, count, seed, number, at) for at, text in enumerate(example.texts)]
        distinct = dict.fromkeys([tuple(example.texts), *zip(*columns, strict=True)])
        result += [replace(example, texts=list(texts)) for texts in distinct]
    return result
