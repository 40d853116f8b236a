"""Language identification, with CLD2 or a fastText model."""

from __future__ import annotations

import mmap
import shutil
import struct
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pycld2
import regex

from orchestrator.config.corpus import MULTILINGUAL, UNKNOWN, iso_code, shortest_code, standard_code
from orchestrator.corpus.document import UNIDENTIFIED, Label
from orchestrator.corpus.inputs import Input, opened
from orchestrator.errors import InputError, did_you_mean
from orchestrator.store.filesystem import is_local

_MAGIC = 793712314
_SUPERVISED = 3
_CENTROIDS = 256


def labels_of(path: str) -> list[str]:
    """Raises ValueError with the cause if the file is not a whole classifier."""
    with open(path, "rb") as file:
        if file.read(4) != struct.pack("<i", _MAGIC):
            raise ValueError("it is not a fastText model")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                kind, labels = _walk(data)
            except (struct.error, ValueError, OverflowError):
                raise ValueError("the fastText model is cut short or damaged") from None
    if kind != _SUPERVISED:
        raise ValueError("it holds fastText word vectors, not a classifier")
    return labels


def _walk(data: mmap.mmap) -> tuple[int, list[str]]:
    def take(layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, data.read(struct.calcsize(layout)))

    def skip_quantizer() -> None:
        data.seek(take("<4i")[0] * _CENTROIDS * 4, 1)

    def skip_matrix(quantized: bool) -> None:
        if not quantized:
            rows, columns = take("<2q")
            data.seek(rows * columns * 4, 1)
            return
        has_norms, rows, _, code_bytes = take("<?2qi")
        data.seek(code_bytes, 1)
        skip_quantizer()
        if has_norms:
            data.seek(rows, 1)
            skip_quantizer()

    kind = take("<14id")[9]
    entries, words, _, _, pruned = take("<3i2q")
    labels = []
    for index in range(entries):
        end = data.find(b"\0")
        if end < 0:
            raise ValueError
        if index >= words:
            labels.append(data[data.tell() : end].decode())
        data.seek(end + 10)  # The entry's count and type follow its text.
    data.seek(8 * max(pruned, 0), 1)
    (quantized,) = take("<?")
    skip_matrix(quantized)
    skip_matrix(take("<?")[0] and quantized)
    return kind, labels


_REFUSED_BY_CLD2 = regex.compile(r"[\p{Cc}\p{Cs}\p{Noncharacter_Code_Point}]")
# lid.176 has Wikipedia's codes, and in ISO 639 `als` is Tosk Albanian.
_WIKIPEDIA_CODES = {"als": "gsw", "eml": "egl"}
_STRETCHES, _STRETCH_CHARACTERS = 12, 250
_FIRST_STRETCHES, _SURE = 4, 0.98
_GUESSES = 3

Identifier = Callable[[str, Sequence[str]], list[Label]]
"""From a text, and the languages that it is expected to be in, to at least one guess. The best comes first."""


def guess_with_cld2(text: str, expected: Sequence[str] = ()) -> list[Label]:
    """A score is the share of the text that is in the language. Expected languages win where it is a close call."""
    # Most long texts are in one language throughout, and a third of the stretches shows that.
    is_long = len(text) > 2 * _FIRST_STRETCHES * _STRETCH_CHARACTERS
    if is_long and (guesses := _ask_cld2(excerpt(text, _FIRST_STRETCHES), expected))[0].score >= _SURE:
        return guesses
    return _ask_cld2(excerpt(text), expected)


def _ask_cld2(text: str, expected: Sequence[str]) -> list[Label]:
    hint = {"hintLanguageHTTPHeaders": ",".join(expected)} if expected else {}
    try:
        _, _, guesses = pycld2.detect(text, isPlainText=True, **hint)
    except (pycld2.error, ValueError):
        _, _, guesses = pycld2.detect(_REFUSED_BY_CLD2.sub(" ", text), isPlainText=True, **hint)
    shares: dict[str, int] = {}
    for _, code, percent, _ in guesses:  # Simplified and traditional Chinese are two guesses for one language.
        shares[standard_code(code)] = shares.get(standard_code(code), 0) + percent
    return [
        UNIDENTIFIED if language == "un" or language.startswith("xx") else Label(language, percent / 100)
        for language, percent in shares.items()
    ]


def load_fasttext(found: list[Input], wanted: Sequence[str], sampled: Sequence[str] = ()) -> Identifier:
    import fasttext

    given = found[0]
    if len(found) > 1:
        raise InputError(f"should name one file, not {len(found)}", given.key)
    with _on_disk(given) as path:
        try:
            codes = {label: code_of_label(label) for label in labels_of(path)}
            model = fasttext.load_model(path)
        except ValueError as error:
            raise given.error(str(error)) from None
    known = sorted({*codes.values(), *sampled, UNKNOWN, MULTILINGUAL})
    for index, language in enumerate(wanted):
        if language not in known:
            standard = iso_code(language)
            advice = did_you_mean(standard or language, known)
            if standard and standard not in known:
                advice = (
                    "use a model that has it, such as cis-lmu/glotlid, or give some of its text in `language_samples`"
                )
            raise InputError(f"{given.file.url} has no label for '{language}'; {advice}", f"corpus.languages.{index}")

    def guess(text: str, expected: Sequence[str]) -> list[Label]:
        labels, scores = model.predict(excerpt(text).replace("\n", " "), k=_GUESSES) if text.strip() else ((), ())
        guesses = [Label(codes[label], round(min(score, 1.0), 4)) for label, score in zip(labels, scores, strict=True)]
        return guesses or [UNIDENTIFIED]

    return guess


def code_of_label(label: str) -> str:
    """The shortest ISO 639 code for a label such as `__label__nl` or GlotLID's `__label__nld_Latn`."""
    name = label.removeprefix("__label__")
    if name in _WIKIPEDIA_CODES:
        return _WIKIPEDIA_CODES[name]
    code = name.split("_")[0]
    return UNKNOWN if code in ("und", "zxx") else shortest_code(code)  # GlotLID's labels for what is no language.


def excerpt(text: str, stretches: int = _STRETCHES) -> str:
    """Stretches from all over a long text, which tell as much as the whole in a fraction of the time."""
    if len(text) <= stretches * _STRETCH_CHARACTERS:
        return text
    starts = ((len(text) - _STRETCH_CHARACTERS) * index // (stretches - 1) for index in range(stretches))
    return " ".join(text[start : start + _STRETCH_CHARACTERS] for start in starts)


@contextmanager
def _on_disk(given: Input) -> Iterator[str]:
    with opened(given) as stream:
        if is_local(given.file.url):
            yield given.file.url
            return
        with tempfile.NamedTemporaryFile() as copy:
            shutil.copyfileobj(stream, copy, 16 << 20)
            copy.flush()
            yield copy.name
