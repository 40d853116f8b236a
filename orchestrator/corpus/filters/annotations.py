"""The quality warnings of OSCAR 22.01 (Abadji et al. 2022), which label a document and seldom remove it."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from orchestrator.config.corpus import Annotations
from orchestrator.corpus.document import Check, Document
from orchestrator.corpus.filtering import Context
from orchestrator.corpus.filters.url_blocklist import listed_as, load_addresses
from orchestrator.corpus.words import IDEOGRAPH, LETTER, UNSPACED, count_classes


def apply(document: Document, settings: Annotations, context: Context) -> Iterator[Check]:
    is_short = np.array([len(line.encode()) < 100 for line in document.text.split("\n") if line.strip()])
    margin = len(is_short) // 5
    letters = count_classes(document.text)[[LETTER, IDEOGRAPH, UNSPACED]].sum()
    found = {
        "tiny": len(is_short) < 5,
        "short_sentences": is_short.mean() > 0.5,
        "header": margin and is_short[:margin].mean() > 0.5,
        "footer": margin and is_short[-margin:].mean() > 0.5,
        "noisy": letters < len(document.text) / 2,
        "adult": settings.adult_lists and listed_as(document.url, context.once(load_addresses, settings.adult_lists)),
    }
    document.annotations += [name for name, applies in found.items() if applies]
    yield Check("tiny_and_noisy", not (found["tiny"] and found["noisy"]), ", ".join(document.annotations))
    for name in settings.drop:
        yield Check(name, not found[name], ", ".join(document.annotations))
