"""The `tokenizer` stage: a vocabulary, learnt from a sample of the whole corpus."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from orchestrator.config.tokenizer import TokenizerConfig
from orchestrator.errors import OrchestratorError
from orchestrator.steps.job import Job
from orchestrator.steps.progress import Progress
from orchestrator.store.folder import Folder
from orchestrator.tokenization.conversion import convert, transformers_files
from orchestrator.tokenization.learners import learn
from orchestrator.tokenization.measuring import measure, warnings_of
from orchestrator.tokenization.sampling import Sample, draw_sample
from orchestrator.tokenization.sentence_piece import train_sentencepiece
from orchestrator.tokenization.special import Vocabulary

_SECONDS_BETWEEN_TICKS = 1.0


def build(job: Job) -> dict[str, Any]:
    settings = job.config.tokenizer or TokenizerConfig()
    sample = draw_sample(job, settings.sample_bytes, settings.language_exponent)
    size = sum(file.size for file in sample.texts)
    with _ticking(job.progress, f"{settings.vocab_size:,} {settings.kind} pieces from {size / 1e6:,.1f} MB"):
        summary = job.call("learning and measuring pieces", partial(_learn, settings), sample).value
    for warning in warnings_of(summary["languages"]):
        job.progress.note(warning)
    return summary | {"sample_bytes": size}


@contextmanager
def _ticking(progress: Progress, detail: str) -> Iterator[None]:
    """The trainers work for minutes and cannot be asked how far they are, so this tells that they still do."""
    is_over = threading.Event()

    def tick() -> None:
        with suppress(OrchestratorError):  # The thread that waits for the work deals with a request to stop.
            while not is_over.wait(_SECONDS_BETWEEN_TICKS):
                progress.update(0, detail)

    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        is_over.set()
        ticker.join()


def learn_files(text: str, settings: TokenizerConfig) -> dict[str, bytes]:
    if settings.kind not in ("unigram", "bpe"):
        return transformers_files(learn(text, settings), settings.sentinels)
    model = train_sentencepiece(text, settings)
    return {"tokenizer.model": model, **transformers_files(convert(model, settings), settings.sentinels)}


def _learn(settings: TokenizerConfig, sample: Sample, output: Folder) -> dict[str, Any]:
    for name, content in learn_files("\n".join(file.read().decode() for file in sample.texts), settings).items():
        output.write(name, content)
    vocabulary = Vocabulary(settings.vocab_size, sentinels=settings.sentinels)
    return {"vocabulary": asdict(vocabulary), "languages": measure(output.written, vocabulary, sample.probes)}
