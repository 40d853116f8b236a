"""Encodes text with any tokenizer, with offsets, and marks the tokens at which words and sentences start."""

from __future__ import annotations

import itertools
import re
import sys
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import regex
import sentencepiece
from tokenizers import Tokenizer, models

from orchestrator.store.folder import StoredFile
from orchestrator.tokenization.conversion import ORIGIN
from orchestrator.tokenization.text import CJK, JOINERS, SPACE, Vocabulary

# SentencePiece's 32-bit sums stay exact over this much text. No piece spans a line break, so cuts there are free.
_PASSAGE = re.compile(r"(?:[^\n]*\n){1,20}|[^\n]+")


class EncodedText(NamedTuple):
    ids: np.ndarray
    starts: np.ndarray
    """The character at which each piece starts. The pieces of one character all start there."""
    ends: np.ndarray
    respelt: bool = False
    """The tokenizer took some text for a special token, and that has been undone."""


def open_encoder(files: Mapping[str, StoredFile], vocabulary: Vocabulary) -> SentencePieceEncoder | HuggingFaceEncoder:
    if "tokenizer.model" in files and ORIGIN not in files:
        return SentencePieceEncoder(files["tokenizer.model"].read())
    return HuggingFaceEncoder(files["tokenizer.json"].read(), vocabulary)


class SentencePieceEncoder:
    def __init__(self, model: bytes) -> None:
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.pieces: list[str] = self._processor.id_to_piece(list(range(self._processor.vocab_size())))
        self.continues_word = np.zeros(len(self.pieces), bool)
        self._characters = np.array([self._count_characters(number) for number in range(len(self.pieces))])

    def _count_characters(self, number: int) -> int:
        """Of the bytes of a character, the first counts for it."""
        piece = self.pieces[number]
        return int(piece[3] not in "89AB") if self._processor.is_byte(number) else len(piece)

    def __call__(self, text: str) -> EncodedText:
        passages = map(self._processor.encode, _PASSAGE.findall(text))
        ids = np.fromiter(itertools.chain.from_iterable(passages), np.int64)
        lengths = self._characters[ids]
        if lengths.sum() != len(text):  # Characters were dropped or taken apart with the accents.
            return self._with_own_offsets(text)
        ends = np.cumsum(lengths)
        return EncodedText(ids, ends - np.maximum(lengths, 1), ends)

    def _with_own_offsets(self, text: str) -> EncodedText:
        """Four times as slow."""
        ids: list[int] = []
        offsets = [_array([])]
        for passage in _PASSAGE.finditer(text):
            encoded = self._processor.encode(passage[0], return_type="offset_mapping")
            ids += encoded["ids"]
            offsets.append(_array(encoded["offsets"]) + passage.start())
        return EncodedText(np.array(ids, np.int64), *np.concatenate(offsets).T)


class HuggingFaceEncoder:
    def __init__(self, description: bytes, vocabulary: Vocabulary) -> None:
        from orchestrator.tokenization.word_cache import WordCache, encodes_words_apart  # It imports numba.

        self._tokenizer = tokenizer = Tokenizer.from_buffer(description)
        tokenizer.encode_special_tokens = True
        tokenizer.post_processor = None  # RoBERTa's would trim the offsets.
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self.pieces: list[str] = [tokenizer.id_to_token(number) or "" for number in range(vocabulary.size)]
        mark = tokenizer.model.continuing_subword_prefix if isinstance(tokenizer.model, models.WordPiece) else None
        self.continues_word = np.array([bool(mark) and piece.startswith(str(mark)) for piece in self.pieces])
        self._unknown, self._special = vocabulary.unk, set(vocabulary.special)
        self._encode = WordCache(self._encode_whole) if encodes_words_apart(description) else self._encode_whole

    def __call__(self, text: str) -> EncodedText:
        return EncodedText(*self._encode(text))

    def _encode_whole(self, text: str) -> EncodedText:
        encoded = self._tokenizer.encode(text, add_special_tokens=False)
        found = ids = encoded.ids
        offsets = encoded.offsets
        if not self._special.isdisjoint(ids):
            spelt = [
                (part, span)
                for number, span in zip(ids, offsets, strict=True)
                for part in (self._as_text(number, text[slice(*span)]) if number in self._special else (number,))
            ]
            ids, offsets = [number for number, _ in spelt], [span for _, span in spelt]
        starts, ends = _array(offsets).T
        return EncodedText(np.array(ids, np.int64), starts, ends, ids != found)

    def _as_text(self, number: int, text: str) -> list[int]:
        """XLM-R's and T5's special tokens are also pieces of their unigram model, which finds them in any text."""
        if number == self._unknown and self.pieces[number] not in text:
            return [number]
        return [token.id for character in self.pieces[number] for token in self._tokenizer.model.tokenize(character)]


