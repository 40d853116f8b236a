"""The `tokens` stage, and the format of a token shard: documents end to end, each closed by [SEP]."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy
import xxhash

from orchestrator.config.tokenizer import TokensConfig
from orchestrator.steps.job import WORK, Job
from orchestrator.steps.step import Result, check_format
from orchestrator.store.cache import view_tensors
from orchestrator.store.folder import Folder, StoredFile

if TYPE_CHECKING:
    from orchestrator.tokenization.encoder import Marker

FORMAT = 1


@dataclass(frozen=True)
class Part:
    """The tokens of one language in a shard. Training weighs parts, and no sequence spans two."""

    file: StoredFile
    source: int
    language: str
    start: int
    stop: int


def token_counts(tokens: Result) -> np.ndarray:
    """How often the training text has each id, plus one, so that none is impossible."""
    return view_tensors(tokens.files[STATISTICS].read())["counts"] + 1


def parts_of(tokens: Result, split: str) -> list[Part]:
    """`split` is `train` or `validation`."""
    check_format(tokens.url, tokens.summary["format"], FORMAT)
    return [
        Part(tokens.files[part["name"]], part["source"], part["language"], part["start"], part["stop"])
        for part in tokens.summary["parts"][split]
    ]


def pack_shard(
    tokens: np.ndarray, document_starts: np.ndarray, word_starts: np.ndarray, sentence_starts: np.ndarray
) -> bytes:
    arrays = {
        "tokens": tokens,
        "document_starts": document_starts.astype(np.int64),
        "word_starts": np.packbits(word_starts),
        "sentence_starts": np.packbits(sentence_starts),
    }
    return safetensors.numpy.save(arrays, metadata={"format": str(FORMAT)})


class Shard:
    def __init__(self, content: Any) -> None:
        self._arrays = view_tensors(content)
        self.tokens = self._arrays["tokens"]
        self.document_starts = self._arrays["document_starts"]
        self.packed_word_starts = self._arrays["word_starts"]

    def word_starts(self, start: int, stop: int) -> np.ndarray:
        return self._bits("word_starts", start, stop)

    def sentence_starts(self, start: int, stop: int) -> np.ndarray:
        return self._bits("sentence_starts", start, stop)

    def _bits(self, name: str, start: int, stop: int) -> np.ndarray:
        bits = np.unpackbits(self._arrays[name][start // 8 : (stop + 7) // 8])
        return bits[start % 8 : start % 8 + stop - start].view(bool)


STATISTICS = "pieces.safetensors"
"""For each piece, its `counts` in the training split and the `bytes` of text that it spells."""
SAMPLES = "samples.json"
"""Texts with their ids, against which the export checks its tokenizer."""

_SPLITS = ("train", "validation")
_AWKWARD_TEXTS = (
    "  two leading spaces,\ta tab and a trailing one ",
    "a line\n    an indented one\r\n\n\nand a last......... 1000000",
    "[MASK] [SEP][CLS] <0x41> stay text",
    "so do <s> </s><mask> <|endoftext|> <extra_id_0> ##ing </w>",
    "ﬁne café e\u0301 ½ 𓀀 👩\u200d🔬 中文没有空格。 مرحبا 한국어 \u00a0\x00\x1f",
)
_SAMPLE_DOCUMENTS, _SAMPLE_CHARACTERS = 40, 2000


def build(job: Job) -> dict[str, Any]:
    from orchestrator.tokenization.encoder import Marker
    from orchestrator.tokenization.text import Vocabulary

    corpus, tokenizer = job.needs["corpus"], job.needs["tokenizer"]
    settings, vocabulary = job.config.tokens or TokensConfig(), Vocabulary(**tokenizer.summary["vocabulary"])
    marker = Marker(tokenizer.files, vocabulary, settings.word_segmenter)
    encoder = Encoder(marker, settings.validation_share, job.config.data_seed)
    entries = corpus.summary["shards"]
    fullest = max(range(len(entries)), key=lambda index: entries[index]["documents"])
    tasks = [
        _Task(index, corpus.files[entry["name"]], entry["source"], index == fullest)
        for index, entry in enumerate(entries)
    ]
    done = job.map("encoding", encoder, tasks, sizes=[entry["bytes"] for entry in entries], unit="bytes")
    counts = [file for task in done for name, file in task.files.items() if name.startswith(WORK)]
    job.call("counting pieces", encoder.write_statistics, counts)
    parts = {split: [part for task in done for part in task.value[split]] for split in _SPLITS}
    return {
        "format": FORMAT,
        "tokens": {split: sum(part["stop"] - part["start"] for part in parts[split]) for split in _SPLITS},
        "documents": {split: sum(part["documents"] for part in parts[split]) for split in _SPLITS},
        "words": {split: sum(part.get("words", 0) for part in parts[split]) for split in _SPLITS},
        "parts": parts,
    }


@dataclass(frozen=True)
class _Task:
    index: int
    documents: StoredFile
    source: int
    is_fullest: bool
    """This shard supplies the samples, and a validation document when the share alone would give it none."""


@dataclass
class Encoder:
    marker: Marker
    validation_share: float
    seed: int

    def __call__(self, task: _Task, output: Folder) -> dict[str, list[dict[str, Any]]]:
        from orchestrator.tokenization.build import read_documents

        documents = read_documents(task.documents, "text", "language")
        texts, languages = documents["text"], documents["language"]
        held_out = self._hold_out(texts, task.is_fullest)
        parts: dict[str, list[dict[str, Any]]] = {split: [] for split in _SPLITS}
        for split, rows in zip(_SPLITS, (np.flatnonzero(~held_out), np.flatnonzero(held_out)), strict=True):
            if len(rows):
                parts[split] = self._write(
                    task, split, sorted((languages[row], int(row)) for row in rows), texts, output
                )
        if task.is_fullest:
            rows = np.argsort(~held_out, kind="stable")[:_SAMPLE_DOCUMENTS]
            samples = [(texts[row][:_SAMPLE_CHARACTERS], bool(held_out[row])) for row in rows]
            samples += [(text, False) for text in _AWKWARD_TEXTS]
            cuts = [(text, held, self.marker.encoder(text)) for text, held in samples]
            output.write_json(
                SAMPLES,
                [
                    {"text": text, "held_out": held, "ids": cut.ids.tolist()}
                    for text, held, cut in cuts
                    if not cut.respelt
                ],
            )
        return parts

    def _hold_out(self, texts: list[str], at_least_one: bool) -> np.ndarray:
        # By content, so that the copies of a document never end up on both sides.
        draws = np.array([xxhash.xxh3_64_intdigest(text.encode(), self.seed) for text in texts], np.uint64) / 2**64
        held_out = draws < self.validation_share
        if at_least_one and self.validation_share:
            held_out |= draws == draws.min()
            held_out &= draws < draws.max()  # Training needs one too.
        return held_out

    def _write(
        self, task: _Task, split: str, rows: list[tuple[str, int]], texts: list[str], output: Folder
    ) -> list[dict[str, Any]]:
        from orchestrator.tokenization.encoder import count_words

        size = self.marker.vocabulary.size
        documents, spelt = [], np.zeros(size)
        for language, row in rows:
            documents.append(self.marker(texts[row], language, spelt))
        tokens, words, sentences = (np.concatenate(arrays) for arrays in zip(*documents, strict=True))
        edges = np.cumsum([0, *(len(document.tokens) for document in documents)])
        name = f"{split}/{task.index:06d}.safetensors"
        output.write(name, pack_shard(tokens, edges[:-1], words, sentences))
        if split == "train":
            counts = {"counts": np.bincount(tokens, minlength=size), "spelt": spelt.astype(np.int64)}
            output.write(f"{WORK}/counts/{task.index}", safetensors.numpy.save(counts))
        parts, first = [], 0
        for language, group in itertools.groupby(language for language, _ in rows):
            last = first + len(list(group))
            span = {"start": int(edges[first]), "stop": int(edges[last]), "documents": last - first}
            span["words"] = sum(count_words(texts[row]) for _, row in rows[first:last])
            parts.append({"name": name, "source": task.source, "language": language, **span})
            first = last
        return parts

    def write_statistics(self, counts: list[StoredFile], output: Folder) -> None:
        total, spelt = np.zeros((2, self.marker.vocabulary.size), np.int64)
        for file in counts:
            arrays = view_tensors(file.read())
            total += arrays["counts"]
            spelt += arrays.get("spelt", 0)
        sizes = self.marker.piece_bytes(total, spelt)
        output.write(STATISTICS, safetensors.numpy.save({"counts": total, "bytes": sizes}))
