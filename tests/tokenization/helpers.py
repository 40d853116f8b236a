import gzip
import itertools
import json
from functools import cache

import numpy as np
from hypothesis import strategies as st

from orchestrator.config.tokenizer import TokenizerConfig
from orchestrator.tokenization.encoder import Marker
from orchestrator.tokenization.text import Vocabulary
from tests.support.shared import shared_data

RESERVED = ["[MASK]", "[SEP]", "[UNK]", "<0x41>", "<0x0A>", "<extra_id_0>", "##", "</w>", "</s>", "<mask>", "<unk>"]
PIECES = [*RESERVED, " ", "   ", "\n", "\r\n", "\t", "....", "000", "the", "De", "▅", "中", "É", "İ", "e\u0301", "ΟΣ"]
AWKWARD = st.lists(st.sampled_from(PIECES) | st.text(max_size=5), max_size=12).map("".join)


@cache
def documents(name, characters=60_000):
    texts = []
    with gzip.open(shared_data(f"corpus/{name}.jsonl.gz")) as lines:
        for line in lines:
            texts.append(json.loads(line)["text"][:characters])
            if (characters := characters - len(texts[-1])) <= 0:
                break
    return texts


class Held:
    """A `StoredFile` in memory."""

    def __init__(self, content):
        self.read = lambda: content


def settings_of(kind, **settings):
    return TokenizerConfig.choose(kind, settings)


@cache
def learnt(kind, corpus="nl-wikipedia", vocab_size=900, **settings):
    # Reserved spellings in the text must not lead to pieces that spell them.
    text = "\n".join(documents(corpus)) + "".join(f"\n{n} {' '.join(RESERVED)}" for n in range(50))
    return settings_of(kind, vocab_size=vocab_size, **settings).learn_files(text)


@cache
def marker(kind, corpus="nl-wikipedia", vocab_size=900, segmenter="none", **settings):
    files = {name: Held(content) for name, content in learnt(kind, corpus, vocab_size, **settings).items()}
    return Marker(files, Vocabulary(vocab_size, sentinels=settings.get("sentinels", 0)), segmenter)


def groups(marking, text, marks, language="nl"):
    """The text of each word or sentence, as the pieces are marked."""
    starts = getattr(marking(text, language), marks)[:-1]
    cuts = [0, *marking.encoder(text).starts[np.flatnonzero(starts)[1:]], len(text)]
    return [part for start, stop in itertools.pairwise(cuts) if (part := text[start:stop].strip())]
