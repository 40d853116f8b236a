"""Settings of the filters that judge quality. Published rules have their published values; `null` turns a rule off."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from orchestrator.config.section import Section

Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=0)]
Ratio = Annotated[float, Field(ge=0)]


class Junk(Section):
    min_content: Share | None = 0.1
    """The share of characters, white space aside, that are letters, digits or emoji."""
    max_unreadable: Share | None = 0.3
    """The share that are control characters, private-use characters or the replacement character U+FFFD."""
    max_repeated: Share | None = 0.9
    """The share that repeat the character before them, or that are in runs of ten words that came earlier."""


class GopherRepetition(Section):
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


class GopherQuality(Section):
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


class C4Quality(Section):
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


class FinewebQuality(Section):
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


class CharacterRatios(Section):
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


class LongLines(Section):
    long_line_length: Count = 100
    """Lines of up to this many characters of English are trimmed from both ends. A language's profile scales it."""
    min_long_line_characters: Share | None = 0.6
    """The share of the remaining characters that must be in long lines."""
