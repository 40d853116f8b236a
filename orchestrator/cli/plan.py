"""`orchestrator plan`, `explain` and `recipes`: what a config would do, without running it."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

import orchestrator
from orchestrator.cli.output import ConfigArgument, Json, Overrides, Until, duration, printable, show, size, table
from orchestrator.errors import InputError
from orchestrator.store.filesystem import absolute
from orchestrator.store.folder import StoredFile

if TYPE_CHECKING:
    from orchestrator.config.schema import Config
    from orchestrator.corpus.explain import DocumentOutcome
    from orchestrator.launch.launcher import Launcher
    from orchestrator.studies.design import Study


Cluster = Annotated[str | None, typer.Option(metavar="PROFILE", help="Plans for that cluster, and not this machine.")]


def plan(
    config: ConfigArgument,
    overrides: Overrides = None,
    until: Until = None,
    cluster: Cluster = None,
    as_json: Json = False,
) -> None:
    """Check a config or a study, and say what would run, why, and what it costs."""
    from orchestrator.launch.launcher import load_profile
    from orchestrator.studies.design import is_study, load_study

    profile = load_profile(cluster) if cluster else None
    if is_study(config):
        if until:
            raise InputError("--until is for a config: a study needs every stage")
        result = _forecast_study(load_study(config, overrides), profile)
        show(result, "\n".join(map(printable, _describe_study(result))), as_json)
    else:
        loaded = orchestrator.load(config, overrides)
        result = _forecast(loaded, until, profile) | {
            "auto": {key: one._asdict() for key, one in loaded.automatic.items()}
        }
        show(result, "\n".join(_describe(result)), as_json)
    if result.get("problems"):
        raise InputError("\n".join(result["problems"]))


def _forecast(config: Config, until: str | None, profile: Launcher | None) -> dict[str, Any]:
    from orchestrator.launch import review, submit
    from orchestrator.pipeline.forecast import forecast

    if profile:
        submit.render(submit.RunSubmission(config, until, restart=False), profile)
    if profile and review.is_out_of_sight(config, profile):
        return {"run": config.run_url, "parameters": None, "stages": {}} | review.review(config, profile, measure=True)
    return forecast(config, until, profile.hardware if profile else None, measure=True)


def _forecast_study(study: Study, profile: Launcher | None) -> dict[str, Any]:
    from orchestrator.launch import review, submit
    from orchestrator.studies.sweep import forecast_study

    result = forecast_study(study, sizes_warn=not profile)
    if not profile:
        return result
    submit.render(work := submit.StudySubmission(study, None, restart=False), profile)
    total = review.total([review.review(plan, profile) for plan in work.plans])
    return result | total | {"warnings": result["warnings"] + total["warnings"]}


def _describe_study(result: dict[str, Any]) -> Iterator[str]:
    yield from (f"Study: {result['study']}", "")
    for stage, entry in result["stages"].items():
        yield f"  {stage:<10} {'cached' if entry['cached'] else str(entry['to_build']) + ' to build'}"
    yield ""
    names = [run["run"].rpartition("/")[2] for run in result["runs"]]
    for name, run in zip(names, result["runs"], strict=True):
        budget = f", {run['tokens']:,} tokens, {run['flops']:.2e} FLOPs" if run["tokens"] else ""
        state = "cached  " if run["cached"] else "will run"
        yield f"  {name:<{max(map(len, names))}}  {state}  {run['parameters']:,} parameters{budget}"
    yield from ("", f"Compared on: {result['metric'] or 'task scores'}")
    yield from _describe_cost(result)
    yield from (f"Warning: {warning}" for warning in result["warnings"])


def _describe(result: dict[str, Any]) -> Iterator[str]:
    yield f"Run: {result['run']}\n"
    for stage, entry in result["stages"].items():
        yield printable(f"  {stage:<10} {'cached' if entry['cached'] else 'will run: ' + entry['reason']}")
    if result["auto"]:
        yield "\nChosen for `auto`"
        yield from table([[f"  {key}", str(one["value"]), one["reason"]] for key, one in result["auto"].items()])
    if result["parameters"]:
        yield f"\nModel: {result['parameters']:,} parameters"
    if "memory" in result:
        if result["tokens"]:
            yield f"Training: {result['steps']:,} steps, {result['tokens']:,} tokens, {result['flops']:.2e} FLOPs"
        else:
            yield "Training: the budget is in epochs, so its size is known once the tokens stage has run"
        if result["corpus_tokens"]:
            yield f"Epochs: {_figure(result['epochs'])}, over a corpus of {result['corpus_tokens']:,} tokens"
        elif result["tokens"]:
            yield "Epochs: known once the tokens stage has run"
        host = size(result["checkpoint_host_bytes"])
        yield f"Checkpoint: {size(result['checkpoint_bytes'])}; each worker keeps {host} of host memory for saving"
        available = size(result["device_memory_bytes"])
        nodes = f" on {result['nodes']:,} nodes" * (result["nodes"] > 1)
        workers = f"{result['workers']:,} × {result['gpu_model'] or result['device']} with {available}{nodes}"
        yield f"\nMemory per worker ({workers}, {result['precision']})"
        for stage, entry in result["memory"].items():
            marks = ["fits" if entry["fits"] else "does not fit"] + ["chosen"] * (int(stage) == result["zero_stage"])
            yield f"  ZeRO {stage}  {size(entry['bytes']):>8}  {', '.join(marks)}"
        recomputed = ", with activation checkpointing" * result["activation_checkpointing"]
        yield f"  Micro-batch: {result['micro_batch_size']:,} sequences{recomputed}"
    if cost := list(_describe_cost(result)):
        yield from ("\nCost of what is left of training", *(f"  {line}" for line in cost))
    yield from (f"\nWarning: {warning}" for warning in result["warnings"])


def _describe_cost(result: dict[str, Any]) -> Iterator[str]:
    ranges: dict[str, tuple[str, Callable[[float], str]]] = {
        "seconds": ("Wall time", _span),
        "gpu_hours": ("GPU hours", _figure),
        "cpu_hours": ("CPU hours", _figure),
        "requeues": ("Requeues", "{:,}".format),
    }
    for key, (label, spell) in ranges.items():
        if ends := result.get(key):
            yield f"{label}: {' to '.join(dict.fromkeys(map(spell, ends.values())))}"
    if stored := result.get("storage"):
        tokens = f", {size(stored['tokens'])} for tokens" if stored["tokens"] else ""
        checkpoints = f"up to {size(stored['checkpoints'])} for {stored['most_checkpoints']:,} checkpoints"
        yield f"Storage: {checkpoints}, {size(stored['export'])} for the export{tokens}"
    if result.get("assumed"):
        yield f"Assumed: {'; '.join(result['assumed'])}"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def _span(seconds: float) -> str:
    return f"{_figure(seconds / 86400)} days" if seconds >= 2 * 86400 else duration(seconds)


_SHOWN_CHANGES = 8


def explain(
    config: ConfigArgument,
    file: Annotated[str, typer.Argument(metavar="FILE", help="Documents, in any format that a source may have.")],
    overrides: Overrides = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Read only this many documents.")] = None,
    as_json: Json = False,
) -> None:
    """Show which rule drops each document of a file, with the value and the threshold, and what is edited."""
    from orchestrator.config.loading import load

    settings = load(config, overrides)
    from orchestrator.corpus import explain

    try:
        fates = explain.explain(settings, absolute(file), _learnt(settings), limit)
    except InputError as error:
        raise InputError(settings.blame(error.key, str(error))) if error.key else error from None
    dropped = Counter(fate.rule for fate in fates if not fate.kept)
    kept = len(fates) - dropped.total()
    counts = {"documents_in": len(fates), "documents_out": kept, "dropped": dict(dropped.most_common())}
    several_files = len({fate.file for fate in fates}) > 1
    lines = [_describe_document(fate, several_files) for fate in fates]
    lines.append(f"\nKept {kept:,} of {len(fates):,} documents.")
    lines += [f"{count:>8,}  {rule}" for rule, count in dropped.most_common()]
    show(counts | {"documents": [asdict(fate) for fate in fates]}, "\n".join(lines), as_json)


def _learnt(config: Config) -> dict[str, StoredFile]:
    """Detectors, profiles and classifiers are learnt from the whole corpus, so they come from the finished stage."""
    from orchestrator.corpus.learning import learnt_files
    from orchestrator.corpus.steps import check
    from orchestrator.steps.step import Lock, StoredRun, store_of

    if config.corpus is None:
        raise InputError("is missing, so there are no filters to explain", "corpus")
    check(config)
    keys = [key for name, _, key in config.corpus.all_filters() if name == "quality_classifier"]
    if keys := keys + ["corpus.language_samples"] * bool(config.corpus.language_samples):
        from orchestrator.pipeline.planning import make_plan

        if not (result := make_plan(config, "corpus").steps["corpus"].result):
            raise InputError("is trained while the corpus is built: first use `run --until corpus`", keys[0])
    else:  # The last run's profiles serve while a threshold is being tried.
        result = StoredRun(store_of(config.run_url), config.run_url, Lock.read(config.run_url)).result("corpus")
    return learnt_files(result) if result and (keys or config.corpus.profiles != "built_in") else {}


def _describe_document(fate: DocumentOutcome, with_file: bool) -> str:
    verdict = "kept" if fate.kept else f"dropped by {fate.rule}"
    if fate.value is not None:
        verdict += f": {_show(fate.value)}"
    if fate.threshold is not None:
        verdict += f" ({'wanted' if isinstance(fate.threshold, str) else 'threshold'} {_show(fate.threshold)})"
    if fate.kept and fate.edited_by:
        verdict += f", edited by {', '.join(fate.edited_by)}"
    heading = f"{fate.file}, {fate.place}" if with_file else fate.place
    about = f"\n    [{fate.language} {fate.language_score:.2f}] {_show(fate.url or fate.start)}" if fate.start else ""
    shown = fate.changes[:_SHOWN_CHANGES]
    edits = [f"\n    {change.by}: {change.before!r:.100} → {change.after!r:.100}" for change in shown]
    if more := len(fate.changes) - len(shown):
        edits.append(f"\n    and {more:,} more, which --json lists")
    return f"{heading}: {verdict}{about}{''.join(edits)}"


def _show(value: float | str) -> str:
    if isinstance(value, str):  # Text from the web must not steer the terminal.
        return "".join(character if character.isprintable() else " " for character in value[:100])
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def reference(
    config: Annotated[
        str | None, typer.Argument(metavar="[CONFIG]", help="Includes the plugins that it names.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Print every config key and component as Markdown, or with --json the JSON Schema for editors."""
    from orchestrator.config import reference

    if config:
        orchestrator.load(config)
    print(
        json.dumps(reference.json_schema(), ensure_ascii=False, separators=(",", ":"))
        if as_json
        else reference.reference()
    )


