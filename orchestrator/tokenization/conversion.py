"""The files that `AutoTokenizer` loads. A SentencePiece model is rewritten to give the same ids for any text."""

from __future__ import annotations

import json
import re
from typing import Any

from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from orchestrator.config.tokenizer import TokenizerConfig
from orchestrator.store.folder import to_json
from orchestrator.tokenization.text import SPACE, SPELLINGS, Vocabulary, normalizers_of, sentinel_spellings

ORIGIN = "origin.json"
"""Only a pretrained tokenizer's stage has this file, which says where it came from."""

# SentencePiece never finds a special or a byte piece in text, but `tokenizers` would. These cuts hide their
# spellings, at places that no learnt piece spans because letters and punctuation never share one.
_RESERVED_SPELLING = rf"\[(?={'|'.join(re.escape(text[1:]) for text in SPELLINGS.values())})|<0(?=x[0-9A-F]{{2}}>)"
_SENTINEL_SPELLING = r"|<(?=extra_id_\d+>)"


def add_special_tokens(tokenizer: Tokenizer, sentinels: int) -> None:
    # A masked word hides its leading space too, so "the [MASK]" must not leave one behind.
    hiding = [SPELLINGS["mask"], *sentinel_spellings(sentinels)]
    tokenizer.add_special_tokens(
        [
            AddedToken(text, special=True, normalized=False, lstrip=text in hiding)
            for text in (*SPELLINGS.values(), *sentinel_spellings(sentinels))
        ]
    )
    tokenizer.post_processor = _frame()


def _frame(segments: bool = False) -> Any:
    return processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1" if segments else "[CLS] $A [SEP] $B [SEP]",
        special_tokens=[(SPELLINGS["cls"], Vocabulary.cls), (SPELLINGS["sep"], Vocabulary.sep)],
    )


def transformers_files(tokenizer: Tokenizer, sentinels: int = 0) -> dict[str, bytes]:
    settings: dict[str, Any] = {
        # This class takes tokenizer.json as it is. A model's own class would build its pipeline anew.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        **{f"{role}_token": spelling for role, spelling in SPELLINGS.items()},
        "bos_token": SPELLINGS["cls"],
        "eos_token": SPELLINGS["sep"],
    }
    if sentinels:
        settings["extra_special_tokens"] = sentinel_spellings(sentinels)[::-1]
    return {"tokenizer.json": tokenizer.to_str().encode(), "tokenizer_config.json": to_json(settings)}


def files_for_model(
    files: dict[str, bytes], causal: bool, longest_sequence: int, segments: bool = False
) -> dict[str, bytes]:
    """The tokenizer's files as one model ships them. A decoder is given text as it is, with no [CLS] and [SEP].

    With `segments`, the second text of a pair has token type 1. Another project's tokenizer stays as it is.
    """
    is_borrowed, files = ORIGIN in files, {name: content for name, content in files.items() if name != ORIGIN}
    tokenizer, settings = json.loads(files["tokenizer.json"]), json.loads(files["tokenizer_config.json"])
    specials = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    if is_borrowed and [specials.get(number) for number in range(len(SPELLINGS))] != list(SPELLINGS.values()):
        return files
    # One of ours that comes from another export still has that model's frame.
    tokenizer["post_processor"] = None if causal else json.loads(_frame(segments).__getstate__())
    settings |= {
        "model_max_length": longest_sequence,
        "bos_token": SPELLINGS["sep" if causal else "cls"],
        "padding_side": "left" if causal else "right",
        "model_input_names": ["input_ids", *["token_type_ids"] * (segments and not causal), "attention_mask"],
    }
    rewritten = json.dumps(tokenizer, ensure_ascii=False).encode()
    return files | {"tokenizer.json": rewritten, "tokenizer_config.json": to_json(settings)}


def keeping_class(files: dict[str, bytes], model_type: str) -> dict[str, bytes]:
    """For some types, such as Qwen2, `AutoTokenizer` builds the type's own pipeline unless there is an `auto_map`."""
    from transformers.models.auto.tokenization_auto import (
        MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS,
        TOKENIZER_MAPPING_NAMES,
    )

    settings = json.loads(files["tokenizer_config.json"])
    name = settings["tokenizer_class"]
    if model_type not in MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS or TOKENIZER_MAPPING_NAMES.get(model_type) == name:
        return files
    settings["auto_map"] = {"AutoTokenizer": [None, f"transformers.{name}"]}
    return files | {"tokenizer_config.json": to_json(settings)}


def convert(model: bytes, settings: TokenizerConfig) -> Tokenizer:
    proto = ModelProto.FromString(model)
    if proto.trainer_spec.model_type == TrainerSpec.UNIGRAM:
        scored = [(piece.piece, piece.score) for piece in proto.pieces]
        tokenizer = Tokenizer(models.Unigram(scored, unk_id=Vocabulary.unk, byte_fallback=True))
    else:
        numbers = {piece.piece: number for number, piece in enumerate(proto.pieces)}
        tokenizer = Tokenizer(models.BPE(numbers, _merges(proto), unk_token=SPELLINGS["unk"], byte_fallback=True))
    spaces, casing = normalizers.Replace(" ", SPACE), normalizers_of(settings)
    tokenizer.normalizer = normalizers.Sequence([*casing, spaces]) if casing else spaces
    reserved = _RESERVED_SPELLING + (_SENTINEL_SPELLING if settings.sentinels else "")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(reserved), "merged_with_previous")
    tokenizer.decoder = decoders.Sequence([decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()])
    add_special_tokens(tokenizer, settings.sentinels)
    return tokenizer


def _merges(proto: ModelProto) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbours that spell a piece, the earliest learnt first."""
    learnt = [piece.piece for piece in proto.pieces if piece.type == piece.NORMAL]
    known = set(learnt)
    return [
        (piece[:cut], piece[cut:])
        for piece in learnt
        for cut in reversed(range(1, len(piece)))
        if piece[:cut] in known and piece[cut:] in known
    ]
