"""Trains vocabularies, with SentencePiece or with the `tokenizers` library."""

from __future__ import annotations

import io
import json
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from orchestrator.config.tokenizer import TokenizerConfig
from orchestrator.errors import InputError
from orchestrator.tokenization.text import (
    CJK,
    IDEOGRAPH,
    INSIDE,
    JOINERS,
    SPACE,
    SPELLINGS,
    Vocabulary,
    check_size,
    choose_alphabet,
    decompositions,
    lines_of,
    normalize,
    normalizers_of,
    sentinel_spellings,
)

_RESERVED_PIECES = len(SPELLINGS) + 256 + 1  # The specials, the bytes and the newline.
_ROLES = {"pad": "pad", "unk": "unk", "bos": "cls", "eos": "sep"}
# The result depends on how sums are split over threads, so this must not follow the machine.
_TRAINER_THREADS = 8
_SCORE_GRID = 64
# The rest of Unicode is surrogates, plain ideographs, private or unassigned.
_MAY_CHANGE = (range(0x20, 0xD800), range(0xE000, 0x20000), range(0x2F800, 0x30000), range(0xE0000, 0xE1000))


def train_sentencepiece(text: str, settings: TokenizerConfig, algorithm: str) -> bytes:
    """A model under which decoding gives back the very text, newlines and indentation included."""
    size, ids = settings.vocab_size - settings.sentinels, Vocabulary(settings.vocab_size)
    alphabet = choose_alphabet(normalize(text, settings), settings, size - _RESERVED_PIECES)
    proto = run_trainer(
        lines_of(IDEOGRAPH.sub("\n\\g<0>\n", alphabet.text) if settings.splits_cjk else alphabet.text),
        model_type=algorithm,
        vocab_size=size,
        byte_fallback=True,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        # transformers cannot follow SentencePiece's added space on text that starts with one.
        add_dummy_prefix=False,
        user_defined_symbols=["\n"],
        **{f"{theirs}_id": getattr(ids, ours) for theirs, ours in _ROLES.items()},
        **{f"{theirs}_piece": SPELLINGS[ours] for theirs, ours in _ROLES.items()},
        control_symbols=[SPELLINGS["mask"]],
    )
    if settings.splits_cjk:  # Such text may yield hardly any longer piece, which leaves room for rarer characters.
        lowest = min(piece.score for piece in proto.pieces)
        for character in [*filter(IDEOGRAPH.match, alphabet.spare)][: size - len(proto.pieces)]:
            proto.pieces.add(piece=character, score=lowest)
    check_size(len(proto.pieces) + settings.sentinels, settings, text)
    # SentencePiece sums scores in 32 bits and transformers in 64. On a grid both are exact, so ties break alike.
    for piece in proto.pieces:
        piece.score = round(piece.score * _SCORE_GRID) / _SCORE_GRID
    for spelling in sentinel_spellings(settings.sentinels):
        proto.pieces.add(piece=spelling, type=ModelProto.SentencePiece.CONTROL)
    if normalizers_of(settings):
        proto.normalizer_spec.name = "user_defined"
        proto.normalizer_spec.precompiled_charsmap = _character_map(settings)
    return proto.SerializeToString()


def run_trainer(lines: list[str], **options: Any) -> ModelProto:
    model = io.BytesIO()
    sentencepiece.set_random_generator_seed(0)
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=model,
            hard_vocab_limit=False,
            character_coverage=1.0,
            normalization_rule_name="identity",
            max_sentence_length=1 << 16,
            train_extremely_large_corpus=sum(map(len, lines)) + len(lines) > 1 << 30,
            num_threads=_TRAINER_THREADS,
            minloglevel=2,
            **options,
        )
    except RuntimeError as error:
        raise InputError(f"SentencePiece cannot learn from this text: {error}", "tokenizer.vocab_size") from None
    return ModelProto.FromString(model.getvalue())


def _character_map(settings: TokenizerConfig) -> bytes:
    """Puts the casing into `tokenizer.model` itself, so that it too gives the ids of training."""
    characters = [chr(point) for points in _MAY_CHANGE for point in points]
    normal = normalize("\n".join(characters), settings).split("\n")
    rules = [(before, after) for before, after in zip(characters, normal, strict=True) if before != after]
    if settings.strip_accents:  # Which also puts together what was typed in parts.
        changes = dict(rules)
        rules += [(parts, changes.get(whole, whole)) for whole, parts in decompositions().items()]
    compiled = sentencepiece.SentencePieceNormalizer(norm_map=rules).serialized_model_proto()
    return ModelProto.FromString(compiled).normalizer_spec.precompiled_charsmap


_END = "</w>"
# GPT-2's own pattern ends a word at each mark, so that no piece could span a vowel sign of Hindi or Thai.
GPT2_WORD = rf"'(?:s|t|re|ve|m|ll|d)| ?[\p{{L}}\p{{M}}{JOINERS}]+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)|\s+"
# WordPiece gives up on a word of over 100 characters, which in Thai is a sentence. A letter keeps its marks.
_AT_MOST_100 = r".{1,100}(?!\p{M})|.{1,100}"

Merges = list[tuple[str, str]]


def _room(settings: TokenizerConfig) -> int:
    return settings.vocab_size - len(SPELLINGS) - settings.sentinels