Names = Annotated[
    list[str] | None, typer.Argument(metavar="[NAME [NAME]]", help="Recipes, or config files of your own.")
]


def recipes(names: Names = None, as_json: Json = False) -> None:
    """List the recipes' choices. With one name, show that recipe; with two, where they differ."""
    from orchestrator.config import loading as shipped
    from orchestrator.config.loading import load

    if not names:
        rows = [{"name": name, **_summary(config)} for name, config in shipped.recipes().items()]
        show(rows, _table([list(rows[0]), *(list(row.values()) for row in rows)]), as_json)
    elif len(names) == 1:
        config = load(names[0])
        about, choices = config.published.model_dump() if config.published else {}, shipped.choices_of(config)
        notes = [f"{key}: {line}" for key, value in about.items() for line in _lines(value)]
        settings = _table([[key, value] for key, value in choices.items() if value not in (None, [], {})])
        show({"published": about, "choices": choices}, "\n".join([*map(printable, notes), "", settings]), as_json)
    elif len(names) == 2:
        found = shipped.differences(*map(load, names))
        text = _table([["", *names], *([key, *values] for key, values in found.items())])
        result = {key: dict(zip(names, values, strict=True)) for key, values in found.items()}
        show(result, text if found else "They make the same choices.", as_json)
    else:
        raise InputError(f"recipes compares two names, and was given {len(names)}")


