"""`orchestrator explain`: why each document of a file is kept or dropped."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.options import ConfigArgument, Json, Overrides, show

if TYPE_CHECKING:
    from orchestrator.config.schema import Config
    from orchestrator.corpus.explanation import Fate
    from orchestrator.store.folder import StoredFile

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
    from orchestrator.errors import InputError
    from orchestrator.store.filesystem import absolute

    settings = load(config, overrides)
    from orchestrator.corpus import explanation

    try:
        fates = explanation.explain(settings, absolute(file), _classifiers(settings), limit)
    except InputError as error:
        raise InputError(settings.blame(error.key, str(error))) if error.key else error from None
    dropped = Counter(fate.rule for fate in fates if not fate.kept)
    kept = len(fates) - dropped.total()
    counts = {"documents_in": len(fates), "documents_out": kept, "dropped": dict(dropped.most_common())}
    several_files = len({fate.file for fate in fates}) > 1
    lines = [_describe(fate, several_files) for fate in fates]
    lines.append(f"\nKept {kept:,} of {len(fates):,} documents.")
    lines += [f"{count:>8,}  {rule}" for rule, count in dropped.most_common()]
    show(counts | {"documents": [asdict(fate) for fate in fates]}, "\n".join(lines), as_json)


def _classifiers(config: Config) -> dict[str, StoredFile]:
    """A classifier is trained on the whole corpus, so it has to come from the finished stage."""
    from orchestrator.corpus.steps import check
    from orchestrator.errors import InputError
    from orchestrator.pipeline.planning import make_plan

    if config.corpus is None:
        raise InputError("is missing, so there are no filters to explain", "corpus")
    check(config)
    keys = [key for name, _, key in config.corpus.all_filters() if name == "quality_classifier"]
    if not keys:
        return {}
    result = make_plan(config, "corpus").steps["corpus"].result
    if result is None:
        raise InputError("is trained while the corpus is built: first use `run --until corpus`", keys[0])
    return {name: file for name, file in result.files.items() if name.startswith("classifiers/")}


def _describe(fate: Fate, with_file: bool) -> str:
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
