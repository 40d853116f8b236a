"""The `tokenizer` stage: SentencePiece, trained on a sample from the whole corpus."""

from __future__ import annotations

import io
import re
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from orchestrator.config.tokenizer import TokenizerConfig
from orchestrator.errors import InputError
from orchestrator.steps.job import WORK, Job
from orchestrator.store.folder import Folder, StoredFile
from orchestrator.tokenization.documents import read_documents
from orchestrator.tokenization.special import SPELLINGS, Vocabulary

_RESERVED_PIECES = len(SPELLINGS) + 256 + 1  # The specials, the bytes and the newline.
_MOST_CHARACTERS_SHARE = 0.75
# The trainer passes over long lines in silence, so they are cut, before a space where there is one.
_LINE = re.compile(r"[^\n]{1,1000}(?= |\n|\Z)|[^\n]{1,1000}")
# The result depends on how sums are split over threads, so this must not follow the machine.
_TRAINER_THREADS = 8
_SCORE_GRID = 64


def build(job: Job) -> dict[str, Any]:
    settings, corpus = job.config.tokenizer or TokenizerConfig(), job.needs["corpus"]
    shards = corpus.summary["shards"]
    sizes = [shard["bytes"] for shard in shards]
    samples = job.map(
        "sampling",
        partial(_sample, settings.sample_bytes / sum(sizes), job.config.data_seed),
        [(index, corpus.files[shard["name"]]) for index, shard in enumerate(shards)],
        sizes=sizes,
        unit="bytes",
    )
    files = [file for sample in samples for file in sample.files.values()]
    job.call("learning pieces", partial(_learn, settings), files)
    return {"vocabulary": asdict(Vocabulary(settings.vocab_size)), "sample_bytes": sum(file.size for file in files)}


def _sample(share: float, seed: int, task: tuple[int, StoredFile], output: Folder) -> None:
    index, shard = task
    lines = [line for text in read_documents(shard, "text")["text"] for line in _LINE.findall(text)]
    chosen = np.flatnonzero(np.random.default_rng([seed, index]).random(len(lines)) < share)
    output.write(f"{WORK}/sample/{index}.txt", "\n".join(lines[line] for line in chosen).encode())


def _learn(settings: TokenizerConfig, samples: list[StoredFile], output: Folder) -> None:
    from orchestrator.tokenization.conversion import transformers_files

    model = train_sentencepiece("\n".join(sample.read().decode() for sample in samples), settings)
    for name, content in {"tokenizer.model": model, **transformers_files(model)}.items():
        output.write(name, content)


def train_sentencepiece(text: str, settings: TokenizerConfig) -> bytes:
    """A model under which decoding gives back the very text, newlines and indentation included."""
    import sentencepiece

    lines = [line for line in _without_rare_characters(text, settings).split("\n") if line]
    if not lines:
        raise InputError("leaves no text to learn from", "tokenizer.sample_bytes")
    ids = Vocabulary(settings.vocab_size)
    model = io.BytesIO()
    sentencepiece.set_random_generator_seed(0)
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=model,
            model_type=settings.kind,
            vocab_size=settings.vocab_size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            # transformers cannot follow SentencePiece's added space on text that starts with one.
            add_dummy_prefix=False,
            user_defined_symbols=["\n"],
            **{f"{theirs}_id": getattr(ids, ours) for theirs, ours in _ROLES.items()},
            **{f"{theirs}_piece": SPELLINGS[ours] for theirs, ours in _ROLES.items()},
            control_symbols=[SPELLINGS["mask"]],
            max_sentence_length=1 << 16,
            train_extremely_large_corpus=len(text) >= 1 << 30,
            num_threads=_TRAINER_THREADS,
            minloglevel=2,
        )
    except RuntimeError as error:
        raise InputError(f"SentencePiece cannot learn from this text: {error}", "tokenizer.vocab_size") from None
    return _finish(model.getvalue(), settings, len(text))


_ROLES = {"pad": "pad", "unk": "unk", "bos": "cls", "eos": "sep"}


def _without_rare_characters(text: str, settings: TokenizerConfig) -> str:
    """Breaks lines at the characters that get no piece. A large script must leave room for longer pieces."""
    points = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    counts = np.zeros(0x110000, np.int64)
    np.add.at(counts, points, 1)
    counts[[0, ord("\t"), ord("\n"), ord("\r"), ord("▅")]] = 0  # The trainer has its own uses for these.
    by_count = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    needed = np.searchsorted(np.cumsum(counts[by_count]), settings.character_coverage * counts.sum()) + 1
    room = int((settings.vocab_size - _RESERVED_PIECES) * _MOST_CHARACTERS_SHARE)
    replacement = np.full(0x110000, ord("\n"), np.uint32)
    kept = [*by_count[: min(needed, room)], ord(" ")]
    replacement[kept] = kept
    return replacement[points].tobytes().decode("utf-32-le")


def _finish(model: bytes, settings: TokenizerConfig, characters: int) -> bytes:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    proto = ModelProto.FromString(model)
    if len(proto.pieces) < settings.vocab_size:
        message = (
            f"{settings.vocab_size} is more than the text allows: its {characters:,} characters yield "
            f"at most {len(proto.pieces)} pieces. Lower it, or add text"
        )
        raise InputError(message, "tokenizer.vocab_size")
    # SentencePiece sums scores in 32 bits and transformers in 64. On a grid both are exact, so ties break alike.
    for piece in proto.pieces:
        piece.score = round(piece.score * _SCORE_GRID) / _SCORE_GRID
    return proto.SerializeToString()