def _summary(config: Config) -> dict[str, str]:
    model, tokenizer, objective = config.model, config.tokenizer, config.objective
    kind = config.objective_kind or "mlm"
    return {
        "language": ",".join(config.corpus.languages if config.corpus else []) or "any",
        "model": model.pretrained or f"{model.architecture} {model.size}",
        "tokenizer": f"{tokenizer.kind} {tokenizer.vocab_size}{' uncased' * tokenizer.lowercase}" if tokenizer else "-",
        "objective": kind,
        "masking": "{masking} {unit}".format(**objective.model_dump()) if config.objective.masks_tokens else "-",
        "sentence_task": getattr(objective, "sentence_task", "none") if config.objective.masks_tokens else "-",
        "input_format": objective.format,
    }


def _lines(value: Any) -> list[str]:
    if isinstance(value, dict):
        return [", ".join(f"{name} {score:g}" for name, score in value.items())] if value else []
    return value if isinstance(value, list) else [f"{value:,}" if isinstance(value, int) else value] if value else []


def _table(rows: Sequence[Sequence[Any]]) -> str:
    cells = [[printable(cell if isinstance(cell, str) else _spell(cell)) for cell in row] for row in rows]
    return "\n".join(table(cells))


def _spell(value: Any) -> str:
    return "-" if value is None else json.dumps(value, ensure_ascii=False).replace('"', "")
