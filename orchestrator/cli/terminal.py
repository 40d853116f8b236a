"""Progress on standard error: a live bar on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console
from rich.table import Column

from orchestrator.cli.words import amount, duration, printable, size
from orchestrator.steps.progress import Progress
from orchestrator.store.filesystem import without_secrets

_SECONDS_BETWEEN_LINES = 10


class Lines(Progress):
    def __init__(self, console: Console) -> None:
        self.console = console
        self._title, self._total, self._unit = "", 0, ""
        self._first, self._stage = 0, ""
        self._started = self._shown = 0.0

    def begin(self, title: str, total: int | None = None, unit: str = "", done: int = 0) -> None:
        self._title, self._total, self._unit, self._first = title, total or 0, unit, done
        self._started = self._shown = time.monotonic()
        self._show_beginning()

    def update(self, done: int, detail: str = "") -> None:
        if not self._total:
            return
        rate = (done - self._first) / max(time.monotonic() - self._started, 1e-6)
        parts = [f"{done / self._total:.0%}"]
        if self._total == 1 and not done:  # A single task has no share that is done.
            parts = [f"{duration(time.monotonic() - self._started)} so far"]
        elif self._unit:
            counted = size(done) if self._unit == "bytes" else format(done, ",")
            parts = [f"{counted} of {amount(self._total, self._unit)}", *[f"{amount(rate, self._unit)}/s"] * bool(rate)]
        if rate:
            parts.append(f"{duration((self._total - done) / rate)} left")
        self._show_progress(done, ", ".join([*parts, detail] if detail else parts))

    def note(self, message: str) -> None:
        self.console.print(printable(without_secrets(message)))

    def stage_finished(self, stage: str, cached: bool, seconds: float) -> None:
        self.note(f"{stage}: {'already in the store' if cached else f'done in {duration(seconds)}'}")

    def _show_beginning(self) -> None:
        # A stage may have dozens of short phases. Those that last get their line from `_show_progress`.
        stage = self._title.partition(":")[0]
        if stage != self._stage or stage == self._title or not self._total:
            self._stage = stage
            self.note(self._title)

    def _show_progress(self, done: int, text: str) -> None:
        if time.monotonic() - self._shown >= _SECONDS_BETWEEN_LINES:
            self._shown = time.monotonic()
            self.note(f"{self._title}: {text}")


class Bar(Lines):
    def __init__(self, console: Console) -> None:
        super().__init__(console)
        self.display = bars.Progress(
            bars.SpinnerColumn(),
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(bar_width=12),
            bars.TextColumn("{task.fields[text]}", markup=False, table_column=Column(overflow="fold")),
            console=console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def stage_finished(self, stage: str, cached: bool, seconds: float) -> None:
        self._clear()
        super().stage_finished(stage, cached, seconds)

    def _show_beginning(self) -> None:
        self._clear()
        self.display.add_task(self._title, total=self._total if self._total > 1 else None, text="")

    def _show_progress(self, done: int, text: str) -> None:
        for task in self.display.task_ids:
            self.display.update(task, completed=done, text=text)

    def _clear(self) -> None:
        for task in self.display.task_ids:
            self.display.remove_task(task)


@contextmanager
def watching() -> Iterator[Progress]:
    # A descriptor of its own, which still reaches the user when the process's output goes to the log.
    with open(os.dup(sys.stderr.fileno()), "w", encoding=sys.stderr.encoding, errors="backslashreplace") as stream:
        live = stream.isatty() and os.environ.get("TERM") != "dumb"
        console = Console(file=stream, force_terminal=live, markup=False, highlight=False, emoji=False, soft_wrap=True)
        if not live:
            yield Lines(console)
            return
        bar = Bar(console)
        with bar.display:
            yield bar