def _array(offsets: list[tuple[int, int]]) -> np.ndarray:
    return np.fromiter(itertools.chain.from_iterable(offsets), np.int64, 2 * len(offsets)).reshape(-1, 2)


SPACELESS = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
"""Thai, Lao, Tibetan, Burmese, Khmer, kana and Han. They write no spaces between words."""

_JOINS, _ALONE, _SPACELESS, _SPACE, _NEWLINE = range(5)
_CHINESE = re.compile(f"[{CJK}]{{2,}}")


def count_words(text: str) -> int:
    """Without punctuation, and whatever the tokenizer."""
    from orchestrator.corpus.words import PUNCTUATION, split_words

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


def word_starts(text: str, cut: EncodedText, continues_word: np.ndarray, segmenter: str = "none") -> np.ndarray:
    """`continues_word` marks the ids that say so themselves, as WordPiece's `##` does."""
    points = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    kinds = np.append(_kinds()[points], _NEWLINE)
    opens = (kinds != _JOINS) | np.roll(kinds != _JOINS, 1)
    if segmenter != "none" and (kinds == _SPACELESS).any():
        _join_unspaced_words(points, opens)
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


def _join_unspaced_words(points: np.ndarray, opens: np.ndarray) -> None:
    from orchestrator.corpus.words import IDEOGRAPH, character_classes, unspaced_breaks

    if len(breaks := unspaced_breaks(points)):
        letters = np.flatnonzero(character_classes()[points] >= IDEOGRAPH)
        opens[letters] = breaks[letters]


def _join_chinese_words(text: str, opens: np.ndarray) -> None:
    import rjieba

    for run in _CHINESE.finditer(text):
        opens[run.start() + 1 : run.end()] = False
        opens[run.start() + np.cumsum([len(word) for word in rjieba.cut(run[0])])] = True


_SPACELESS_PIECE = re.compile(f"[{SPACELESS}]")
_SPACELESS_LEAD_BYTES = range(0xE3, 0xEA)
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


def _stands_alone(character: str) -> bool:
    """Punctuation is a word of its own, as in BERT."""
    is_sign = unicodedata.category(character)[0] in "PSZC" and character not in JOINERS
    return is_sign or bool(_SPACELESS_PIECE.match(character))


class Boundaries:
    def __init__(self, pieces: Sequence[str], special: Sequence[int]) -> None:
        matches = [_BYTE.fullmatch(piece) for piece in pieces]
        byte = np.array([int(match[1], 16) if match else -1 for match in matches])
        # A byte of a longer character reads as a letter here, and the lines below see to the rest.
        texts = [
            piece.replace(SPACE, " ") if value < 0 else chr(value) if value < 0x80 else "x"
            for piece, value in zip(pieces, byte, strict=True)
        ]
        for number in special:
            texts[number] = "\n"
        self.piece_bytes = np.array([len(text.encode()) for text in texts], np.int64)
        self.piece_bytes[list(special)] = 0
        self._opens_word = np.array([_stands_alone(text[0]) for text in texts]) | np.isin(byte, _SPACELESS_LEAD_BYTES)
        self._closes_word = np.array([_stands_alone(text[-1]) for text in texts])
        self._blank = np.array([not text.strip(" ") for text in texts])
        self._newline = np.array([text == "\n" for text in texts])

    def word_starts(self, tokens: np.ndarray) -> np.ndarray:
        starts = np.ones(len(tokens), bool)
        before, after = tokens[:-1], tokens[1:]
        # A bare space belongs to the word that follows it, like the space inside a piece.
        starts[1:] = (self._opens_word[after] | self._closes_word[before]) & (
            ~self._blank[before] | self._newline[after]
        )
        return starts


