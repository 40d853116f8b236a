"""Derives a language's profile from reference text, and reads and writes `profiles.json`.

The reference is prose, and a page of the web has headings and lists too. So the published thresholds only give way to
it. Those that bind more tightly are the ones that a list of keywords cannot meet: stop words, separators, word length.
"""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from statistics import fmean, median
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from orchestrator.config.corpus import Filter, split_tag
from orchestrator.corpus.document import NEUTRAL, PROFILES, Document, Profile
from orchestrator.corpus.filters.presets import FinewebPreset
from orchestrator.corpus.filters.quality import repeats, separators, stop_word_share
from orchestrator.corpus.inputs import Input, read_text
from orchestrator.corpus.words import LETTER, Ngrams, ends_sentence, spell_words
from orchestrator.errors import did_you_mean
from orchestrator.steps.step import check_format

if TYPE_CHECKING:
    from orchestrator.corpus.filtering import Context

PROFILES_FILE = "profiles.json"
FORMAT = 1

FEWEST_DOCUMENTS, FEWEST_WORDS = 10, 3000
_STOP_WORDS = 40
_STOP_WORD_FACTOR = 0.35
"""Of the share of stop words in typical prose, a page must have this much."""
_EXTRA_SEPARATORS = 0.55
_WORD_LENGTH_MARGIN = 1.15
_TAIL = 2
"""The percentage of the reference that a published threshold may drop before it gives way."""
_MOST_SLACK = 2
_ENGLISH_CHARACTERS_PER_WORD = 6
_PROSE_WORDS, _PROSE_LINE_WORDS = 25, 8
_FILTERS = {filter.profiled_as: filter for _, filter in FinewebPreset() if hasattr(filter, "profiled_as")}


def looks_like_prose(document: Document) -> bool:
    """By what holds in any language: it is mostly long lines, and repeats little."""
    kinds = document.words.kinds
    words, lines = int((kinds == LETTER).sum()), [line for line in document.text.split("\n") if line.strip()]
    size = sum(map(len, lines))
    long = sum(len(line) for line in lines if len(line) * words >= _PROSE_LINE_WORDS * size)
    repeated = max(repeats(lines)[1], Ngrams(document.words).repeated(8))
    return words >= max(_PROSE_WORDS, len(kinds) / 2) and long >= 0.6 * size and repeated <= 0.2 * size


def derive(language: str, reference: Sequence[Document], context: Context) -> dict[str, Any] | None:
    """An entry of `profiles.json`, from documents that look like prose. None if they are too few."""
    if len(reference) < FEWEST_DOCUMENTS:
        return None
    # Keyword pages may be among them. They lack the commonest words, so a second round is without them.
    profile = Profile(_stop_words(reference))
    shares = [stop_word_share(document, profile) for document in reference]
    least = 1.5 * _STOP_WORD_FACTOR * np.percentile(shares, 80)
    reference = [document for document, share in zip(reference, shares, strict=True) if share >= least]
    words = sum(int((document.words.kinds == LETTER).sum()) for document in reference)
    if len(reference) < FEWEST_DOCUMENTS or words < FEWEST_WORDS:
        return None

    texts = [document.text for document in reference]
    paragraphs = [max(text.split("\n"), key=len) for text in texts]
    profile = Profile(
        _stop_words(reference),
        word_length=(1, 1),
        density=max(1, round(_ENGLISH_CHARACTERS_PER_WORD * words / sum(map(len, texts)), 1)),
        spaced=sum(len(text.split()) for text in texts) > words / 2,
        punctuated=fmean(map(ends_sentence, paragraphs)) > 0.2,
        letters=PROFILES.get(language, NEUTRAL).letters,
    )
    profile = replace(profile, thresholds=_thresholds(reference, profile, context))
    return {"documents": len(reference), "words": words, "profile": asdict(profile)}


def _stop_words(reference: Sequence[Document]) -> str:
    """The commonest words. Counts are damped, so that no long document or single subject decides."""
    weights: dict[str, float] = defaultdict(float)
    for document in reference:
        spelt = zip(spell_words(document.text, document.words), document.words.kinds.tolist(), strict=True)
        words = [word for word, kind in spelt if kind == LETTER and word == word.lower()]
        for word, count in Counter(words[:500]).items():
            weights[word] += count**0.5
    return " ".join(sorted(weights, key=lambda word: (-weights[word], word))[:_STOP_WORDS])


