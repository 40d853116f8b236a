"""Learns the kinds of vocabulary that `tokenizers` encodes with: the WordPieces, and word-level and byte-level BPE."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import cache
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from orchestrator.config.tokenizer import TokenizerConfig
from orchestrator.tokenization.conversion import add_special_tokens
from orchestrator.tokenization.sentence_piece import run_trainer
from orchestrator.tokenization.text import (
    CJK,
    JOINERS,
    SPACE,
    SPELLINGS,
    check_size,
    choose_alphabet,
    lines_of,
    normalize,
    normalizers_of,
    sentinel_spellings,
)

_INSIDE, _END = "##", "</w>"
# GPT-2's own pattern ends a word at each mark, so that no piece could span a vowel sign of Hindi or Thai.
_GPT2_WORD = rf"'(?:s|t|re|ve|m|ll|d)| ?[\p{{L}}\p{{M}}{JOINERS}]+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)|\s+"
# WordPiece gives up on a word of over 100 characters, which in Thai is a sentence. A letter keeps its marks.
_AT_MOST_100 = r".{1,100}(?!\p{M})|.{1,100}"

Merges = list[tuple[str, str]]


def learn(text: str, settings: TokenizerConfig) -> Tokenizer:
    room = settings.vocab_size - len(SPELLINGS) - settings.sentinels
    tokenizer = (_byte_level if settings.kind == "byte_bpe" else _word_level)(text, settings, room)
    if steps := normalizers_of(settings):
        tokenizer.normalizer = normalizers.Sequence(steps)
    add_special_tokens(tokenizer, settings.sentinels)
    return tokenizer


def _byte_level(text: str, settings: TokenizerConfig, room: int) -> Tokenizer:
    patterns = [f"[{CJK}]"] * settings.splits_cjk + [_GPT2_WORD]
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    cutting = pre_tokenizers.Sequence([*cuts, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])
    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = _learn_merges(lines_of(normalize(text, settings)), cutting, symbols, room)
    numbers = _number([*symbols, *(left + right for left, right in merges)], settings, room, text)
    tokenizer = Tokenizer(models.BPE(numbers, _within(merges, numbers)))
    tokenizer.pre_tokenizer, tokenizer.decoder = cutting, decoders.ByteLevel()
    return tokenizer


def _word_level(text: str, settings: TokenizerConfig, room: int) -> Tokenizer:
    cuts = [pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Split(Regex(_AT_MOST_100), "isolated")]
    cutting, forms = pre_tokenizers.Sequence(cuts), _forms_of(settings)
    alphabet = choose_alphabet(normalize(text, settings), settings, room, lambda character: len(forms(character)))
    symbols = [form for character in alphabet.kept for form in forms(character)]
    alone = [character for character in alphabet.kept if len(forms(character)) == 1]
    # The trainers also spend entries on forms that cannot occur, such as a comma inside a word.
    size, merges = room + len(alone) + 4, []
    if settings.kind == "word_bpe":
        merges = _learn_merges(lines_of(alphabet.text), cutting, symbols, size, end_of_word_suffix=_END)
        learnt = [left + right for left, right in merges]
    elif settings.kind == "wordpiece":
        pairs = _learn_merges(lines_of(alphabet.text), cutting, symbols, size, continuing_subword_prefix=_INSIDE)
        learnt = [left + right.removeprefix(_INSIDE) for left, right in pairs]
    else:
        spaced = alphabet.text.translate({ord(character): f" {character} " for character in alone})
        learnt = _rewritten_sentencepiece(spaced, settings.kind.removesuffix("_wordpiece"), size, set(alone))
    spare = [form for character in alphabet.spare for form in forms(character)]
    numbers = _number([*symbols, *learnt, *spare], settings, room, text)

    if settings.kind == "word_bpe":
        model = models.BPE(numbers, _within(merges, numbers), unk_token=SPELLINGS["unk"], end_of_word_suffix=_END)
        tokenizer = Tokenizer(model)
        tokenizer.decoder = decoders.BPEDecoder(_END)
    else:
        tokenizer = Tokenizer(models.WordPiece(numbers, unk_token=SPELLINGS["unk"]))
        tokenizer.decoder = decoders.WordPiece()
        # It also gives up on a whole word for one unknown character, unless that is a word of its own.
        known = (piece for piece in numbers if len(piece) == 1 and all(form in numbers for form in forms(piece)))
        escaped = "".join(rf"\x{{{ord(character):x}}}" for character in sorted(known))
        cuts.append(pre_tokenizers.Split(Regex(f"[^{escaped}]+"), "isolated"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(cuts)
    return tokenizer


def _forms_of(settings: TokenizerConfig) -> Callable[[str], list[str]]:
    """The pieces that a character needs. One that is always a word of its own needs only one."""
    cutting = pre_tokenizers.BertPreTokenizer()

    @cache
    def forms(character: str) -> list[str]:
        both = [character + _END, character] if settings.kind == "word_bpe" else [character, _INSIDE + character]
        return both[: 1 if len(cutting.pre_tokenize_str(normalize(character * 2, settings))) > 1 else 2]

    return forms


def _learn_merges(lines: list[str], cutting: Any, symbols: list[str], size: int, **marks: Any) -> Merges:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = cutting
    # The trainer breaks ties by id, and numbers marked symbols in a hash table's order unless it is given them first.
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=symbols, show_progress=False, **marks)
    tokenizer.train_from_iterator(lines, trainer)
    return [(left, right) for left, right in json.loads(tokenizer.to_str())["model"]["merges"]]


def _rewritten_sentencepiece(text: str, algorithm: str, size: int, alone: set[str]) -> list[str]:
    """As for BERTje: a piece that opens a word loses its `▁`, and any other gains `##`. The best come first."""
    proto = run_trainer(lines_of(text), model_type=algorithm, vocab_size=size, bos_id=-1, eos_id=-1)
    pieces = [piece.piece for piece in proto.pieces if piece.type == piece.NORMAL and piece.piece not in alone]
    return [piece[1:] if piece[0] == SPACE else _INSIDE + piece for piece in pieces if piece != SPACE]


def _number(candidates: list[str], settings: TokenizerConfig, room: int, text: str) -> dict[str, int]:
    pieces = [*SPELLINGS.values(), *list(dict.fromkeys(candidates))[:room], *sentinel_spellings(settings.sentinels)]
    check_size(len(pieces), settings, text)
    return {piece: number for number, piece in enumerate(pieces)}


def _within(merges: Merges, numbers: dict[str, int]) -> Merges:
    return [(left, right) for left, right in merges if left in numbers and right in numbers and left + right in numbers]
