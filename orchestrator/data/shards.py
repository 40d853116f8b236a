"""The `tokens` stage, and the format of a token shard: documents end to end, each closed by [SEP]."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy
import xxhash

from orchestrator.config.tokenizer import TokensConfig
from orchestrator.steps.job import WORK, Job, Phase, add_up
from orchestrator.steps.pages import PAGE, Pages, locate, spread, store
from orchestrator.steps.step import Result, check_format
from orchestrator.store.cache import view_tensors
from orchestrator.store.folder import Folder, StoredFile

if TYPE_CHECKING:
    from orchestrator.tokenization.encoder import Marker

FORMAT = 1


@dataclass(frozen=True)
class Part:
    """The tokens of one language and weight in a shard. Training weighs parts, and no sequence spans two."""

    file: StoredFile
    source: int
    language: str
    start: int
    stop: int
    weight: float = 1
    """From the number of copies that its documents had."""


class Parts(Sequence[Part]):
    """As columns, since every rank holds them all: the objects of a snapshot's would take gigabytes."""

    def __init__(self, parts: Iterable[Part]) -> None:
        rows = map(_as_row, parts)
        pages = map(np.rec.fromrecords, iter(lambda: list(itertools.islice(rows, PAGE)), []))
        self._rows = np.concatenate([np.zeros(0, "S1, i8, S1, i8, S1, i8, i8, f8"), *pages])
        urls, _, _, self.sources, self.languages, starts, stops, self.weights = map(
            self._rows.__getitem__, self._rows.dtype.names or ()
        )
        self.lengths = stops - starts
        self.shard_edges = np.flatnonzero(np.r_[True, urls[1:] != urls[:-1], True][: len(urls) + 1])
        """The first part of each shard, whose parts stand together, and at last their number."""

    @classmethod
    def of(cls, parts: Sequence[Part]) -> Parts:
        return parts if isinstance(parts, Parts) else cls(parts)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        url, size, checksum, source, language, *rest = self._rows[index].item()
        return Part(StoredFile(url.decode(), size, checksum.decode()), source, language.decode(), *rest)

    def beside(self, index: int) -> range:
        """The parts in the same shard as this one."""
        following = int(self.shard_edges.searchsorted(index, "right"))
        return range(*self.shard_edges[following - 1 : following + 1])


def _as_row(part: Part) -> tuple[Any, ...]:
    file = part.file.url.encode(), part.file.size, part.file.checksum.encode()
    return *file, part.source, part.language.encode(), part.start, part.stop, part.weight


def token_counts(tokens: Result) -> np.ndarray:
    """How often the training text has each id, plus one, so that none is impossible."""
    return view_tensors(tokens.files[STATISTICS].read())["counts"] + 1


def parts_of(tokens: Result, split: str) -> Parts:
    """`split` is `train` or `validation`."""
    check_format(tokens.url, tokens.summary["format"], FORMAT)
    return Parts(
        Part(tokens.shard_file(one), one["source"], one["language"], one["start"], one["stop"], one.get("weight", 1))
        for one in Pages(tokens.url, tokens.summary["parts"][split])
    )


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
_COUNTS, _COUNTS_AT_ONCE = f"{WORK}/counts", 64


