"""Builds the corpus: one pass that filters, a round for each kind of deduplication, and the statistics.

Shards follow from the sources alone, and a document's position is its shard and its row. So nothing depends on the
number of workers or on the order in which tasks finish.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from orchestrator.config.corpus import UNKNOWN, CorpusConfig, split_tag
from orchestrator.corpus.card import CARD, dataset_card
from orchestrator.corpus.dedup import methods_of
from orchestrator.corpus.filtering import Context, FilterChain, write_samples
from orchestrator.corpus.inputs import finished_corpus
from orchestrator.corpus.learning import learn_from_sources, learnt_files
from orchestrator.corpus.passes import Cleaning
from orchestrator.corpus.profiles import PROFILES_FILE, summary_of
from orchestrator.corpus.shards import INDEX, INDEX_FORMAT, Extract, Sources, count_unchanged, index_of
from orchestrator.corpus.shuffling import shuffle_lines
from orchestrator.corpus.steps import can_grow, source_names
from orchestrator.errors import InputError
from orchestrator.steps.job import WORK, Job, add_up
from orchestrator.steps.pages import Pages
from orchestrator.steps.step import EXTENDED

_SUSPICIOUS_SHARE = 0.9

Report = dict[str, Any]


def statistics(job: Job, corpus: CorpusConfig, totals: dict[str, Report]) -> dict[str, Any]:
    """`totals` has the counts of each source, by its index."""
    stages = list(_keys_of_stages(corpus))
    extractions = [result.summary for result in job.needs.values()]
    cleaned = [totals[str(index)] for index in range(len(extractions))]
    return _funnel(extractions, cleaned, stages) | {
        "edited": _sum(cleaned, "edited"),
        "languages": _sum(cleaned, "languages"),
        "lines_shuffled": corpus.shuffle_lines,
        "sources": [
            {"name": name} | _funnel([extractions[index]], [cleaned[index]], stages)
            for index, name in enumerate(source_names(corpus))
        ],
    }


def _funnel(extractions: list[Report], cleaned: list[Report], stages: list[str]) -> Report:
    dropped = _sum([*extractions, *cleaned], "dropped")
    # The sort is stable, so within a filter the rule that dropped most comes first.
    order = sorted(dropped, key=lambda reason: stages.index(stage) if (stage := _stage(reason)) in stages else -1)
    return {
        "documents_in": sum(summary["documents_in"] for summary in extractions),
        "documents_out": sum(source["documents"] for source in cleaned),
        "bytes_in": sum(one.get("bytes") or sum(shard["bytes"] for shard in one["shards"]) for one in extractions),
        "bytes_out": sum(source["bytes"] for source in cleaned),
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
    return {name: count for name, count in sorted(total.items(), key=lambda pair: (-pair[1], pair[0])) if count}


def build(job: Job) -> dict[str, Any]:
    corpus = job.config.corpus
    assert corpus
    origins = [result.summary.get("origin") for result in job.needs.values()]
    if job.parent and origins[: len(before := job.parent.summary["origins"])] != before:
        # A file was changed or removed, and nothing of it may stay in the rejects or in what was learnt.
        job = replace(job, inputs=[file for file in job.inputs if file.name != EXTENDED])
    cleaning, workers = _prepare(job, corpus), corpus.workers
    written, logged = cleaning.run(job, workers)
    lists, totals = job.gather(written, workers), written.totals
    shards = lists[cleaning.documents_folder]
    if corpus.shuffle_lines and shards:
        shuffled = shuffle_lines(job, Pages(job.output.url, shards), workers)
        shards, totals = job.gather(shuffled, workers)["documents"], add_up(totals, shuffled.totals)

    stats, learnt = statistics(job, corpus, totals), cleaning.chains[0].context.learnt
    if PROFILES_FILE in learnt:
        stats["profiles"] = summary_of(json.loads(learnt[PROFILES_FILE].read()))
    check(job, corpus, stats)
    write_samples(job, logged.get("rejects", {}), [listed.filter for listed in corpus.all_filters()])
    job.output.write_json("stats.json", stats)
    job.output.write(CARD, dataset_card(corpus, stats).encode())
    if can_grow(corpus):
        job.output.write(INDEX, json.dumps({"format": INDEX_FORMAT, "shards": lists[cleaning.index_folder]}).encode())
    return stats | {"shards": shards, "origins": origins}


def _prepare(job: Job, corpus: CorpusConfig) -> Cleaning:
    results, parent = list(job.needs.values()), job.parent
    sources = Sources(
        [finished_corpus(url, f"corpus.dedup_against.{index}") for index, url in enumerate(corpus.dedup_against)],
        results,
        [Extract.of(corpus, index, result) for index, result in enumerate(results)],
    )
    top, earlier = job.call("planning", sources.plan, None).value
    shards, index = Pages(job.output.url, top), index_of(parent) if parent else None

    def unchanged_with(phase: str, newly_profiled: list[str]) -> int:
        return job.call(phase, partial(count_unchanged, index, shards), newly_profiled).value if index else 0

    unchanged = unchanged_with("comparing shards", [])
    context = Context.of(job.config, [file for file in job.inputs if file.name != EXTENDED])
    context = learn_from_sources(job, context, sources, shards, max(earlier, unchanged))
    if parent and (added := context.profiles.keys() - Context(learnt=learnt_files(parent)).profiles.keys()):
        unchanged = unchanged_with("comparing profiles", sorted(split_tag(tag)[0] for tag in added))
    if parent:
        job.progress.note(f"The corpus grows: {unchanged:,} of its {len(shards):,} shards need no cleaning again")
    return Cleaning(
        sources,
        shards,
        [FilterChain.of(corpus, number, context) for number in range(len(results))],
        methods_of(corpus, context),
        earlier,
        unchanged,
        index,
        "index" if can_grow(corpus) else f"{WORK}/index",
        f"{WORK}/documents" if corpus.shuffle_lines else "documents",
    )
