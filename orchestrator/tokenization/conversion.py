"""Rewrites a SentencePiece model as the files that `AutoTokenizer` loads, with the same ids for any text."""

from __future__ import annotations

import json
import re

from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from orchestrator.store.folder import to_json
from orchestrator.tokenization.special import SPACE, SPELLINGS, Vocabulary

# SentencePiece never finds a special or a byte piece in text, but `tokenizers` would. These cuts hide their
# spellings, at places that no learnt piece spans because letters and punctuation never share one.
_RESERVED_SPELLING = rf"\[(?={'|'.join(re.escape(text[1:]) for text in SPELLINGS.values())})|<0(?=x[0-9A-F]{{2}}>)"


def transformers_files(model: bytes) -> dict[str, bytes]:
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        **{f"{role}_token": spelling for role, spelling in SPELLINGS.items()},
        "bos_token": SPELLINGS["cls"],
        "eos_token": SPELLINGS["sep"],
    }
    return {"tokenizer.json": convert(model).to_str().encode(), "tokenizer_config.json": to_json(settings)}


def files_for_model(files: dict[str, bytes], causal: bool, longest_sequence: int) -> dict[str, bytes]:
    """The tokenizer's files as one model ships them. A decoder is given text as it is, with no [CLS] and [SEP]."""
    tokenizer, settings = json.loads(files["tokenizer.json"]), json.loads(files["tokenizer_config.json"])
    settings["model_max_length"] = longest_sequence
    if causal:
        tokenizer["post_processor"] = None
        settings |= {"bos_token": SPELLINGS["sep"], "padding_side": "left"}
    rewritten = json.dumps(tokenizer, ensure_ascii=False).encode()
    return files | {"tokenizer.json": rewritten, "tokenizer_config.json": to_json(settings)}


def convert(model: bytes) -> Tokenizer:
    proto = ModelProto.FromString(model)
    ids = Vocabulary(len(proto.pieces))
    if proto.trainer_spec.model_type == TrainerSpec.UNIGRAM:
        scored = [(piece.piece, piece.score) for piece in proto.pieces]
        tokenizer = Tokenizer(models.Unigram(scored, unk_id=ids.unk, byte_fallback=True))
    else:
        numbers = {piece.piece: number for number, piece in enumerate(proto.pieces)}
        tokenizer = Tokenizer(models.BPE(numbers, _merges(proto), unk_token=SPELLINGS["unk"], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", SPACE)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(_RESERVED_SPELLING), "merged_with_previous")
    tokenizer.decoder = decoders.Sequence([decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()])
    # A masked word hides its leading space too, so "the [MASK]" must not leave one behind.
    tokenizer.add_special_tokens(
        [AddedToken(text, special=True, normalized=False, lstrip=role == "mask") for role, text in SPELLINGS.items()]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B [SEP]",
        special_tokens=[(SPELLINGS["cls"], ids.cls), (SPELLINGS["sep"], ids.sep)],
    )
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