def _thresholds(reference: Sequence[Document], profile: Profile, context: Context) -> dict[str, dict[str, float]]:
    values: dict[tuple[str, str, Any], list[Any]] = defaultdict(list)
    for original in reference:
        document = replace(original, profiles={original.tag: profile})
        for name, filter in _FILTERS.items():
            for check in filter.apply(document, context) if document.text else ():
                if isinstance(check.threshold, int | float):
                    values[name, check.rule, check.threshold].append(check.value)
    found: dict[str, dict[str, float]] = defaultdict(dict)
    for (name, rule, published), seen in sorted(values.items()):
        seen += [0] * (len(reference) - len(seen)) * rule.startswith("max_")  # A rule with nothing to count is silent.
        low, high = np.percentile(seen, [_TAIL, 100 - _TAIL])
        if rule.endswith("_word_length"):
            threshold = low / _WORD_LENGTH_MARGIN if rule.startswith("min_") else high * _WORD_LENGTH_MARGIN**2
        elif rule.startswith("min_"):
            threshold = np.clip(low, published / _MOST_SLACK, published)
        else:
            threshold = np.clip(high, published, published * _MOST_SLACK)
        is_count = isinstance(published, int) and not rule.endswith("_word_length")
        found[name][rule] = int(np.ceil(threshold)) if is_count else round(float(threshold), 3)
    typical_share = median(stop_word_share(document, profile) for document in reference)
    found["keywords"] = {
        "min_stop_word_share": round(_STOP_WORD_FACTOR * typical_share, 3),
        "max_separators": round(median(map(separators, reference)) + _EXTRA_SEPARATORS, 3),
    }
    return dict(found)


def read_profiles(given: Input) -> dict[str, Any]:
    """The entries of a user's file, checked."""
    try:
        stored = json.loads(read_text(given))
        check_format(given.file.url, stored["format"], FORMAT)
        loaded = load_profiles(stored)
    except ValidationError as error:
        first = error.errors()[0]
        raise given.error(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except ValueError as error:
        raise given.error(f"it is not valid JSON: {error}") from None
    except (KeyError, TypeError, AttributeError):
        raise given.error(
            "it is no corpus's profiles.json, with a `format` and a `profile` for each of its `languages`"
        ) from None
    for tag, profile in loaded.items():
        if not split_tag(tag)[1]:
            raise given.error(f"'{tag}' should be a language with its script, such as sr_Latn")
        for name, rules in profile.thresholds.items():
            known = _rules_of(_FILTERS[name]) if name in _FILTERS else []
            if unknown := [rule for rule in rules if rule not in known]:
                raise given.error(
                    f"{tag}: there is no threshold {name}.{unknown[0]}; {did_you_mean(unknown[0], known)}"
                )
    return stored["languages"]


def _rules_of(filter: Filter) -> list[str]:
    limits = {name: value for name, value in filter if name.startswith(("min_", "max_"))}
    return [
        f"{name}{entry}"
        for name, value in limits.items()
        for entry in ([f".{n}" for n in value] if isinstance(value, dict) else [""])
    ]


def summary_of(stored: Mapping[str, Any]) -> dict[str, Any]:
    """For the statistics: each profile's reference and stop words, and the thresholds that are not the published."""
    found = {}
    for tag, profile in load_profiles(stored).items():
        entry, changed = stored["languages"][tag], dict[str, float]()
        for name, rules in profile.thresholds.items():
            filter = _FILTERS[name]
            changed |= {
                f"{name}.{rule}": limit
                for rule, limit in rules.items()
                if filter.with_thresholds({rule: limit}) != filter
            }
        found[tag] = {key: entry.get(key) for key in ("reference", "documents")}
        found[tag] |= {"stop_words": profile.stop_words, "thresholds": changed}
    return found


def load_profiles(stored: Mapping[str, Any]) -> dict[str, Profile]:
    return TypeAdapter(dict[str, Profile]).validate_python(
        {name: entry["profile"] for name, entry in stored["languages"].items()}
    )
