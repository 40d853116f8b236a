"""What the filters need to know of a language. A language with no profile gets one that assumes little."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from orchestrator.corpus.words import split_words


@dataclass(frozen=True)
class Profile:
    stop_words: str = ""
    """Words that almost any prose holds, set apart by spaces. Without them the stop word rule does not apply."""
    word_length: tuple[float, float] = (1 / 3, 2)
    """Factors on the lowest and the highest mean word length that are allowed in English."""
    density: float = 1
    """How many characters of English say as much as one character of this language."""
    spaced: bool = True
    """Whether spaces set words apart."""
    punctuated: bool = True
    """Whether sentences end in a mark."""
    as_in_fineweb: bool = False
    """Keeps two quirks that FineWeb's English thresholds were set with, and that only harm other languages: marks
    count as words without a letter, and only a line's last character says whether it is prose."""
    letters: str = ""
    """The letters that are not foreign, as the inside of a character class. Empty means that none is foreign."""

    @cached_property
    def stop_word_hashes(self) -> np.ndarray:
        return np.unique(split_words(self.stop_words).hashes)


NEUTRAL = Profile()

PROFILES = {
    "en": Profile("the be to of and that have with", (1, 1), as_in_fineweb=True, letters="a-z"),
    "nl": Profile("de het een van en in dat is te op met voor", (1, 1.2), letters="a-záäèéëíïóöúü"),
    "de": Profile("der die das und in den von zu mit ist ein eine", (1, 1.3), letters="a-zäöüß"),
    "fr": Profile("de la le les et des un une que en du est", (0.9, 1), letters="a-zàâæçèéêëîïôœùûüÿ"),
    "it": Profile("di e il la che in un una per del non con", (1, 1), letters="a-zàèéìíîòóùú"),
    "es": Profile("de la que el en y los del se las por un", (1, 1), letters="a-záéíñóúü"),
    "pt": Profile("de a o que e do da em um para com uma", (1, 1), letters="a-zàáâãçéêíóôõú"),
    "fi": Profile("ja on ei että se oli ovat mutta kun myös tai sen hän kuin joka", (1, 1.5), letters="a-zåäöšž"),
    "ar": Profile("في من على إلى أن عن مع هو هي التي الذي أو ما هذا هذه و", (0.8, 1), letters=r"a-z\p{Arabic}"),
    "ko": Profile(word_length=(0.5, 1), density=2, letters=r"a-z\p{Hangul}\p{Han}"),
    "zh": Profile(density=3, spaced=False, letters=r"a-z\p{Han}"),
    "ja": Profile(density=2, spaced=False, letters=r"a-z\p{Han}\p{Hiragana}\p{Katakana}ー"),
    **dict.fromkeys(("th", "lo"), Profile(spaced=False, punctuated=False)),
    **dict.fromkeys(("km", "my", "bo", "dz"), Profile(spaced=False)),
}
