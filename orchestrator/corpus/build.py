"""Builds the corpus: one pass that filters, then one round for each kind of deduplication.

Shards follow from the sources alone, and a document's position is its shard and its row. So nothing depends on the
number of workers or on the order in which tasks finish.
"""

from __future__ import annotations

from typing import Any

from orchestrator.config.corpus import CorpusConfig
from orchestrator.config.edits import MaskPersonalData, QualityClassifier
from orchestrator.corpus import funnel
from orchestrator.corpus.chain import Chain
from orchestrator.corpus.classifier import Training, model_name
from orchestrator.corpus.context import Context
from orchestrator.corpus.dedup.rounds import Rounds, methods_of
from orchestrator.corpus.extracts import Extract
from orchestrator.corpus.inputs import finished_corpus
from orchestrator.corpus.passes import Filtering
from orchestrator.corpus.pieces import Piece, pieces_of
from orchestrator.corpus.rejects import write_samples
from orchestrator.corpus.shuffling import shuffle_lines
from orchestrator.steps.job import Job


def build(job: Job) -> dict[str, Any]:
    corpus = job.config.corpus
    assert corpus
    earlier = [
        piece
        for index, url in enumerate(corpus.dedup_against)
        for piece in pieces_of(finished_corpus(url, f"corpus.dedup_against.{index}"), index)
    ]
    results, context = list(job.needs.values()), Context.of(job.config, job.inputs)
    own = [piece for index, result in enumerate(results) for piece in pieces_of(result, index)]
    pieces = dict(enumerate(own, len(earlier)))
    extracts = [Extract.of(corpus, index, result) for index, result in enumerate(results)]
    chains = [Chain.of(corpus, index, context) for index in range(len(results))]
    _train_classifiers(job, corpus, context, own)

    fields = list(dict.fromkeys(name for extract in extracts for name in extract.fields))
    rounds = Rounds(job, corpus, methods_of(corpus, context), earlier, len(earlier) + len(own), fields)
    filtering, sizes = Filtering(extracts, chains, rounds.handover(0)), [piece.size for piece in own]
    filtered = job.map("filtering", filtering, list(pieces.items()), workers=corpus.workers, sizes=sizes, unit="bytes")
    final = rounds.run(dict(zip(pieces, filtered, strict=True)))
    sources = {shard: piece.origin for shard, piece in pieces.items()}
    if corpus.shuffle_lines and final:
        final = shuffle_lines(job, final, sources, fields, corpus.workers)

    stats = funnel.statistics(job, corpus, rounds.history, list(final.values()), sources)
    funnel.check(job, corpus, stats)
    masks = [settings for _, settings, _ in corpus.all_filters() if isinstance(settings, MaskPersonalData)]
    write_samples(job, rounds.history, masks)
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


def _train_classifiers(job: Job, corpus: CorpusConfig, context: Context, pieces: list[Piece]) -> None:
    by_source = [
        [settings for _, settings, _ in corpus.filters_for(index, web=True) if isinstance(settings, QualityClassifier)]
        for index in range(len(corpus.sources))
    ]
    if wanted := {model_name(settings, context): settings for listed in by_source for settings in listed}:
        # A source that is spared the classifier is no example of bad text. It may be the trusted text itself.
        training = Training(context, [piece for piece in pieces if by_source[piece.origin]], corpus.extractor)
        for task in job.map("training the classifier", training, list(wanted.values()), workers=corpus.workers):
            context.classifiers |= task.files
