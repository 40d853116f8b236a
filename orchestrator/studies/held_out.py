"""Scores an export on the study's own text, for arms whose validations differ: in text, tokenizer or length."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from orchestrator.pipeline.identity import record_of
from orchestrator.steps.job import Compute
from orchestrator.steps.lock import step_url
from orchestrator.steps.progress import Progress
from orchestrator.steps.result import MANIFEST, MANIFEST_FORMAT, Result
from orchestrator.steps.step import Step
from orchestrator.store.folder import Folder
from orchestrator.store.scratch import downloaded
from orchestrator.store.tensors import view_tensors

KIND = "held_out"

_MOST_CHARACTERS, _DOCUMENT_CHARACTERS = 500_000, 20_000
_MASK_RATE, _TOKENS_AT_ONCE = 0.15, 4096


@dataclass(frozen=True)
class Scoring:
    corpus: Result
    share: float
    """Of the corpus's documents, those are used that a `tokens` stage with this share and `data_seed` holds out."""
    data_seed: int
    length: int
    tokenizer: Result
    tokens: Result
    export: Result
    causal: bool

    @property
    def record(self) -> dict[str, Any]:
        settings = {"share": self.share, "data_seed": self.data_seed, "length": self.length}
        needs = [result.manifest["fingerprint"] for result in (self.corpus, self.export)]
        return record_of(Step(KIND, "evaluate", KIND, 1, settings, build=""), needs, [], 1)

    def url_in(self, store: str) -> str:
        return step_url(store, KIND, self.record["fingerprint"])

    def build(self, store: str, compute: Compute, progress: Progress) -> None:
        """The result is its manifest alone, so it needs no lease."""
        progress.begin("scoring on the held-out text")
        summary = compute.call(self, 1, lambda: progress.update(0))
        manifest = {"format": MANIFEST_FORMAT, **self.record, "summary": summary, "files": {}}
        Folder(self.url_in(store)).write_json(MANIFEST, manifest)

    def __call__(self) -> dict[str, float | None]:
        import torch

        from orchestrator.report.examples import load_language_model
        from orchestrator.tokenization.encoding import STATISTICS
        from orchestrator.tokenization.marking import Marker
        from orchestrator.tokenization.special import Vocabulary

        vocabulary = Vocabulary(**self.tokenizer.summary["vocabulary"])
        texts, marker = (
            list(held_out_texts(self.corpus, self.share, self.data_seed)),
            Marker(self.tokenizer.files, vocabulary),
        )
        documents = [marker(text, "") for text in texts]
        tokens = np.concatenate([[vocabulary.sep], *(document.tokens for document in documents)]).astype(np.int64)
        words = np.cumsum(np.concatenate([[True], *(document.word_starts for document in documents)]))
        rows = self._next_tokens(tokens) if self.causal else self._masked_words(tokens, words, vocabulary)
        counts = view_tensors(self.tokens.files[STATISTICS].read())["counts"] + 1
        device, loss, labelled = "cuda" if torch.cuda.is_available() else "cpu", 0.0, []
        with downloaded(self.export.files) as scratch, torch.no_grad():
            model = load_language_model(scratch).to(device)
            for inputs, labels in _batches(list(rows), max(1, _TOKENS_AT_ONCE // self.length)):
                logits, wanted = model(input_ids=torch.tensor(inputs, device=device)).logits, labels >= 0
                targets = torch.tensor(labels[wanted], device=device)
                chosen = logits[torch.tensor(wanted, device=device)].float()
                loss += torch.nn.functional.cross_entropy(chosen, targets, reduction="sum").item()
                labelled += labels[wanted].tolist()
        if not labelled or not math.isfinite(loss):
            return {}
        return {
            "held_out_loss": loss / len(labelled),
            "unigram_loss": float(-np.log(counts[labelled] / counts.sum()).mean()),
            "bits_per_byte": loss / math.log(2) / len("".join(texts).encode()) if self.causal else None,
        }

    def _next_tokens(self, tokens: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start in range(0, len(tokens) - 1, self.length):
            window = tokens[start : start + self.length + 1]
            yield window[:-1], window[1:]

    def _masked_words(
        self, tokens: np.ndarray, words: np.ndarray, vocabulary: Any
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        hidden = np.random.default_rng(0).random(words[-1] + 1)[words] < _MASK_RATE
        hidden &= ~np.isin(tokens, vocabulary.special)
        inputs, labels = np.where(hidden, vocabulary.mask, tokens), np.where(hidden, tokens, -1)
        for start in range(1, len(tokens), self.length - 2):
            part = slice(start, start + self.length - 2)
            yield np.r_[vocabulary.cls, inputs[part], vocabulary.sep], np.r_[-1, labels[part], -1]


def held_out_texts(corpus: Result, share: float, data_seed: int) -> Iterator[str]:
    from orchestrator.tokenization.documents import read_documents

    shards = corpus.files_under("documents/")
    for shard in shards[:: -(-len(shards) * _DOCUMENT_CHARACTERS // _MOST_CHARACTERS)]:
        texts = read_documents(shard, "text")["text"]
        draws = sorted((xxhash.xxh3_64_intdigest(text.encode(), data_seed) / 2**64, text) for text in texts)
        chosen = [text for draw, text in draws if draw < share]
        room = max(_MOST_CHARACTERS // len(shards), _DOCUMENT_CHARACTERS)
        longest = max(room // max(len(chosen), 1), _DOCUMENT_CHARACTERS)
        for text in chosen:
            if room > 0:
                yield (taken := text[:longest])
                room -= len(taken)


def has_text(task: tuple[Result, float, int]) -> bool:
    return any(held_out_texts(*task))


def _batches(rows: list[tuple[np.ndarray, np.ndarray]], size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The last row may be shorter, so it goes alone and nothing is padded."""
    whole = rows[:-1]
    for batch in filter(None, [*(whole[start : start + size] for start in range(0, len(whole), size)), rows[-1:]]):
        yield np.stack([inputs for inputs, _ in batch]), np.stack([labels for _, labels in batch])
