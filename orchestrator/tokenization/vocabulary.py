"""The `tokenizer` stage: a vocabulary, learnt from a sample of the whole corpus."""

from __future__ import annotations

from dataclasses import asdict
from functools import partial
from typing import Any

from orchestrator.config.tokenizer import TokenizerConfig
from orchestrator.steps.job import Job
from orchestrator.store.folder import Folder
from orchestrator.tokenization.conversion import convert, transformers_files
from orchestrator.tokenization.learners import learn
from orchestrator.tokenization.measuring import measure, warnings_of
from orchestrator.tokenization.sampling import Sample, draw_sample
from orchestrator.tokenization.sentence_piece import train_sentencepiece
from orchestrator.tokenization.special import Vocabulary


def build(job: Job) -> dict[str, Any]:
    settings = job.config.tokenizer or TokenizerConfig()
    sample = draw_sample(job, settings.sample_bytes, settings.language_exponent)
    summary = job.call("learning and measuring pieces", partial(_learn, settings), sample).value
    for warning in warnings_of(summary["languages"]):
        job.progress.note(warning)
    return summary | {"sample_bytes": sum(file.size for file in sample.texts)}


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
