"""Copies of lines, paragraphs and spans of sentences, which are cut out of their documents."""

from __future__ import annotations

import re
from itertools import pairwise

from xxhash import xxh3_128_digest

from orchestrator.corpus.dedup.method import Method
from orchestrator.corpus.document import Document
from orchestrator.corpus.sentences import sentence_starts

_BLANK_LINES = re.compile(r"\n\s*\n")


class Lines(Method):
    separator = "\n"

    def split(self, text: str) -> list[str]:
        return text.split("\n")

    def hashes(self, text: str, url: str | None) -> tuple[bytes, list[int]]:
        pieces = [piece.strip() for piece in self.split(text)]
        numbers = [number for number, piece in enumerate(pieces) if piece]
        return b"".join([xxh3_128_digest(pieces[number].encode()) for number in numbers]), numbers

    def cut(self, document: Document, parts: list[int]) -> str:
        gone = set(parts)
        left = (piece for number, piece in enumerate(self.split(document.text)) if number not in gone)
        return self.separator.join(left).strip("\n")


class Paragraphs(Lines):
    separator = "\n\n"

    def split(self, text: str) -> list[str]:
        return _BLANK_LINES.split(text)


class Spans(Method):
    def hashes(self, text: str, url: str | None) -> tuple[bytes, range]:
        sentences = [" ".join(sentence.lower().split()) for line in text.split("\n") for sentence in _sentences(line)]
        width = self.settings.sentences
        starts = range(len(sentences) - width + 1)
        keys = [xxh3_128_digest(" ".join(sentences[start : start + width]).encode()) for start in starts]
        return b"".join(keys), starts

    def cut(self, document: Document, parts: list[int]) -> str:
        gone = {start + offset for start in parts for offset in range(self.settings.sentences)}
        lines, first = [], 0
        for line in document.text.split("\n"):
            sentences = _sentences(line)
            left = [sentence for number, sentence in enumerate(sentences, first) if number not in gone]
            first += len(sentences)
            if len(left) == len(sentences):
                lines.append(line)
            elif left:
                lines.append("".join(left).rstrip())
        return "\n".join(lines).strip("\n")


def _sentences(line: str) -> list[str]:
    return [line[start:end] for start, end in pairwise([*sentence_starts(line), len(line)])] if line.strip() else []
