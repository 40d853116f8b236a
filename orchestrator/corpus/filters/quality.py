"""The heuristic quality filters: our own for junk, and the published rules of Gopher, C4, FineWeb and others."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from orchestrator.config.corpus import Files, Filter
from orchestrator.corpus.filters import Check, Count, Ratio, Share, at_least, at_most
from orchestrator.corpus.filters.blocklists import listed_as, load_addresses
from orchestrator.errors import InputError

if TYPE_CHECKING:
    import numpy as np

    from orchestrator.corpus.document import Document, Profile
    from orchestrator.corpus.filtering import Context


_CONTENT = r"[\p{L}\p{M}\p{N}\p{Extended_Pictographic}\p{Regional_Indicator}]"
_UNREADABLE = r"[\p{Cc}\p{Co}\ufffd]"
_RUN_WORDS = 10


class Junk(Filter):
    """Drops what is no text in any genre: bare symbols, undecodable bytes, and one thing repeated over and over."""

    min_content: Share | None = 0.1
    """The share of characters, white space aside, that are letters, digits or emoji."""
    max_unreadable: Share | None = 0.3
    """The share that are control characters, private-use characters or the replacement character U+FFFD."""
    max_repeated: Share | None = 0.9
    """The share that repeat the character before them, or that are in runs of ten words that came earlier."""

    def apply(self, document: Document, context: Context) -> Iterator[Check]:
        from orchestrator.corpus.words import SPACE, Ngrams, character_classes, code_points, members_of

        points = code_points(document.text)
        points = points[character_classes().take(points) != SPACE]
        yield at_most("max_unreadable", float(members_of(_UNREADABLE).take(points).mean()), self.max_unreadable)
        yield at_least("min_content", float(members_of(_CONTENT).take(points).mean()), self.min_content)
        repeated = max(int((points[1:] == points[:-1]).sum()), Ngrams(document.words).repeated(_RUN_WORDS))
        yield at_most("max_repeated", repeated / len(points), self.max_repeated)


# Spelled with a literal start, which `re` finds several times faster.
_PARAGRAPH_BREAK = re.compile(r"\n\n\n*")
_LINE_BREAK = re.compile(r"\n\n*")


class GopherRepetition(Filter):
    """Drops text with many repeated lines, paragraphs or phrases (Rae et al. 2021, table A1), counted as in FineWeb."""

    profiled_as = "gopher_repetition"

    max_repeated_paragraphs: Share | None = 0.3
    """The share of paragraphs that repeat an earlier one."""
    max_repeated_paragraph_characters: Share | None = 0.2
    """The share of characters in those paragraphs."""
    max_repeated_lines: Share | None = 0.3
    """The share of lines that repeat an earlier one."""
    max_repeated_line_characters: Share | None = 0.2
    """The share of characters in those lines."""
    max_top_ngram: dict[Annotated[int, Field(ge=1, le=100)], Share] = {2: 0.2, 3: 0.18, 4: 0.16}
    """For each n, the share of characters that the commonest run of n words covers."""
    max_repeated_ngrams: dict[Annotated[int, Field(ge=1, le=100)], Share] = {
        5: 0.15,
        6: 0.14,
        7: 0.13,
        8: 0.12,
        9: 0.11,
        10: 0.1,
    }
    """For each n, the share of characters in runs of n words that repeat an earlier run."""

    def apply(self, document: Document, context: Context) -> Iterator[Check]:
        from orchestrator.corpus.words import Ngrams

        text, size = document.text, len(document.text)
        lines = text.split("\n")
        has_gaps = "" in lines
        paragraphs = _PARAGRAPH_BREAK.split(text.strip()) if has_gaps else [text]
        count, characters = repeats(paragraphs)
        yield at_most("max_repeated_paragraphs", count / len(paragraphs), self.max_repeated_paragraphs)
        yield at_most("max_repeated_paragraph_characters", characters / size, self.max_repeated_paragraph_characters)
        lines = _LINE_BREAK.split(text) if has_gaps else lines
        count, characters = repeats(lines)
        yield at_most("max_repeated_lines", count / len(lines), self.max_repeated_lines)
        yield at_most("max_repeated_line_characters", characters / size, self.max_repeated_line_characters)
        ngrams = Ngrams(document.words)
        for n, limit in sorted(self.max_top_ngram.items()):
            yield at_most(f"max_top_ngram.{n}", ngrams.commonest(n) / size, limit)
        for n, limit in sorted(self.max_repeated_ngrams.items()):
            if not (characters := ngrams.repeated(n)):
                break  # No longer run can repeat either.
            yield at_most(f"max_repeated_ngrams.{n}", characters / size, limit)


def repeats(pieces: list[str]) -> tuple[int, int]:
    """How many pieces repeat an earlier one, and how many characters they hold."""
    if len(pieces) < 2 or len(distinct := set(pieces)) == len(pieces):
        return 0, 0
    return len(pieces) - len(distinct), sum(map(len, pieces)) - sum(map(len, distinct))


class GopherQuality(Filter):
    """Drops text that is too short, too long, or unlike prose (Rae et al. 2021, appendix A.1.1)."""

    profiled_as = "gopher_quality"

    min_words: Count | None = 50
    """The fewest words, not counting punctuation."""
    max_words: Count | None = 100_000
    """The most words."""
    min_word_length: Ratio | None = 3
    """The lowest mean word length in English. A language's profile scales it."""
    max_word_length: Ratio | None = 10
    """The highest mean word length in English. A language's profile scales it."""
    max_hashes: Ratio | None = 0.1
    """Hash signs for each word."""
    max_ellipses: Ratio | None = 0.1
    """Ellipses for each word."""
    max_bullet_lines: Share | None = 0.9
    """The share of lines that start with a bullet or a dash."""
    max_ellipsis_lines: Share | None = 0.3
    """The share of lines that end in an ellipsis."""
    min_alphabetic_words: Share | None = 0.8
    """The share of words that hold a letter. In English, punctuation marks count as words, as in FineWeb."""
    min_stop_words: Count | None = 2
    """How many different stop words must occur, in a language whose profile lists them."""

    def apply(self, document: Document, context: Context) -> Iterator[Check]:
        import numpy as np

        from orchestrator.corpus.words import LETTER, PUNCTUATION, count_occurring

        text, profile = document.text, document.profile
        hashes, lengths, kinds = document.words
        is_word = kinds != PUNCTUATION
        words, tokens = int(np.count_nonzero(is_word)), len(kinds) or 1
        yield at_least("min_words", words, self.min_words)
        yield at_most("max_words", words, self.max_words)
        mean_length = int(lengths.sum(where=is_word)) / (words or 1)
        lowest, highest = self.min_word_length, self.max_word_length
        yield at_least("min_word_length", mean_length, lowest and lowest * profile.word_length[0])
        yield at_most("max_word_length", mean_length, highest and highest * profile.word_length[1])
        yield at_most("max_hashes", text.count("#") / tokens, self.max_hashes)
        ellipses = text.count("...") + text.count("…")
        yield at_most("max_ellipses", ellipses / tokens, self.max_ellipses)
        lines = [line.strip() for line in text.splitlines()]
        bullets = len([line for line in lines if line.startswith(("•", "-"))])
        yield at_most("max_bullet_lines", bullets / len(lines), self.max_bullet_lines)
        unfinished = ellipses and sum(line.endswith(("...", "…")) for line in lines)
        yield at_most("max_ellipsis_lines", unfinished / len(lines), self.max_ellipsis_lines)
        alphabetic = int(np.count_nonzero(kinds == LETTER)) / (tokens if profile.as_in_fineweb else words or 1)
        yield at_least("min_alphabetic_words", alphabetic, self.min_alphabetic_words)
        if profile.stop_words:
            yield at_least("min_stop_words", count_occurring(profile.stop_word_hashes, hashes), self.min_stop_words)


