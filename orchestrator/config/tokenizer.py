"""The `tokenizer` and `tokens` sections."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ValidationInfo, field_validator

from orchestrator.config.section import Component, How, Location, Pretrained, Section

if TYPE_CHECKING:
    from tokenizers import Tokenizer

DEFAULT_KIND = "unigram"
_SMALLEST_VOCABULARY = 300
_FINEWEB2_WEIGHTS = {2: 2.0, 3: 3.0, 5: 5.0, 100: 8.0, 1000: 1.0}


class TokenizerConfig(Component):
    """The settings that every kind of tokenizer has."""

    group = "tokenizer"
    keeps_spaces: ClassVar[bool] = True
    """Whether it can spell any text. The other kinds cut text into words first, and have unknown ones."""
    reads_pretrained: ClassVar[bool] = False
    """Whether it starts from the tokenizer of `model.pretrained`, which `learn_files` then gets."""

    from_: Annotated[Location | None, How, Field(alias="from")] = None
    """The URL of a finished tokenizer stage, to use in place of training one."""
    pretrained: Annotated[Pretrained | None, How] = None
    """A Hugging Face name, a folder, an export or a run, whose tokenizer is used as it is."""
    kind: str = DEFAULT_KIND
    """The algorithm: a built-in kind, `module:Class` or an entry point's name."""
    vocab_size: Annotated[int, Field(ge=_SMALLEST_VOCABULARY, le=2_000_000)] = 32_000
    """The exact number of pieces, with the 5 special tokens, the sentinels and any bytes."""
    lowercase: bool = False
    """Lower-cases all text."""
    strip_accents: bool = False
    """Drops Latin and Greek accents, and Hebrew and Arabic vowel points. Marks that are letters, as in Hindi, stay."""
    split_cjk: bool | None = None
    """Keeps each Chinese character a piece of its own. By default, true for the WordPiece kinds and `word_bpe`."""
    language_exponent: Annotated[float, Field(ge=0, le=1)] = 1.0
    """A language's share of the sample is its share of the corpus to this power. mBERT has 0.7; 0 makes all equal."""
    sentinels: Annotated[int, Field(ge=0)] = 0
    """The number of T5's `<extra_id_N>` special tokens. They are numbered down from the last id."""
    character_coverage: Annotated[float, Field(ge=0.98, le=1)] = 0.9995
    """The share of the text whose characters get a piece. Rarer ones are spelt in bytes. In kinds without bytes
    they are `[UNK]`, so there ASCII and the letters of the text's own alphabets get a piece too.
    """
    sample_bytes: Annotated[int, Field(ge=1000)] = 200_000_000
    """How much text to train on. It is drawn evenly from the whole corpus."""

    @classmethod
    def choose(cls, kind: str, settings: Mapping[str, Any]) -> Self:
        chosen = super().choose(kind, settings)
        if "kind" not in settings:  # Or it would count as a setting that `from` and `pretrained` leave unused.
            chosen.model_fields_set.discard("kind")
        return chosen

    @classmethod
    def default(cls) -> Self:
        return cls.choose(DEFAULT_KIND, {})

    def learn_files(self, text: str, pretrained: Tokenizer | None = None) -> dict[str, bytes]:
        """Trains on a sample of the corpus, and returns the files that `AutoTokenizer` loads, by name."""
        raise NotImplementedError

    @property
    def splits_cjk(self) -> bool:
        return not self.keeps_spaces if self.split_cjk is None else self.split_cjk

    @field_validator("sentinels")
    @classmethod
    def _leave_room(cls, sentinels: int, info: ValidationInfo) -> int:
        if (
            sentinels
            and info.data.get("vocab_size", _SMALLEST_VOCABULARY + sentinels) - sentinels < _SMALLEST_VOCABULARY
        ):
            raise ValueError(f"leaves too few pieces: vocab_size must be at least {_SMALLEST_VOCABULARY + sentinels}")
        return sentinels


class TokensConfig(Section):
    validation_share: Annotated[float, Field(ge=0, le=0.5)] = 0.01
    """The share of documents held out from training. Above 0, at least one is."""
    rehydrate: bool | dict[Annotated[int, Field(ge=1)], Annotated[float, Field(gt=0)]] = False
    """Has training see a document more often if it had copies. `true` takes FineWeb2's weights. Or give the weight from
    each `cluster_size` upwards, such as `{2: 2, 1000: 1}`.
    """
    word_segmenter: Literal["icu", "jieba", "none"] = "icu"
    """Finds the words of scripts without spaces, for whole-word masking. `jieba` takes over from ICU for Chinese. With
    `none`, each piece of such text is a word.
    """

    @property
    def cluster_weights(self) -> dict[int, float]:
        return _FINEWEB2_WEIGHTS if self.rehydrate is True else self.rehydrate or {}

    def identity(self, prefix: str, *, without: Iterable[str] = ()) -> dict[str, Any]:
        return super().identity(prefix, without=[*without, *["rehydrate"] * (not self.rehydrate)])