def build(job: Job) -> dict[str, Any]:
    from orchestrator.tokenization.encoder import Marker
    from orchestrator.tokenization.text import Vocabulary

    corpus, tokenizer = job.needs["corpus"], job.needs["tokenizer"]
    settings, vocabulary = job.config.tokens or TokensConfig(), Vocabulary(**tokenizer.summary["vocabulary"])
    marker = Marker(tokenizer.files, vocabulary, settings.word_segmenter)
    encoder = Encoder(marker, settings.validation_share, job.config.data_seed, settings.cluster_weights)
    fullest = max(spread(range(len(corpus.shards)), PAGE), key=lambda index: corpus.shards[index]["documents"])
    done = job.spread("encoding", partial(_encode, encoder, corpus, fullest), len(corpus.shards))
    parts, counted = job.gather(done), done
    while counted.count > _COUNTS_AT_ONCE:
        counted = job.spread(
            f"{counted.name} added", partial(_add_counts, counted), -(-counted.count // _COUNTS_AT_ONCE)
        )
    job.call("counting pieces", encoder.write_statistics, counted)
    return {"format": FORMAT, **done.totals, "parts": parts}


def _encode(encoder: Encoder, corpus: Result, fullest: int, index: int, output: Folder) -> dict[str, Any]:
    entry = corpus.shards[index]
    parts = encoder(_Task(index, corpus.shard_file(entry), entry["source"], index == fullest), output)
    totals = {
        "tokens": {split: sum(part["stop"] - part["start"] for part in parts[split]) for split in _SPLITS},
        **{
            key: {split: sum(part[key] for part in parts[split]) for split in _SPLITS} for key in ("documents", "words")
        },
    }
    return {"totals": totals, "lists": parts}


def _sum_counts(tasks: Phase, first: int) -> dict[str, Any]:
    total: dict[str, Any] = {}
    for number in range(first, min(first + _COUNTS_AT_ONCE, tasks.count)):
        for name, file in tasks.receipt(number)["files"].items():
            if name.startswith(_COUNTS):
                add_up(total, view_tensors(locate(tasks.url, file | {"name": name}).read()))
    return total


def _add_counts(below: Phase, index: int, output: Folder) -> dict[str, Any]:
    name = f"{_COUNTS}/{below.name.replace(' ', '-')}-{index}"
    output.write(name, safetensors.numpy.save(_sum_counts(below, index * _COUNTS_AT_ONCE)))
    return {}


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
    cluster_weights: dict[int, float] = field(default_factory=dict)

    def __call__(self, task: _Task, output: Folder) -> dict[str, list[dict[str, Any]]]:
        from orchestrator.tokenization.build import read_documents

        documents = read_documents(task.documents, "text", "language", "cluster_size")
        texts, languages = documents["text"], documents["language"]
        weights = [*map(self._weight_of, documents.get("cluster_size") or [1] * len(texts))]
        held_out = self._hold_out(texts, task.is_fullest)
        parts: dict[str, list[dict[str, Any]]] = {split: [] for split in _SPLITS}
        for split, rows in zip(_SPLITS, (np.flatnonzero(~held_out), np.flatnonzero(held_out)), strict=True):
            if len(rows):
                keyed = sorted((languages[row], weights[row] if split == "train" else 1, int(row)) for row in rows)
                parts[split] = self._write(task, split, keyed, texts, output)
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

    def _weight_of(self, cluster_size: int | None) -> float:
        reached = [size for size in self.cluster_weights if size <= (cluster_size or 1)]
        return self.cluster_weights[max(reached)] if reached else 1

    def _hold_out(self, texts: list[str], at_least_one: bool) -> np.ndarray:
        # By content, so that the copies of a document never end up on both sides.
        draws = np.array([xxhash.xxh3_64_intdigest(text.encode(), self.seed) for text in texts], np.uint64) / 2**64
        held_out = draws < self.validation_share
        if at_least_one and self.validation_share:
            held_out |= draws == draws.min()
            held_out &= draws < draws.max()  # Training needs one too.
        return held_out

    def _write(
        self, task: _Task, split: str, rows: list[tuple[str, float, int]], texts: list[str], output: Folder
    ) -> list[dict[str, Any]]:
        from orchestrator.tokenization.encoder import count_words

        size = self.marker.vocabulary.size
        documents, spelt = [], np.zeros(size)
        for language, _, row in rows:
            documents.append(self.marker(texts[row], language, spelt))
        tokens, words, sentences = (np.concatenate(arrays) for arrays in zip(*documents, strict=True))
        edges = np.cumsum([0, *(len(document.tokens) for document in documents)])
        file = store(output, f"{split}/{task.index:06d}.safetensors", pack_shard(tokens, edges[:-1], words, sentences))
        if split == "train":
            counts = {"counts": np.bincount(tokens, minlength=size), "spelt": spelt.astype(np.int64)}
            output.write(f"{_COUNTS}/{task.index}", safetensors.numpy.save(counts))
        parts, first = [], 0
        for (language, weight), group in itertools.groupby(row[:2] for row in rows):
            last = first + len(list(group))
            span = {"start": int(edges[first]), "stop": int(edges[last]), "documents": last - first}
            span["words"] = sum(count_words(texts[row]) for *_, row in rows[first:last])
            parts.append(file | {"source": task.source, "language": language, "weight": weight, **span})
            first = last
        return parts

    def write_statistics(self, counted: Phase, output: Folder) -> None:
        arrays = _sum_counts(counted, 0)
        total, spelt = (arrays.get(key, np.zeros(self.marker.vocabulary.size, np.int64)) for key in ("counts", "spelt"))
        sizes = self.marker.piece_bytes(total, spelt)
        output.write(STATISTICS, safetensors.numpy.save({"counts": total, "bytes": sizes}))