_CITATION = re.compile(r"\[(?:\d*|edit|citation needed)\]")
_CLOSING_QUOTES = "\"'”’“»«」』"


class C4Quality(Filter):
    """Removes lines that are not sentences, and drops code and placeholder text (Raffel et al. 2020, section 2.2).

    The thresholds are those of C4's released code.
    """

    profiled_as = "c4_quality"

    sentence_lines_only: bool = True
    """Removes lines that do not end as a sentence does."""
    min_line_words: Count = 3
    """Removes lines with fewer words."""
    max_word_length: Annotated[int, Field(ge=1)] = 1000
    """Removes lines that hold a longer word."""
    remove_lines_with: list[Annotated[str, Field(min_length=1)]] = [
        "terms of use",
        "privacy policy",
        "cookie policy",
        "uses cookies",
        "use of cookies",
        "use cookies",
    ]
    """Removes lines that hold one of these phrases, in any case. Lines that mention JavaScript always go."""
    drop_code: bool = True
    """Drops a document if a remaining line holds an opening brace."""
    min_sentences: Count | None = 5
    """The fewest sentences that must remain."""

    def apply(self, document: Document, context: Context) -> Iterator[Check]:
        from orchestrator.corpus.words import sentence_starts

        profile = document.profile
        whole = _lower_ascii(document.text)
        phrases = [phrase for phrase in map(str.lower, self.remove_lines_with) if _lower_ascii(phrase) in whole]
        has_phrase = bool(phrases) or b"lorem ipsum" in whole or b"javascript" in whole
        kept, sentences = [], 0
        for raw in document.text.splitlines():
            line = raw.strip()
            if not self._has_fitting_words(line, profile):
                continue
            if "[" in line:
                line = _CITATION.sub("", line)
            if self.sentence_lines_only and profile.punctuated and not _ends_sentence(line):
                continue
            lowered = line.lower() if has_phrase or "[" in raw else ""
            if "lorem ipsum" in lowered:
                yield Check("lorem_ipsum", False, line)
            if "javascript" in lowered:
                continue
            if self.drop_code and "{" in line:
                yield Check("drop_code", False, line)
            if phrases and any(phrase in lowered for phrase in phrases):
                continue
            # Counting stops at the threshold, since it is the slowest part.
            if sentences < (self.min_sentences or 0):
                sentences += len(sentence_starts(line) if profile.punctuated else line.split())
            kept.append(line)
        yield at_least("min_sentences", sentences, self.min_sentences)
        document.text = "\n".join(kept).strip()

    def _has_fitting_words(self, line: str, profile: Profile) -> bool:
        if not profile.spaced:
            from orchestrator.corpus.words import split_words

            lengths = split_words(line).lengths
            return len(lengths) >= self.min_line_words and lengths.max(initial=0) <= self.max_word_length
        if len(line) > self.max_word_length and max(map(len, line.split())) > self.max_word_length:
            return False
        return len(line.split(maxsplit=self.min_line_words)) >= self.min_line_words


