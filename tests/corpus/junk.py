"""Real articles in each language, and junk that a program makes of their words."""

import gzip
import json
import random
from collections import Counter

from orchestrator.corpus.words import LETTER, sentence_starts, spell_words, split_words
from tests.support.shared import shared_data

KINDS = ("menu", "comma list", "keyword prose", "repeated lines")


def articles(name):
    """`name` is a file of `corpus/`, or `xx-xquad`."""
    if name.endswith("-xquad"):
        with gzip.open(shared_data(f"tasks/xquad/xquad.{name[:2]}.json.gz")) as file:
            return ["\n".join(one["context"] for one in entry["paragraphs"]) for entry in json.load(file)["data"]]
    with gzip.open(shared_data(f"corpus/{name}.jsonl.gz")) as file:
        return [json.loads(line)["text"] for line in file]


def junk_from(texts, count, seed=0):
    """`count` pages of each kind. Keywords are drawn by their frequency, from all but the 100 commonest words."""
    draw, counts = random.Random(seed), Counter()
    for text in texts[:300]:
        words = split_words(text := text[:5000])
        counts.update(word for word, kind in zip(spell_words(text, words), words.kinds, strict=True) if kind == LETTER)
    keywords = [word for word, times in counts.most_common()[100:] for _ in range(times)]
    lines = [line for text in texts[:300] for line in text.split("\n")[:5] if len(line) > 40]
    stop = "。" if "。" in "".join(lines[:20]) else "।" if "।" in "".join(lines[:20]) else "."

    def phrase(least, most):
        return " ".join(draw.choices(keywords, k=draw.randint(least, most)))

    def repeated():
        chosen = [line[: [*sentence_starts(line), 200][1]] for line in draw.sample(lines, draw.randint(1, 4))]
        return "\n".join(draw.choices(chosen, k=draw.randint(10, 30)))

    makers = (
        lambda: "\n".join(phrase(1, 4).capitalize() for _ in range(draw.randint(30, 80))),
        lambda: "\n".join(", ".join(phrase(1, 2) for _ in range(20)) + stop for _ in range(draw.randint(5, 9))),
        lambda: "\n".join(
            " ".join(phrase(8, 16).capitalize() + stop for _ in range(3)) for _ in range(draw.randint(3, 9))
        ),
        repeated,
    )
    return {kind: [make() for _ in range(count)] for kind, make in zip(KINDS, makers, strict=True)}