def train_byte_bpe(text: str, settings: TokenizerConfig) -> Tokenizer:
    patterns = [f"[{CJK}]"] * settings.splits_cjk + [GPT2_WORD]
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    cutting = pre_tokenizers.Sequence([*cuts, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])
    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = _learn_merges(lines_of(normalize(text, settings)), cutting, symbols, _room(settings))
    numbers = number_pieces([*symbols, *(left + right for left, right in merges)], settings, text)
    tokenizer = Tokenizer(models.BPE(numbers, _within(merges, numbers)))
    tokenizer.pre_tokenizer, tokenizer.decoder = cutting, decoders.ByteLevel()
    return tokenizer


class _WordAlphabet:
    """The characters of a kind that cuts text into words first. `forms` gives a character's two pieces."""

    def __init__(self, text: str, settings: TokenizerConfig, forms: Callable[[str], list[str]]) -> None:
        words = pre_tokenizers.BertPreTokenizer()

        @cache
        def needed(character: str) -> list[str]:  # One that is always a word of its own needs only the first.
            return forms(character)[: 1 if len(words.pre_tokenize_str(normalize(character * 2, settings))) > 1 else 2]

        alphabet = choose_alphabet(normalize(text, settings), settings, _room(settings), lambda one: len(needed(one)))
        self.forms, self.text = needed, alphabet.text
        self.cuts = [words, pre_tokenizers.Split(Regex(_AT_MOST_100), "isolated")]
        self.symbols = [form for character in alphabet.kept for form in needed(character)]
        self.spare = [form for character in alphabet.spare for form in needed(character)]
        self.alone = [character for character in alphabet.kept if len(needed(character)) == 1]
        # The trainers also spend entries on forms that cannot occur, such as a comma inside a word.
        self.size = _room(settings) + len(self.alone) + 4

    def merges(self, **marks: str) -> Merges:
        return _learn_merges(lines_of(self.text), pre_tokenizers.Sequence(self.cuts), self.symbols, self.size, **marks)

    def words(self) -> Counter[str]:
        cutting, words = pre_tokenizers.Sequence(self.cuts), Counter[str]()
        for chunk, count in Counter(chunk for line in lines_of(self.text) for chunk in line.split()).items():
            for word, _ in cutting.pre_tokenize_str(chunk):
                words[word] += count
        return words


def train_word_bpe(text: str, settings: TokenizerConfig) -> Tokenizer:
    alphabet = _WordAlphabet(text, settings, lambda character: [character + _END, character])
    merges = alphabet.merges(end_of_word_suffix=_END)
    numbers = number_pieces([*alphabet.symbols, *map("".join, merges), *alphabet.spare], settings, text)
    model = models.BPE(numbers, _within(merges, numbers), unk_token=SPELLINGS["unk"], end_of_word_suffix=_END)
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(alphabet.cuts), decoders.BPEDecoder(_END)
    return tokenizer


def train_wordpiece(
    text: str, settings: TokenizerConfig, sentencepiece_algorithm: str | None, pretrained: Tokenizer | None = None
) -> Tokenizer:
    alphabet = _WordAlphabet(text, settings, lambda character: [character, INSIDE + character])
    if sentencepiece_algorithm:
        spaced = alphabet.text.translate({ord(character): f" {character} " for character in alphabet.alone})
        learnt = _rewritten_sentencepiece(spaced, sentencepiece_algorithm, alphabet.size, set(alphabet.alone))
    else:
        merges = alphabet.merges(continuing_subword_prefix=INSIDE)
        learnt = [left + right.removeprefix(INSIDE) for left, right in merges]
    if pretrained:
        from orchestrator.tokenization.trimming import rank_pieces

        room = _room(settings) - len(alphabet.symbols)
        learnt = rank_pieces(alphabet.words(), alphabet.symbols, learnt, pretrained, room)
    numbers = number_pieces([*alphabet.symbols, *learnt, *alphabet.spare], settings, text)
    tokenizer = Tokenizer(models.WordPiece(numbers, unk_token=SPELLINGS["unk"]))
    # WordPiece gives up on a whole word for one unknown character, unless that is a word of its own.
    known = (piece for piece in numbers if len(piece) == 1 and all(form in numbers for form in alphabet.forms(piece)))
    escaped = "".join(rf"\x{{{ord(character):x}}}" for character in sorted(known))
    cuts = [*alphabet.cuts, pre_tokenizers.Split(Regex(f"[^{escaped}]+"), "isolated")]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(cuts), decoders.WordPiece()
    return tokenizer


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
    return [piece[1:] if piece[0] == SPACE else INSIDE + piece for piece in pieces if piece != SPACE]


def number_pieces(candidates: list[str], settings: TokenizerConfig, text: str) -> dict[str, int]:
    room = _room(settings)
    pieces = [*SPELLINGS.values(), *list(dict.fromkeys(candidates))[:room], *sentinel_spellings(settings.sentinels)]
    check_size(len(pieces), settings, text)
    return {piece: number for number, piece in enumerate(pieces)}


def _within(merges: Merges, numbers: dict[str, int]) -> Merges:
    return [(left, right) for left, right in merges if left in numbers and right in numbers and left + right in numbers]