def _lower_ascii(text: str) -> bytes:
    """The ASCII characters of `text.lower()`, several times as fast: enough to rule a phrase out."""
    return text.replace("\u212a", "k").replace("\u0130", "i").encode("ascii", "ignore").lower()


def _ends_sentence(line: str) -> bool:
    from orchestrator.corpus.words import is_terminal

    return bool(line) and (line[-1] in _CLOSING_QUOTES or is_terminal(line[-1])) and not line.endswith("...")


class FinewebQuality(Filter):
    """Drops lists and pages with repeated lines (Penedo et al. 2024, section 3.6)."""

    profiled_as = "fineweb_quality"

    min_sentence_lines: Share | None = 0.12
    """The share of lines that end in terminal punctuation."""
    max_short_lines: Share | None = 0.67
    """The share of lines that are short."""
    short_line_length: Count = 30
    """The most characters in a short line of English. A language's profile scales it."""
    max_repeated_line_characters: Share | None = 0.01
    """The share of characters in lines that repeat an earlier one."""
    max_newlines: Ratio | None = 0.3
    """Line breaks for each word."""

    def apply(self, document: Document, context: Context) -> Iterator[Check]:
        from orchestrator.corpus.words import is_terminal

        text, profile = document.text, document.profile
        lines = [line for line in text.split("\n") if line and not line.isspace()]
        if profile.punctuated:
            sentences = sum(
                is_terminal(line.rstrip()[-1]) or (not profile.as_in_fineweb and _is_prose(line)) for line in lines
            )
            yield at_least("min_sentence_lines", sentences / len(lines), self.min_sentence_lines)
        short_length = self.short_line_length / profile.density
        short = sum(len(line) <= short_length for line in lines)
        yield at_most("max_short_lines", short / len(lines), self.max_short_lines)
        newlines = text.count("\n")
        repeated = repeats(lines)[1] / (len(text) - newlines)
        yield at_most("max_repeated_line_characters", repeated, self.max_repeated_line_characters)
        yield at_most("max_newlines", newlines / (len(document.words.kinds) or 1), self.max_newlines)