# Only those that seldom end a sentence, and that a capital or a number often follows.
_ABBREVIATIONS = {
    "": "dr prof mr mrs st vs ca cf fig vol pp nr",
    "en": "ms messrs mt gen gov rep sen rev col capt lt sgt hon jan feb aug sept oct nov dec approx ft",
    "nl": "dhr mevr mw drs ir ing ds jhr bijv bv blz nl resp art zg zgn vgl jl",
    "de": "hr fr bzw vgl bspw ggf evtl sog inkl abs bd mio mrd geb hl dipl",
    "fr": "mm mme mmes mlle mgr ste av chap env",
    "it": "sig sigg dott avv ing on geom rag pag art cap cav",
    "fi": "esim mm ns ks vrt klo noin tri hra rva",
}
_KNOWN = {language: frozenset(f"{words} {_ABBREVIATIONS['']}".split()) for language, words in _ABBREVIATIONS.items()}
_WRITE_ORDINALS_WITH_A_STOP = ("de", "fi")
_CLOSING = r"\p{Pe}\p{Pf}\p{Pi}\"'"
_CANDIDATE = regex.compile(
    # Latin marks also occur inside numbers and addresses, so they count only before a space. French puts one before ».
    rf"(?V1)(?<![.!?…])(?P<latin>[.!?…]++)[{_CLOSING}]*+(?:[ \xa0\u202f]»(?=\s))?\s++"
    r"|[[\p{Sentence_Terminal}។៕།]--[.!?]]++[\p{Pe}\p{Pf}]*+\s*+"
    r"|\n\s*+"
)
# `re` finds plain characters many times faster than `regex` tries the pattern above.
_MARKS = "".join(regex.findall(r"[\p{Sentence_Terminal}…។៕།\n]", "".join(map(chr, range(0x10000)))))
_MARK = re.compile(f"[{_MARKS}]")
_LAST_WORD = regex.compile(r"(?r)[\p{L}\p{N}]*\Z")
_CONTINUATION = regex.compile(r"[\p{Ps}\p{Pi}\p{Pf}\"'—–\- ]{0,4}\p{Ll}|[,;:]")
_INITIAL = regex.compile(r"[\p{Cased}\p{Arabic}]")
_WRAP = regex.compile(r"\n(?<=[\p{L},] *\r?\n) *\p{Ll}")
_WRAPPED_FROM_SHARE = 0.2


def sentence_offsets(text: str, language: str) -> list[int]:
    """The first character of each sentence but the first."""
    has_capitals = not text.islower()
    is_wrapped = has_capitals and len(_WRAP.findall(text)) > _WRAPPED_FROM_SHARE * text.count("\n")
    offsets = []
    for found in _candidates(text):
        breaks = found[0].count("\n")
        if breaks > 1 or (breaks and not is_wrapped) or not (found["latin"] or found[0][0] == "\n"):
            ends = True
        elif not found["latin"] or (has_capitals and _CONTINUATION.match(text, found.end())):
            ends = False
        else:
            ends = found[0].rstrip() != "." or not _is_shortened(text, found.start(), language)
        if ends and found.end() < len(text):
            offsets.append(found.end())
    return offsets


def _candidates(text: str) -> Iterator[regex.Match[str]]:
    place = len(text) - len(text.lstrip())
    for mark in _MARK.finditer(text, place):
        if mark.start() >= place and (found := _CANDIDATE.match(text, mark.start())):
            place = found.end()
            yield found


