"""Adds up what the tasks report, and speaks up when little or nothing is left."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from orchestrator.config.corpus import CorpusConfig
from orchestrator.config.filters import single_filters
from orchestrator.corpus.steps import source_names
from orchestrator.errors import InputError
from orchestrator.steps.job import Done, Job

_SUSPICIOUS_SHARE = 0.9


def statistics(job: Job, corpus: CorpusConfig, history: list[Done], final: list[Done]) -> dict[str, Any]:
    extractions = [result.summary for result in job.needs.values()]
    stages = list(_keys_of_stages(corpus))
    dropped = _sum([*extractions, *(task.value for task in history)], "dropped")
    # The sort is stable, so within a filter the rule that dropped most comes first.
    order = sorted(dropped, key=lambda reason: stages.index(stage) if (stage := _stage(reason)) in stages else -1)
    return {
        "documents_in": sum(summary["documents_in"] for summary in extractions),
        "documents_out": sum(task.value["documents"] for task in final),
        "dropped": {reason: dropped[reason] for reason in order},
        "edited": _sum((task.value for task in history), "edited"),
        "languages": _sum((task.value for task in final), "languages"),
        "bytes_out": sum(task.value["bytes"] for task in final),
        "lines_shuffled": corpus.shuffle_lines,
    }


def check(job: Job, corpus: CorpusConfig, stats: dict[str, Any], surviving_sources: set[int]) -> None:
    keys = _keys_of_stages(corpus)
    dropped = Counter({reason: count for reason, count in stats["dropped"].items() if _stage(reason) in keys})
    advice = "`orchestrator explain CONFIG FILE` shows the values and thresholds"
    if not stats["documents_out"]:
        reason, most = (dropped or Counter(stats["dropped"])).most_common(1)[0]
        message = f"none of the {stats['documents_in']:,} documents is left: {reason} dropped most ({most:,}). {advice}"
        raise InputError(message, "corpus.languages" if _is_foreign(reason) else keys.get(_stage(reason)))
    # Most of a crawl is in other languages, so that is no cause for alarm.
    judged = Counter({reason: count for reason, count in dropped.items() if not _is_foreign(reason)})
    if (share := judged.total() / (judged.total() + stats["documents_out"])) > _SUSPICIOUS_SHARE:
        job.progress.note(
            f"Cleaning dropped {share:.0%} of the documents, most as {judged.most_common(1)[0][0]}. {advice}"
        )
    for index, name in enumerate(source_names(corpus)):
        if index not in surviving_sources:
            job.progress.note(f"No document of {name} is left after cleaning. {advice}")


def _keys_of_stages(corpus: CorpusConfig) -> dict[str, str]:
    """The config key behind each stage of the funnel, in order."""
    keys = {name: key for name, _, key in single_filters(corpus.filters)}
    keys |= {f"duplicate.{entry.name}": f"corpus.dedup.{index}" for index, entry in enumerate(corpus.dedup)}
    return keys | {"contaminated": "corpus.decontaminate"}


def _stage(reason: str) -> str:
    return reason if reason.startswith("duplicate.") else reason.split(".")[0]


def _is_foreign(reason: str) -> bool:
    return reason.endswith(".other") and "language" in reason


def _sum(reports: Iterable[dict[str, Any]], key: str) -> dict[str, int]:
    total: Counter[str] = Counter()
    for report in reports:
        total.update(report[key])
    return {name: count for name, count in total.most_common() if count}