def _is_prose(line: str) -> bool:
    """Allows for a closing quote, and for a byline after several sentences."""
    from orchestrator.corpus.words import ends_sentence, sentence_starts

    return ends_sentence(line) or len(sentence_starts(line)) > 3


class Keywords(Filter):
    """Drops lists of keywords, by thresholds that are derived for the language. Without those it drops nothing."""

    profiled_as = "keywords"

    min_stop_word_share: Share | Literal["derived"] | None = "derived"
    """The share of words that are among the language's stop words."""
    max_separators: Ratio | Literal["derived"] | None = "derived"
    """Spaces and punctuation marks for each word."""

    def apply(self, document: Document, context: Context) -> Iterator[Check]:
        if isinstance(lowest := self.min_stop_word_share, int | float) and document.profile.stop_words:
            yield at_least("min_stop_word_share", stop_word_share(document, document.profile), lowest)
        if isinstance(highest := self.max_separators, int | float):
            yield at_most("max_separators", separators(document), highest)


def stop_word_share(document: Document, profile: Profile) -> float:
    from orchestrator.corpus.words import LETTER, are_among

    hashes, _, kinds = document.words
    words = hashes[kinds == LETTER]
    return int(are_among(words, profile.stop_word_hashes).sum()) / (len(words) or 1)


def separators(document: Document) -> float:
    from orchestrator.corpus.words import PUNCTUATION

    marks = int((document.words.kinds == PUNCTUATION).sum())
    return (marks + len(document.text.split())) / (len(document.words.kinds) - marks or 1)


