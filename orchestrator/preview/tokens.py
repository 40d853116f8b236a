"""How many tokens a byte of the corpus will make, by a vocabulary that is learnt in a few seconds."""

from __future__ import annotations

import math
import random

from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

from orchestrator.tokenization.learners import GPT2_WORD

_PASSAGE_CHARACTERS, _LEARNT_BYTES, _COUNTED_PASSAGES = 1000, 3_000_000, 300


def tokens_per_byte(sources: list[list[str]], corpus_bytes: int, vocabulary_size: int) -> list[float]:
    """For each source's sample. The vocabulary flatters what it has seen and slights the rest: the truth is between."""
    splits = [_split(texts, _COUNTED_PASSAGES // len(sources) + 1) for texts in sources]
    share = min(_LEARNT_BYTES / max(sum(_size(seen) for seen, _ in splits), 1), 1)
    splits = [(seen[: math.ceil(share * len(seen))], unseen) for seen, unseen in splits]
    learnt = [passage for seen, _ in splits for passage in seen]
    tokenizer, to_bytes = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(GPT2_WORD), "isolated"), to_bytes])
    trainer = trainers.BpeTrainer(vocab_size=vocabulary_size, initial_alphabet=to_bytes.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(learnt, trainer)

    def rate(passages: list[str]) -> float:
        counted = passages[:_COUNTED_PASSAGES]
        return sum(map(len, tokenizer.encode_batch_fast(counted))) / max(_size(counted), 1)

    novelty = max(1 - _size(learnt) / max(corpus_bytes, 1), 0) / 2
    return [(1 - novelty) * rate(seen) + novelty * rate(unseen or seen) for seen, unseen in splits]


def _split(texts: list[str], most_unseen: int) -> tuple[list[str], list[str]]:
    """Passages to learn from, shuffled, and others to count."""
    passages = [
        text[at : at + _PASSAGE_CHARACTERS] for text in texts for at in range(0, len(text), _PASSAGE_CHARACTERS)
    ]
    random.Random(0).shuffle(passages)
    count = min(most_unseen, len(passages) // 10)
    return passages[count:], passages[:count]


def _size(texts: list[str]) -> int:
    return sum(len(text.encode()) for text in texts)
