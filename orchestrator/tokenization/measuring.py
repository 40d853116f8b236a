"""How well a tokenizer suits each language of the corpus."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Mapping

from orchestrator.store.folder import StoredFile
from orchestrator.tokenization.cutting import open_cutter
from orchestrator.tokenization.special import Vocabulary
from orchestrator.tokenization.words import count_words


def measure(
    files: Mapping[str, StoredFile], vocabulary: Vocabulary, probes: list[StoredFile]
) -> dict[str, dict[str, float]]:
    cut = open_cutter(files, vocabulary)
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for probe in probes:
        for language, texts in json.loads(probe.read()).items():
            for text in texts:
                ids = cut(text).ids
                unknown = int((ids == vocabulary.unk).sum())
                totals[language].update(words=count_words(text), pieces=len(ids), unknown=unknown)
    return {
        language: {
            "pieces_per_word": total["pieces"] / total["words"],
            "unknown_rate": total["unknown"] / total["pieces"],
            "words": total["words"],
        }
        for language, total in sorted(totals.items(), key=lambda entry: (-entry[1]["words"], entry[0]))
        if total["words"] and total["pieces"]
    }


def warnings_of(languages: Mapping[str, Mapping[str, float]]) -> list[str]:
    return [
        f"tokenizer: {figures['unknown_rate']:.0%} of the pieces of '{language}' text are unknown"
        for language, figures in languages.items()
        if figures["unknown_rate"] >= 0.02 and figures["words"] >= 1000
    ]