class CharacterRatios(Filter):
    """Drops text with too many capitals, digits, marks or foreign letters (Virtanen et al. 2019)."""

    min_sentences: Count | None = 3
    """The fewest sentences."""
    max_sentences: Count | None = 1000
    """The most sentences."""
    max_upper_case: Share | None = 0.1
    """The share of characters that are capitals."""
    max_digits: Share | None = 0.05
    """The share of digits. A language's profile scales this limit and the next two."""
    max_punctuation: Share | None = 0.05
    """The share of punctuation marks."""
    max_foreign_letters: Share | None = 0.01
    """The share of letters outside the language's alphabet, where its profile gives one."""

    def apply(self, document: Document, context: Context) -> Iterator[Check]:
        from orchestrator.corpus.words import (
            DIGIT,
            LETTER,
            PUNCTUATION,
            character_classes,
            code_points,
            members_of,
            sentence_starts,
        )

        text, profile = document.text, document.profile
        sentences = sum(len(sentence_starts(line)) for line in text.split("\n") if line.strip())
        yield at_least("min_sentences", sentences, self.min_sentences)
        yield at_most("max_sentences", sentences, self.max_sentences)
        points = code_points(text)
        yield at_most("max_upper_case", float(members_of(r"\p{Lu}")[points].mean()), self.max_upper_case)
        classes = character_classes()[points]
        is_mark = classes == PUNCTUATION
        # As in l'eau, a mark inside a word is spelling.
        is_mark[1:-1] &= (classes[:-2] != LETTER) | (classes[2:] != LETTER)
        shares = {"max_digits": (classes == DIGIT).mean(), "max_punctuation": is_mark.mean()}
        if profile.letters:
            shares["max_foreign_letters"] = _foreign_letters(profile.letters)[points].mean()
        for rule, share in shares.items():
            limit = getattr(self, rule)
            yield at_most(rule, float(share), limit and limit * profile.density)


@cache
def _foreign_letters(native: str) -> np.ndarray:
    from orchestrator.corpus.words import members_of

    return members_of(r"\p{L}") & ~members_of(f"(?i:[{native}])")


class LongLines(Filter):
    """Trims short lines from both ends, and drops text that is mostly short lines (Abadji et al. 2022)."""

    long_line_length: Count = 100
    """Lines of up to this many characters of English are trimmed from both ends. A language's profile scales it."""
    min_long_line_characters: Share | None = 0.6
    """The share of the remaining characters that must be in long lines."""

    def apply(self, document: Document, context: Context) -> Iterator[Check]:
        lines = document.text.split("\n")
        lengths = [len(line) for line in lines]
        limit = self.long_line_length / document.profile.density
        long = [index for index, length in enumerate(lengths) if length > limit]
        yield Check("long_line_length", bool(long), max(lengths), limit)
        body = slice(long[0], long[-1] + 1)
        share = sum(lengths[index] for index in long) / sum(lengths[body])
        yield at_least("min_long_line_characters", share, self.min_long_line_characters)
        document.text = "\n".join(lines[body])


class Annotations(Filter):
    """Stores OSCAR's quality warnings in the `annotations` column (Abadji et al. 2022)."""

    drop: list[Literal["tiny", "short_sentences", "header", "footer", "noisy", "adult"]] = []
    """Drops documents with any of these annotations. One that is both `tiny` and `noisy` is always dropped."""
    adult_lists: Files = []
    """Lists of domains and addresses, such as UT1's, whose pages are annotated `adult`."""

    def apply(self, document: Document, context: Context) -> Iterator[Check]:
        import numpy as np

        from orchestrator.corpus.words import IDEOGRAPH, LETTER, UNSPACED, count_classes

        is_short = np.array([len(line.encode()) < 100 for line in document.text.split("\n") if line.strip()])
        margin = len(is_short) // 5
        letters = count_classes(document.text)[[LETTER, IDEOGRAPH, UNSPACED]].sum()
        found = {
            "tiny": len(is_short) < 5,
            "short_sentences": is_short.mean() > 0.5,
            "header": margin and is_short[:margin].mean() > 0.5,
            "footer": margin and is_short[-margin:].mean() > 0.5,
            "noisy": letters < len(document.text) / 2,
            "adult": self.adult_lists and listed_as(document.url, context.once(load_addresses, self.adult_lists)),
        }
        document.annotations += [name for name, applies in found.items() if applies]
        yield Check("tiny_and_noisy", not (found["tiny"] and found["noisy"]), ", ".join(document.annotations))
        for name in self.drop:
            yield Check(name, not found[name], ", ".join(document.annotations))

    def check(self, key: str, get_context: Callable[[], Context]) -> None:
        if "adult" in self.drop and not self.adult_lists:
            raise InputError("has `adult`, which no page can be while `adult_lists` is empty", f"{key}.drop")
