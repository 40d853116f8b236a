"""The funnel of the `fineweb` filters for prose in each language, beside comparable English text.

    python -m benchmarks.corpus_languages

Short documents fail the rules on length in any language. So each set is compared with English of the same genre, cut
at sentence ends to the same numbers of words.
"""

import gzip
import json
from collections import Counter
from itertools import cycle

import numpy as np

from orchestrator.config.corpus import CorpusConfig
from orchestrator.corpus.document import Document
from orchestrator.corpus.filtering import Context, FilterChain
from orchestrator.corpus.words import PUNCTUATION, sentence_starts, split_words
from tests.support.shared import SHARED

COMPARABLE = {
    "nl-wikipedia": "en-wikipedia-1",
    "nl-books": "en-books",
    "de-news": "en-news-abc",
    "fr-novels": "en-books",
    "it-novels": "en-books",
    "fi-tdt": "en-wikipedia-1",
    "ar-wikipedia": "en-wikipedia-1",
    "zh-wikipedia": "en-wikipedia-1",
    "ko-wikipedia": "en-wikipedia-1",
}
STAGES = ("language", "gopher_repetition", "gopher_quality", "c4_quality", "fineweb_quality", "kept")


def read(name):
    with gzip.open(SHARED / f"data/corpus/{name}.jsonl.gz") as file:
        return [json.loads(line)["text"] for line in file]


def count_words(text):
    return int(np.count_nonzero(split_words(text).kinds != PUNCTUATION))


def cut_like(english, others):
    """For each other text, an English one that ends at the sentence nearest to its number of words."""
    long_enough = [text for text in english if len(text) > 500]
    for other, text in zip(others, cycle(long_enough)):
        wanted, words, end = count_words(other), 0, 0
        for stop in [*sentence_starts(text)[1:], len(text)]:
            added = count_words(text[end:stop])
            if end and words + added / 2 > wanted:
                break
            words, end = words + added, stop
        yield text[:end].strip()


def funnel(texts, language):
    chain = FilterChain.of(CorpusConfig(filters=["fineweb"]), None, Context((language,)))
    failures = [chain.failure(Document("", text)) for text in texts]
    counts = Counter(failure.rule.split(".")[0] if failure else "kept" for failure in failures)
    return {stage: counts[stage] / len(failures) for stage in STAGES}


def main():
    print("| Text | Documents |", " | ".join(STAGES), "| English kept | Ratio |")
    for name in [*dict.fromkeys(COMPARABLE.values()), *COMPARABLE]:
        texts = read(name)
        shares, comparison = funnel(texts, name[:2]), " | "
        if name in COMPARABLE:
            english = funnel(list(cut_like(read(COMPARABLE[name]), texts)), "en")["kept"]
            comparison = f"{english:.1%} | {shares['kept'] / english:.2f}"
        print(
            f"| {name} | {len(texts):,} |", " | ".join(f"{share:.1%}" for share in shares.values()), f"| {comparison} |"
        )


if __name__ == "__main__":
    main()
