"""Builds the corpus: one pass that filters, a round for each kind of deduplication, and the statistics.

Shards follow from the sources alone, and a document's position is its shard and its row. So nothing depends on the
number of workers or on the order in which tasks finish.
"""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from orchestrator.config.corpus import UNKNOWN, CorpusConfig
from orchestrator.corpus.dedup import methods_of
from orchestrator.corpus.document import slices_of
from orchestrator.corpus.filtering import Context, FilterChain, write_samples
from orchestrator.corpus.inputs import finished_corpus
from orchestrator.corpus.learning import learn_from_sources
from orchestrator.corpus.passes import DedupRounds, Extract, FilterShard, shuffle_lines
from orchestrator.corpus.profiles import PROFILES_FILE, summary_of
from orchestrator.corpus.steps import source_names
from orchestrator.errors import InputError
from orchestrator.steps.job import Done, Job

_SUSPICIOUS_SHARE = 0.9

Report = dict[str, Any]


def statistics(
    job: Job, corpus: CorpusConfig, history: list[Done], final: list[Done], sources: dict[int, int]
) -> dict[str, Any]:
    """`sources` has the index of each shard's source."""
    stages = list(_keys_of_stages(corpus))
    extractions = [result.summary for result in job.needs.values()]
    passes, shards = [task.value for task in history], [task.value for task in final]
    passes_of, shards_of = _by_source(passes, sources), _by_source(shards, sources)
    return _funnel(extractions, passes, shards, stages) | {
        "edited": _sum(passes, "edited"),
        "languages": _sum(shards, "languages"),
        "lines_shuffled": corpus.shuffle_lines,
        "sources": [
            {"name": name} | _funnel([extractions[index]], passes_of[index], shards_of[index], stages)
            for index, name in enumerate(source_names(corpus))
        ],
    }


def _by_source(reports: list[Report], sources: dict[int, int]) -> dict[int, list[Report]]:
    grouped = defaultdict(list)
    for report in reports:
        grouped[sources[report["shard"]]].append(report)
    return grouped


def _funnel(extractions: list[Report], passes: list[Report], shards: list[Report], stages: list[str]) -> Report:
    dropped = _sum([*extractions, *passes], "dropped")
    # The sort is stable, so within a filter the rule that dropped most comes first.
    order = sorted(dropped, key=lambda reason: stages.index(stage) if (stage := _stage(reason)) in stages else -1)
    return {
        "documents_in": sum(summary["documents_in"] for summary in extractions),
        "documents_out": sum(shard["documents"] for shard in shards),
        "bytes_in": sum(shard["bytes"] for summary in extractions for shard in summary["shards"]),
        "bytes_out": sum(shard["bytes"] for shard in shards),
        "dropped": {reason: dropped[reason] for reason in order},
    }


def check(job: Job, corpus: CorpusConfig, stats: dict[str, Any]) -> None:
    keys = _keys_of_stages(corpus)
    dropped = Counter({reason: count for reason, count in stats["dropped"].items() if _stage(reason) in keys})
    advice = "`orchestrator explain CONFIG FILE` shows the values and thresholds"
    if not stats["documents_out"]:
        reason, most = (dropped or Counter(stats["dropped"])).most_common(1)[0]
        message = f"none of the {stats['documents_in']:,} documents is left: {reason} dropped most ({most:,}). {advice}"
        if _is_foreign(reason):
            message += (
                ". If the detector takes the language for a neighbour, give some of its text in `language_samples`"
            )
        raise InputError(message, "corpus.languages" if _is_foreign(reason) else keys.get(_stage(reason)))
    _check_languages(job, corpus, stats)
    judged = Counter({reason: count for reason, count in dropped.items() if not _is_foreign(reason)})
    if (share := judged.total() / (judged.total() + stats["documents_out"])) > _SUSPICIOUS_SHARE:
        job.progress.note(
            f"Cleaning dropped {share:.0%} of the documents, most as {judged.most_common(1)[0][0]}. {advice}"
        )
    for source in stats["sources"]:
        if not source["documents_out"]:
            job.progress.note(f"No document of {source['name']} is left after cleaning. {advice}")


