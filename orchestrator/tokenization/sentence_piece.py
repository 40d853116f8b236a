"""Trains SentencePiece."""

from __future__ import annotations

import io
from typing import Any

import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from orchestrator.config.tokenizer import TokenizerConfig
from orchestrator.errors import InputError
from orchestrator.tokenization.text import (
    IDEOGRAPH,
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


def train_sentencepiece(text: str, settings: TokenizerConfig) -> bytes:
    """A model under which decoding gives back the very text, newlines and indentation included."""
    size, ids = settings.vocab_size - settings.sentinels, Vocabulary(settings.vocab_size)
    alphabet = choose_alphabet(normalize(text, settings), settings, size - _RESERVED_PIECES)
    proto = run_trainer(
        lines_of(IDEOGRAPH.sub("\n\\g<0>\n", alphabet.text) if settings.splits_cjk else alphabet.text),
        model_type=settings.kind,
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
