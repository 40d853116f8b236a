"""Tasks and a knowledge graph. Their labels are the speeches' own years, presidents and parties."""

from __future__ import annotations

import re
from itertools import pairwise

from orchestrator.demo.text import json_lines, speeches

_SENTENCES_PER_SPEECH = 30
_SENTENCE = re.compile(r"(?<=\. )[A-Z][^.\d]{60,200}\.(?= )")
_PARTIES = ("Democratic", "Federalist", "Republican", "Whig")


def centuries(part: str) -> bytes:
    """Whether a sentence is from before 1900. It holds no number that would tell."""
    by_speech = [
        [(place, text, speech.year) for place, text in enumerate(sentences[:_SENTENCES_PER_SPEECH])]
        for speech in speeches(part)
        for sentences in [[text for passage in speech.passages() for text in _SENTENCE.findall(" ".join(passage))]]
    ]
    rows = sorted(row for sentences in by_speech for row in sentences)  # So that any first few hold both labels.
    return json_lines({"text": text, "label": "old" if year < 1900 else "new"} for _, text, year in rows)


def triples() -> bytes:
    found = [(str(speech.year), "president", speech.president) for speech in speeches()]
    found += [(speech.president, "party", speech.party) for speech in speeches()]
    found += [(first.president, "successor", second.president) for first, second in pairwise(speeches())]
    return "".join("\t".join(triple) + "\n" for triple in dict.fromkeys(found) if triple[0] != triple[2]).encode()


def parties(held_out: bool) -> bytes:
    """Questions that two hops in the graph answer, in CommonsenseQA's layout."""
    party_of = {speech.year: speech.party for speech in speeches() if speech.party in _PARTIES}
    choices = [{"label": letter, "text": party} for letter, party in zip("ABCD", _PARTIES, strict=True)]
    return json_lines(
        {
            "id": str(year),
            "question": {"stem": f"Of which party was the speaker in {year}?", "choices": choices},
            "answerKey": "ABCD"[_PARTIES.index(party)],
        }
        for year, party in party_of.items()
        if (year % 5 == 0) == held_out
    )