def _check_languages(job: Job, corpus: CorpusConfig, stats: dict[str, Any]) -> None:
    """A recipe brings its paper's language, which may not be that of the user's text."""
    wanted = ", ".join(corpus.languages)
    if _count_foreign(stats) and set(stats["languages"]) == {UNKNOWN} and UNKNOWN not in corpus.languages:
        message = f"no document that is left is known to be in {wanted}, and {_count_foreign(stats):,} are in others"
        raise InputError(message, "corpus.languages")
    for code in corpus.language_codes:
        if code not in stats["languages"]:
            remedy = "If the detector takes it for a neighbour, give some of its text in corpus.language_samples"
            job.progress.note(f"No document in '{code}' is left. {remedy}")
    for source, figures in zip(corpus.sources, stats["sources"], strict=True):
        if not source.expects_other_languages and (share := _count_foreign(figures) / figures["documents_in"]) > 0.5:
            job.progress.note(
                f"{share:.0%} of the documents of {figures['name']} are not in corpus.languages: {wanted}"
            )


def _count_foreign(figures: Report) -> int:
    return sum(count for reason, count in figures["dropped"].items() if _is_foreign(reason))


def _keys_of_stages(corpus: CorpusConfig) -> dict[str, str]:
    """The config key behind each stage of the funnel, in order."""
    keys: dict[str, str] = {}
    for name, _, key in corpus.all_filters():
        keys.setdefault(name, key)
    keys |= {f"duplicate.{entry.name}": f"corpus.dedup.{index}" for index, entry in enumerate(corpus.dedup)}
    return keys | {"contaminated": "corpus.decontaminate"}


def _stage(reason: str) -> str:
    return reason if reason.startswith("duplicate.") else reason.split(".")[0]


def _is_foreign(reason: str) -> bool:
    return reason.endswith((".other", ".script")) and "language" in reason


def _sum(reports: Iterable[Report], key: str) -> dict[str, int]:
    total: Counter[str] = Counter()
    for report in reports:
        total.update(report[key])
    return {name: count for name, count in total.most_common() if count}


def build(job: Job) -> dict[str, Any]:
    corpus = job.config.corpus
    assert corpus
    earlier = [
        piece
        for index, url in enumerate(corpus.dedup_against)
        for piece in slices_of(finished_corpus(url, f"corpus.dedup_against.{index}"), index)
    ]
    results, context = list(job.needs.values()), Context.of(job.config, job.inputs)
    own = [piece for index, result in enumerate(results) for piece in slices_of(result, index)]
    pieces = dict(enumerate(own, len(earlier)))
    extracts = [Extract.of(corpus, index, result) for index, result in enumerate(results)]
    context = learn_from_sources(job, context, extracts)
    chains = [FilterChain.of(corpus, index, context) for index in range(len(results))]

    fields = list(dict.fromkeys(name for extract in extracts for name in extract.fields))
    rounds = DedupRounds(job, corpus, methods_of(corpus, context), earlier, len(earlier) + len(own), fields)
    filtering, sizes = FilterShard(extracts, chains, rounds.shard_output(0)), [piece.size for piece in own]
    filtered = job.map("filtering", filtering, list(pieces.items()), workers=corpus.workers, sizes=sizes, unit="bytes")
    final = rounds.run(dict(zip(pieces, filtered, strict=True)))
    sources = {shard: piece.origin for shard, piece in pieces.items()}
    if corpus.shuffle_lines and final:
        final = shuffle_lines(job, final, sources, fields, corpus.workers)

    stats = statistics(job, corpus, rounds.history, list(final.values()), sources)
    if PROFILES_FILE in context.learnt:
        stats["profiles"] = summary_of(json.loads(context.learnt[PROFILES_FILE].read()))
    check(job, corpus, stats)
    write_samples(job, rounds.history, [listed.filter for listed in corpus.all_filters()])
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
