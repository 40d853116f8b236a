"""Holds runs against a cluster's profile, for `plan --cluster`, `submit` and `--dry-run`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from orchestrator.checkpoints.catalog import list_steps
from orchestrator.config.corpus import source_kind
from orchestrator.config.schema import Config
from orchestrator.config.section import is_hub_name
from orchestrator.errors import InputError
from orchestrator.launch.launcher import Launcher
from orchestrator.pipeline.forecast import check_room, forecast_training
from orchestrator.pipeline.graph import steps_of
from orchestrator.pipeline.planning import Plan, blaming, remarks_on_epochs
from orchestrator.pretrained import KIND as PRETRAINED
from orchestrator.steps.job import Progress
from orchestrator.steps.step import Lock, StoredRun
from orchestrator.store.filesystem import is_local, scheme_of


def is_within(place: str, folders: Sequence[str]) -> bool:
    return any(f"{place}/".startswith(f"{folder.rstrip('/')}/") for folder in folders)


def is_out_of_sight(config: Config, profile: Launcher) -> bool:
    """Then only the cluster can tell which steps are in the store."""
    return any(is_within(place, profile.cluster_only) for place in config.places().values())


def is_on_disk(config: Config) -> bool:
    """Whether it can be planned without the network."""
    kinds = {
        source_kind(source.model_dump(exclude_unset=True)) for source in (config.corpus and config.corpus.sources) or ()
    }
    return (
        kinds <= {"path", "docstrings"}
        and all(scheme_of(place) in ("file", "demo") for place in (config.store, *config.places().values()))
        and all(_is_local_model(step.argument[0]) for step in steps_of(config) if step.kind == PRETRAINED)
    )


def _is_local_model(source: str) -> bool:
    return is_local(source) and not is_hub_name(source)


def review(run: Plan | Config, profile: Launcher, offline: bool = False, measure: bool = False) -> dict[str, Any]:
    """The forecast of a run's training. For a mere config it is as for an empty store."""
    if isinstance(run, Plan):
        if "train" not in run.steps or not run.trains:
            return {"warnings": [], "problems": []}
        with blaming(run.config):
            result = forecast_training(run.config, run, profile.hardware, measure=measure)
        return result | {"warnings": result["warnings"] + remarks_on_epochs(run)}

    def is_readable(source: str) -> bool:
        return not is_within(source, profile.cluster_only) and (_is_local_model(source) or not offline)

    steps = {step.name: step for step in steps_of(run)}
    if not run.train or "train" not in steps:
        return {"warnings": [], "problems": []}
    models = [step.argument[0] for step in steps.values() if step.kind == PRETRAINED and step.stage == "tokenizer"]
    parent = run.train.continue_from and run.train.continue_from.url_in(run.store)
    if parent and is_readable(run.store) and _has_checkpoint(run):
        parent = None  # It resumes from its own, whatever has become of that run.
    with blaming(run):
        check_room(steps["train"].ranks, profile.hardware)
        if unread := next((source for source in models if not is_readable(source)), None):
            return {"warnings": [f"memory and time are not checked, since {unread} is not read"], "problems": []}
        found = steps["train"].find_inputs() if parent and is_readable(parent) else []
        result = forecast_training(run, None, profile.hardware, found[0].url if found else None, measure)
    unchecked = [f"train.continue_from is not checked, since {parent} is not read"] if parent and not found else []
    return result | {"warnings": result["warnings"] + unchecked}


def _has_checkpoint(config: Config) -> bool:
    return "train" in Lock.read(config.run_url).steps and bool(list_steps(StoredRun.open(config.run_url).training))


def refuse_what_cannot_work(
    runs: Iterable[Plan | Config], profile: Launcher, progress: Progress, offline: bool = False
) -> None:
    result = total([review(run, profile, offline) for run in runs])
    for warning in result["warnings"]:
        progress.note(f"warning: {warning}")
    if result["problems"]:
        raise InputError("\n".join(result["problems"]))


def total(results: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Of a study's arms. Each says a thing once."""
    summed: dict[str, Any] = {
        key: list(dict.fromkeys(line for result in results for line in result.get(key, ())))
        for key in ("warnings", "problems", "assumed")
    }
    for key in ("gpu_hours", "cpu_hours"):
        ranges = [result[key] for result in results if "memory" in result]
        is_known = ranges and all(ranges)
        summed[key] = {end: sum(one[end] for one in ranges) for end in ("low", "high")} if is_known else None
    return summed
