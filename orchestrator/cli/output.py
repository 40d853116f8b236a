"""The arguments that commands share, how they print, and the summary at the end of a run."""

from __future__ import annotations

import itertools
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from orchestrator.store.filesystem import redacted, without_secrets

if TYPE_CHECKING:
    from orchestrator.pipeline.planning import Plan


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} PB"


def amount(count: float, unit: str) -> str:
    if unit == "bytes":
        return size(count)
    return f"{count:,.0f} {unit}" if count >= 10 or count == int(count) else f"{count:.2g} {unit}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes:02d} min" if hours else f"{minutes} min {rest:02d} s" if minutes else f"{rest} s"


def printable(text: str) -> str:
    """Text from a web page must not be able to send the terminal commands."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


ConfigArgument = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file, a URL or a shipped config's name.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Sets a dotted key, such as train.steps=100.")
]
RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="The run's address: <store>/runs/<name>.")]
Until = Annotated[str | None, typer.Option(metavar="STAGE", help="Stop after this stage.")]
Restart = Annotated[
    bool, typer.Option("--restart", help="Give up an unfinished run's lock, and its training if need be.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON value, and nothing else, to standard output.")]


def table(rows: Sequence[Sequence[str]], indent: str = "", figures: bool = False) -> list[str]:
    """With `figures`, the columns after the first are right-aligned. A row may be short."""
    widths = [max(map(len, column)) for column in itertools.zip_longest(*rows, fillvalue="")]
    pad = str.rjust if figures else str.ljust
    return [indent + "  ".join([row[0].ljust(widths[0]), *map(pad, row[1:], widths[1:])]).rstrip() for row in rows]


def show(result: Any, text: str, as_json: bool) -> None:
    print(json.dumps(redacted(result), indent=1) if as_json else without_secrets(text))


def describe_corpus(corpus: dict[str, Any]) -> Iterator[str]:
    by_rule: Counter[str] = Counter()
    for reason, count in corpus["dropped"].items():
        by_rule[reason if reason.startswith("duplicate") else reason.partition(".")[0]] += count
    yield "\nCorpus"
    yield f"  {corpus['documents_in']:>12,}  documents read"
    yield from (f"  {-count:>12,}  {printable(rule)}" for rule, count in by_rule.items() if count)
    yield f"  {corpus['documents_out']:>12,}  kept"
    # Corpora that were stored without figures for their sources can still be summarised.
    if sources := corpus.get("sources"):
        header = ("source", "documents in", "out", "text in", "out", "kept")
        yield from ("", *table([header, *map(_row, sources)], "  ", figures=True))


def _row(source: dict[str, Any]) -> tuple[str, ...]:
    # Rounded down, so that 100% means that nothing was lost.
    kept = 1000 * source["bytes_out"] // max(source["bytes_in"], 1) / 10
    documents = (f"{source[key]:,}" for key in ("documents_in", "documents_out"))
    return printable(source["name"]), *documents, size(source["bytes_in"]), size(source["bytes_out"]), f"{kept:.1f}%"


def describe_scores(details: dict[str, Any], store: str) -> Iterator[str]:
    from orchestrator.export.model_card import against_bm25, describe_rates

    model, baseline, difference = details["model"], details["baseline"], details["difference"]
    rows = [["", "", "model", "baseline", "difference (95% interval)"]] if baseline else []
    for task, entry in model["tasks"].items():
        for number, (name, value) in enumerate(entry["metrics"].items()):
            row = ["" if number else task, name + " *" * (name in entry["counted"]), _with_interval(value)]
            if baseline and name in (changes := difference["tasks"][task]["metrics"]):
                row += [_with_interval(baseline["tasks"][task]["metrics"][name]), _figure(changes[name], "+")]
                row[-1] += _ends(difference["tasks"][task].get("intervals", {}).get(name))
            rows.append(row)
    if model["average"] is not None:
        rows.append(["average", "of *", _figure(model["average"])])
        if baseline and difference["average"] is not None:
            rows[-1] += [_figure(baseline["average"]), _figure(difference["average"], "+")]
    yield from ("\nScores", *table(rows, "  "))
    yield from (f"  {remark}" for remark in against_bm25(details))
    tasks = {task: entry for task, entry in model["tasks"].items() if "kind" in entry}
    for task, entry in tasks.items():
        if rates := entry.get("learning_rates"):
            yield f"  {task}: {describe_rates(rates)}"
        if entry["cut"]:
            yield f"  {task}: {entry['cut']:,} of {entry['examples']:,} test examples were cut to fit `max_length`"
        if constant := entry.get("constant_trials"):
            seeds = f", with {constant} of {len(entry['trials'])} seeds" * (len(entry["trials"]) > 1)
            yield f"  {task}: the model gave one and the same answer throughout{seeds}, so it has not learnt the task"
    if tuned := {task: entry["fine_tuned"] for task, entry in tasks.items() if entry["fine_tuned"]}:
        yield "\nFine-tuned models"
        for task, path in tuned.items():
            limit = " (transformers has no class for its head: use `predict`)" * (tasks[task].get("checked") == "ids")
            yield f"  {task}: {store.rstrip('/')}/{path}{limit}"


def _figure(value: float, sign: str = "") -> str:
    return format(value, f"{sign}.4f" if abs(value) < 10 else f"{sign}.2f" if abs(value) < 1e6 else f"{sign}.3g")


def _ends(interval: list[float] | None) -> str:
    return f" ({_figure(interval[0], '+')} to {_figure(interval[1], '+')})" if interval else ""


def _with_interval(value: dict[str, Any]) -> str:
    margin = f" ± {_figure(value['interval'][1] - value['mean'])}" if value["interval"] else ""
    return _figure(value["mean"]) + margin


_TITLES = {"train": "Checkpoints", "export": "Model", "evaluate": "Scores and predictions", "report": "Report"}
_PAGES = {"train": "/checkpoints", "report": "/report.html"}


def summarise(plan: Plan) -> str:
    results = {stage: planned.result for stage, planned in plan.stages.items() if planned.result}
    lines = [
        line
        for stage, describe in {"corpus": describe_corpus, "train": _training, "report": _examples}.items()
        if stage in results
        for line in describe(results[stage].summary)
    ]
    if "evaluate" in results:
        lines += describe_scores(results["evaluate"].summary, plan.config.store)
    shown = [stage for stage in results if stage in _TITLES] or list(results)[-1:]
    places = [
        f"{_TITLES.get(stage, stage.capitalize())}: {results[stage].url}{_PAGES.get(stage, '')}" for stage in shown
    ]
    return "\n".join([*lines, "", *places])


def _training(train: dict[str, Any]) -> Iterator[str]:
    from orchestrator.export.run_facts import warnings_of

    yield "\nTraining"
    yield f"  {train['parameters']:,} parameters, {train['steps']:,} steps, {train['tokens']:,} tokens"
    yield f"  {train['workers']} × {train['device']}, ZeRO {train['zero_stage']}, {train['precision']}"
    if train["non_finite_steps"]:
        yield f"  {train['non_finite_steps']} steps were skipped, because their loss or gradient was not finite"
    if train["validation_loss"] is not None:
        # An objective that does not predict the text's own pieces has no unigram to compare with.
        unigram = "" if train["unigram_loss"] is None else f", against a unigram loss of {train['unigram_loss']:.2f}"
        yield f"  on held-out text: validation loss {train['validation_loss']:.2f}{unigram}"
    yield from (f"  Warning: {warning}." for warning in warnings_of(train))


def _examples(report: dict[str, Any]) -> Iterator[str]:
    if examples := report.get("examples", ()):
        yield "\nThe model's guesses"
    for example in examples:
        yield printable(f"  {example['text']}")
        yield printable(f"    → {', '.join(map(repr, example['guesses']))}  (the text has {example['answer']!r})")
