"""Builds the corpus: one pass that filters, then one round for each kind of deduplication.

Shards follow from the sources alone, and a document's position is its shard and its row. So nothing depends on the
number of workers or on the order in which tasks finish.
"""

from __future__ import annotations

from typing import Any

from orchestrator.config.corpus import CorpusConfig
from orchestrator.config.edits import QualityClassifier
from orchestrator.config.filters import single_filters, skipped_filters
from orchestrator.corpus import funnel
from orchestrator.corpus.chain import Chain
from orchestrator.corpus.classifier import Training, model_name
from orchestrator.corpus.context import Context
from orchestrator.corpus.dedup.rounds import Rounds, methods_of
from orchestrator.corpus.inputs import finished_corpus
from orchestrator.corpus.passes import Filtering
from orchestrator.corpus.pieces import Piece, pieces_of
from orchestrator.corpus.rejects import write_samples
from orchestrator.corpus.shuffling import shuffle_lines
from orchestrator.corpus.steps import source_names
from orchestrator.steps.job import Job


def build(job: Job) -> dict[str, Any]:
    corpus = job.config.corpus
    assert corpus
    earlier = [
        piece
        for index, url in enumerate(corpus.dedup_against)
        for piece in pieces_of(finished_corpus(url, f"corpus.dedup_against.{index}"), index)
    ]
    names = source_names(corpus)
    own = [piece for index, result in enumerate(job.needs.values()) for piece in pieces_of(result, index, names[index])]
    pieces = dict(enumerate(own, len(earlier)))
    for warning in skipped_filters(corpus.filters):
        job.progress.note(f"corpus: warning: {warning}")
    chain = Chain(single_filters(corpus.filters), Context.of(job.config, job.inputs))
    _train_classifiers(job, corpus, chain, own)

    rounds = Rounds(job, corpus, methods_of(corpus, chain.context), earlier, len(earlier) + len(own))
    filtering, sizes = Filtering(chain, rounds.handover(0)), [piece.size for piece in own]
    filtered = job.map("filtering", filtering, list(pieces.items()), workers=corpus.workers, sizes=sizes, unit="bytes")
    final = rounds.run(dict(zip(pieces, filtered, strict=True)))
    sources = {shard: pieces[shard].origin for shard in final}
    if corpus.shuffle_lines and final:
        final = shuffle_lines(job, final, sources, corpus.workers)

    stats = funnel.statistics(job, corpus, rounds.history, list(final.values()))
    funnel.check(job, corpus, stats, set(sources.values()))
    write_samples(job, rounds.history, chain.redact)
    job.output.write_json("stats.json", stats)
    shards = [
        {
            "name": task.value["file"],
            "documents": task.value["documents"],
            "bytes": task.value["bytes"],
            "source": sources[shard],
        }
        for shard, task in final.items()
    ]
    return stats | {"shards": shards}


def _train_classifiers(job: Job, corpus: CorpusConfig, chain: Chain, pieces: list[Piece]) -> None:
    listed = (settings for _, settings, _ in chain.filters if isinstance(settings, QualityClassifier))
    if wanted := {model_name(settings, chain.context): settings for settings in listed}:
        training = Training(chain.context, pieces, corpus.extractor)
        for task in job.map("training the classifier", training, list(wanted.values()), workers=corpus.workers):
            chain.context.classifiers |= task.files
