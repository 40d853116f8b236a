"""What `plan` says of a run, and what `submit` checks: its stages, its size, its cost, and whether it can work."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrator.config.schema import Config, train_settings
from orchestrator.config.validation import missing_files
from orchestrator.corpus.sources.path import PathSource
from orchestrator.errors import InputError
from orchestrator.pipeline.planning import Plan, blaming, make_plan, remarks_on
from orchestrator.steps.step import Lock
from orchestrator.store.filesystem import is_local
from orchestrator.store.inputs import local_size
from orchestrator.training.epochs import too_many_epochs
from orchestrator.training.hardware import Hardware
from orchestrator.training.steps import as_of_version


def forecast(
    config: Config, until: str | None = None, cluster: Hardware | None = None, measure: bool = False
) -> dict[str, Any]:
    """Without a `cluster` it is for this machine, and nothing is a problem: the run may be meant for another."""
    plan = make_plan(config, until)
    stages = {
        stage: {"cached": planned.result is not None, "url": planned.url, "reason": _reason(plan, stage)}
        for stage, planned in plan.stages.items()
    }
    result: dict[str, Any] = {"run": config.run_url, "parameters": None, "stages": stages}
    result |= {"warnings": [], "problems": []}
    lacking = [f"{key} {message}" for key, message, _ in missing_files(config)]
    with blaming(config):
        for planned in () if lacking else plan.missing:
            planned.step.check()
        if "train" in plan.steps:
            result |= forecast_training(config, plan, cluster, measure=measure)
        elif config.train or "model" in config.model_fields_set:
            from orchestrator.training.sizing import size_up

            result |= size_up(config, {name: planned.result for name, planned in plan.steps.items()})
    if not cluster:
        result["warnings"], result["problems"] = result["problems"] + result["warnings"], []
    result["warnings"] += [*lacking, *remarks_on(plan), *(note for one in plan.missing for note in one.step.notes)]
    if warning := plan.abandoned_work():
        result["warnings"].append(warning)
    return result


def check_room(workers: int, cluster: Hardware | None) -> None:
    if cluster and cluster.devices and workers > cluster.devices:
        raise InputError(
            f"asks for {workers:,} workers, but the profile has room for {cluster.devices}", "train.workers"
        )


def forecast_training(
    config: Config,
    plan: Plan | None,
    cluster: Hardware | None,
    parent: str | None = None,
    measure: bool = False,
) -> dict[str, Any]:
    """Without a `plan` it is as for an empty store, and `parent` is the checkpoint to continue from."""
    from orchestrator.training.cost import cost_of
    from orchestrator.training.sizing import Sizing

    train, finished, done = train_settings(config), {}, 0
    if plan:
        planned, finished = plan.steps["train"], {name: planned.result for name, planned in plan.steps.items()}
        config, parent = (
            as_of_version(config, planned.record["version"]),
            planned.inputs[-1].url if planned.inputs else None,
        )
        done = plan.unfinished_training(plan.lock(unfinished=True)) or 0
    trains = not plan or plan.trains
    check_room(train.workers.min if train.workers and trains else 1, cluster)
    sizing = Sizing(config, finished, parent, cluster)
    result = sizing.report()
    if not trains:  # It is finished, or lies beyond `--until`.
        return result | {"warnings": result["problems"] + result["warnings"], "problems": []}
    if not done:
        sizing.check_parent()
    cost = cost_of(sizing, done, measure)
    warnings = [*result["warnings"], *cost["warnings"], *_full_disk(config, cost["storage"], done)]
    if not finished.get("tokens"):  # Or else it is among the plan's remarks.
        warnings += too_many_epochs(train, _most_tokens(config, plan), is_bound=True)
    if plan and _trains_another_tokenizer(plan):
        warnings.append(
            "this run trains a new tokenizer, and train.continue_from needs its own: name it in tokenizer.from"
        )
    return result | cost | {"warnings": warnings, "problems": result["problems"] + cost["problems"]}


def _trains_another_tokenizer(plan: Plan) -> bool:
    parent, ours = train_settings(plan.config).continue_from, plan.steps["tokenizer"]
    if not parent or ours.result or ours.step.settings.get("tokenizer.pretrained"):
        return False
    return Lock.read(parent.url_in(plan.config.store)).steps["tokenizer"]["fingerprint"] != ours.fingerprint


# Text has two bytes or more to a token, and compression makes it up to about six times smaller.
_MOST_TOKENS_IN_A_BYTE_OF_TEXT, _MOST_TOKENS_IN_A_BYTE_OF_FILE = 0.5, 2


def _most_tokens(config: Config, plan: Plan | None) -> int | None:
    """For a corpus that is not encoded yet. Only files of known size tell."""
    if not config.objective.reads_corpus:
        return None
    if plan and (corpus := plan.steps["corpus"].result):
        return int(corpus.summary.get("bytes_out", 0) * _MOST_TOKENS_IN_A_BYTE_OF_TEXT)
    sizes = []
    for index, source in enumerate(config.corpus.sources if config.corpus and not config.corpus.from_ else ()):
        size = 0
        if isinstance(source, PathSource) and is_local(source.path):
            size = local_size(source.path, [config.store])
        elif isinstance(source, PathSource) and plan:
            size = sum(file.size for file in plan.steps[f"extract-{index}"].inputs)
        limit = (source.max_bytes or 0) * _MOST_TOKENS_IN_A_BYTE_OF_TEXT
        sizes.append(min(filter(None, (size * source.sample * _MOST_TOKENS_IN_A_BYTE_OF_FILE, limit)), default=0))
    return int(sum(sizes)) if all(sizes) else None


def _full_disk(config: Config, storage: dict[str, int] | None, done: int) -> Iterator[str]:
    if storage and is_local(config.store) and not done:
        store = Path(config.store)
        free = shutil.disk_usage(next(folder for folder in (store, *store.parents) if folder.exists())).free
        if (needed := storage["checkpoints"] + storage["export"]) > free:
            yield f"checkpoints and export take up to {needed / 1e9:,.1f} GB, and {store} has {free / 1e9:,.1f} free"


def _reason(plan: Plan, stage: str) -> str | None:
    if plan.steps[stage].result:
        return None
    if stage == "train" and (step := plan.unfinished_training(plan.lock(unfinished=True))):
        return f"it resumes from step {step}"
    reason = "; ".join(plan.causes(stage)) or "it is not in the store yet"
    if plan.steps[stage].extended and plan.steps[stage].step.grows:
        return f"{reason}. It grows from this run's earlier {stage}, whose work and profiles are kept"
    if extended := plan.steps[stage].extended:
        return f"{reason}. It goes on from step {extended.partition('/')[2]}, where the shorter run's decay began"
    return reason
