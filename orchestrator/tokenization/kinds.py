"""The kinds of tokenizer that `tokenizer.kind` names. They are imported with the config, and their trainers late."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from orchestrator.config.tokenizer import TokenizerConfig
from orchestrator.errors import InputError

if TYPE_CHECKING:
    from tokenizers import Tokenizer


class TokenizerKind(TokenizerConfig):
    """A tokenizer that the `tokenizers` library runs. A kind of your own needs only `train`."""

    def train(self, text: str) -> Tokenizer:
        """Learns from raw `text`. The normaliser and the special tokens are added to the result afterwards."""
        raise NotImplementedError

    def vocabulary(self, pieces: list[str], text: str) -> dict[str, int]:
        """Ids for the special tokens, as many of `pieces` as fit, and the sentinels. Too few pieces are an error."""
        from orchestrator.tokenization import learners

        return learners.number_pieces(pieces, self, text)

    def normalize(self, text: str) -> str:
        """`text` as the tokenizer will see it, after `lowercase` and the like."""
        from orchestrator.tokenization.text import normalize

        return normalize(text, self)

    def learn_files(self, text: str, pretrained: Tokenizer | None = None) -> dict[str, bytes]:
        return self._files_of(self.train(text))

    def _files_of(self, tokenizer: Tokenizer) -> dict[str, bytes]:
        from tokenizers import normalizers

        from orchestrator.tokenization.conversion import add_special_tokens, transformers_files
        from orchestrator.tokenization.text import SPELLINGS, normalizers_of

        if steps := normalizers_of(self):
            tokenizer.normalizer = normalizers.Sequence(steps)
        add_special_tokens(tokenizer, self.sentinels)
        specials = [tokenizer.id_to_token(number) for number in range(len(SPELLINGS))]
        if specials != list(SPELLINGS.values()) or tokenizer.get_vocab_size() != self.vocab_size:
            raise InputError(f"{self.kind} should take its ids from `self.vocabulary(pieces, text)`", "tokenizer.kind")
        return transformers_files(tokenizer, self.sentinels)


class SentencePiece(TokenizerConfig):
    """Decoding gives back the very text, newlines and indentation included."""

    algorithm: ClassVar[str]

    def learn_files(self, text: str, pretrained: Tokenizer | None = None) -> dict[str, bytes]:
        from orchestrator.tokenization import learners
        from orchestrator.tokenization.conversion import convert, transformers_files

        model = learners.train_sentencepiece(text, self, self.algorithm)
        return {"tokenizer.model": model, **transformers_files(convert(model, self), self.sentinels)}


class Unigram(SentencePiece):
    """SentencePiece's unigram language model, with byte fallback."""

    algorithm = "unigram"


class Bpe(SentencePiece):
    """SentencePiece's byte-pair encoding, with byte fallback."""

    algorithm = "bpe"


class ByteBpe(TokenizerKind):
    """Byte-level BPE, as in GPT-2 and RoBERTa."""

    def train(self, text: str) -> Tokenizer:
        from orchestrator.tokenization import learners

        return learners.train_byte_bpe(text, self)


class WordBpe(TokenizerKind):
    """BPE within words, whose last piece is marked, as in GPT and XLM."""

    keeps_spaces = False

    def train(self, text: str) -> Tokenizer:
        from orchestrator.tokenization import learners

        return learners.train_word_bpe(text, self)


class WordPiece(TokenizerKind):
    """BERT's WordPiece, with pieces from BPE merges."""

    keeps_spaces = False
    sentencepiece_algorithm: ClassVar[str | None] = None

    def train(self, text: str) -> Tokenizer:
        from orchestrator.tokenization import learners

        return learners.train_wordpiece(text, self, self.sentencepiece_algorithm)


class UnigramWordPiece(WordPiece):
    """A SentencePiece unigram vocabulary rewritten as WordPiece, as for BERTje."""

    sentencepiece_algorithm = "unigram"


class BpeWordPiece(WordPiece):
    """A SentencePiece BPE vocabulary rewritten as WordPiece."""

    sentencepiece_algorithm = "bpe"


class TrimmedWordPiece(WordPiece):
    """The pieces of `model.pretrained` that the text needs most, and some new ones, as WordPiece."""

    reads_pretrained = True

    def learn_files(self, text: str, pretrained: Tokenizer | None = None) -> dict[str, bytes]:
        from orchestrator.tokenization import learners

        return self._files_of(learners.train_wordpiece(text, self, self.sentencepiece_algorithm, pretrained))