def _is_shortened(text: str, stop: int, language: str) -> bool:
    before = text[max(stop - 12, 0) : stop]
    word = _LAST_WORD.search(before)[0]
    if word.isdigit():
        numbers_a_list = not before.removesuffix(word).rpartition("\n")[2].strip()
        return len(word) <= 2 and (numbers_a_list or language in _WRITE_ORDINALS_WITH_A_STOP)
    if len(word) == 1:
        return bool(_INITIAL.match(word)) and before[-2:-1] not in ("'", "’")
    return word.lower() in _KNOWN.get(language, _KNOWN[""])


def sentence_starts(text: str, language: str, cut: EncodedText, word_starts: np.ndarray) -> np.ndarray:
    """For each piece. A sentence never starts inside a word."""
    starts = np.zeros(len(cut.ids), bool)
    reach = np.maximum.accumulate(np.maximum(cut.ends, cut.starts + 1))
    pieces = np.searchsorted(reach, sentence_offsets(text, language), "right")
    start_of_word = np.maximum.accumulate(np.where(word_starts, np.arange(len(starts)), 0))
    starts[start_of_word[pieces[pieces < len(starts)]]] = True
    starts[:1] = True
    return starts


class Marked(NamedTuple):
    tokens: np.ndarray
    """Closed by [SEP]."""
    word_starts: np.ndarray
    sentence_starts: np.ndarray


@dataclass
class Marker:
    files: dict[str, StoredFile]
    vocabulary: Vocabulary
    segmenter: str = "none"

    @cached_property
    def encoder(self) -> SentencePieceEncoder | HuggingFaceEncoder:
        return open_encoder(self.files, self.vocabulary)

    @cached_property
    def _boundaries(self) -> Boundaries | None:
        """Our SentencePiece pieces spell the very text, so they tell its words and bytes without a look at it."""
        is_ours = isinstance(self.encoder, SentencePieceEncoder)
        return Boundaries(self.encoder.pieces, self.vocabulary.special) if is_ours else None

    def __call__(self, text: str, language: str, spelt: np.ndarray | None = None) -> Marked:
        """Adds to `spelt`, by id, the bytes of text that the pieces stand for."""
        cut = self.encoder(text)
        tokens = np.append(cut.ids, self.vocabulary.sep)
        if self._boundaries and (self.segmenter == "none" or not _SPACELESS_PIECE.search(text)):
            words = self._boundaries.word_starts(tokens)
        else:
            words = np.append(word_starts(text, cut, self.encoder.continues_word, self.segmenter), True)
        sentences = np.append(sentence_starts(text, language, cut, words[:-1]), not len(cut.ids))
        if spelt is not None and not self._boundaries:
            np.add.at(spelt, cut.ids, _bytes_of(text, cut).astype(spelt.dtype))  # Of one type, it is much faster.
        return Marked(tokens.astype(np.uint16 if self.vocabulary.size <= 1 << 16 else np.uint32), words, sentences)

    def piece_bytes(self, counts: np.ndarray, spelt: np.ndarray) -> np.ndarray:
        """Where spaces or letters are dropped, a piece stands for the mean of the bytes that it was seen to cover."""
        if self._boundaries:
            return self._boundaries.piece_bytes
        unseen = np.array([len(piece) for piece in self.encoder.pieces])
        unseen[list(self.vocabulary.special)] = 0
        return np.where(counts > 0, spelt / np.maximum(counts, 1), unseen).astype(np.float32)


def _bytes_of(text: str, cut: EncodedText) -> np.ndarray:
    """From the end of the piece before to a piece's own end."""
    encoded = np.frombuffer(text.encode(), np.uint8)
    byte_of_character = np.append(np.flatnonzero(encoded >> 6 != 0b10), len(encoded))
    return np.diff(byte_of_character[np.maximum.accumulate(cut.ends)], prepend=0)
