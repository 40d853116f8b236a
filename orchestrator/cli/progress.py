"""Shows a run's progress in the terminal, and copies it and all that the engines print to the run's log."""

from __future__ import annotations

import logging
import os
import re
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from typing import IO, TYPE_CHECKING, Any

from rich import progress as bars
from rich.console import Console
from rich.table import Column

from orchestrator.cli.output import amount, duration, printable, size
from orchestrator.errors import InputError, OrchestratorError, StoppedError
from orchestrator.launch.status import LOGS, Heartbeat
from orchestrator.steps.job import Progress
from orchestrator.store.filesystem import is_local, retry_for, without_secrets
from orchestrator.store.folder import Folder

if TYPE_CHECKING:
    from orchestrator.pipeline.running import Run
    from orchestrator.studies.sweep import Sweep


_SECONDS_BETWEEN_LINES = 10


class LineProgress(Progress):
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


class BarProgress(LineProgress):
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
def terminal_progress() -> Iterator[Progress]:
    # A descriptor of its own, which still reaches the user when the process's output goes to the log.
    with open(os.dup(sys.stderr.fileno()), "w", encoding=sys.stderr.encoding, errors="backslashreplace") as stream:
        live = stream.isatty() and os.environ.get("TERM") != "dumb"
        console = Console(file=stream, force_terminal=live, markup=False, highlight=False, emoji=False, soft_wrap=True)
        if not live:
            yield LineProgress(console)
            return
        bar = BarProgress(console)
        with bar.display:
            yield bar


_PLAIN: dict[str, Any] = {"color_system": None, "markup": False, "emoji": False, "soft_wrap": True}
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_SECONDS_BETWEEN_COPIES = {True: 2, False: 5}


class ProgressGroup(Progress):
    """Forwards progress to several receivers."""

    def __init__(self, *receivers: Progress) -> None:
        self.receivers = list(receivers)

    def begin(self, title: str, total: int | None = None, unit: str = "", done: int = 0) -> None:
        for receiver in self.receivers:
            receiver.begin(title, total, unit, done)

    def update(self, done: int, detail: str = "") -> None:
        for receiver in self.receivers:
            receiver.update(done, detail)

    def note(self, message: str) -> None:
        for receiver in self.receivers:
            receiver.note(message)

    def stage_finished(self, stage: str, cached: bool, seconds: float) -> None:
        for receiver in self.receivers:
            receiver.stage_finished(stage, cached, seconds)


@contextmanager
def output_to_log(run: Folder, progress: ProgressGroup) -> Iterator[None]:
    name = f"{LOGS}/{datetime.now(UTC):%Y%m%d-%H%M%S}.log"
    finished = threading.Event()
    with tempfile.TemporaryFile("a+b") as spool:
        copied = -1

        def copy(whole: bool = False) -> None:
            nonlocal copied
            size = os.fstat(spool.fileno()).st_size
            # A log that cannot be stored must not end the run.
            with retry_for(0), suppress(OSError, OrchestratorError):
                if size != copied or whole:
                    text = os.pread(spool.fileno(), size, 0).decode(errors="replace")
                    # Whole lines only: half a secret would not be known, and a reader would lose its place.
                    text = text if whole else text[: text.rfind("\n") + 1]
                    Folder(run.url).write(name, without_secrets(_COLOUR.sub("", text)).encode())
                    copied = size

        def keep_copying() -> None:
            while not finished.wait(_SECONDS_BETWEEN_COPIES[is_local(run.url)] + copied / 1e5):
                copy()

        copier = threading.Thread(target=keep_copying, name="log", daemon=True)
        copier.start()
        try:
            with redirected(spool):
                progress.receivers.append(LineProgress(Console(file=sys.stderr, **_PLAIN)))
                try:
                    yield
                finally:
                    progress.receivers.pop()
        except (InputError, StoppedError):
            raise
        except Exception:
            progress.note(f"the log is {run.url_of(name)}")
            raise
        finally:
            finished.set()
            copier.join()
            copy(whole=True)


@contextmanager
def redirected(log: IO[bytes]) -> Iterator[None]:
    """By file descriptor, since native code and child processes do not go through `sys.stdout`."""
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(name)s: %(message)s")
    streams = (sys.stdout, sys.stderr)
    originals = [os.dup(stream.fileno()) for stream in streams]
    for stream in streams:
        stream.flush()
        os.dup2(log.fileno(), stream.fileno())
    try:
        yield
    except (InputError, StoppedError) as error:
        print(error, file=sys.stderr)
        raise
    except Exception:
        traceback.print_exc()
        raise
    finally:
        for stream, original in zip(streams, originals, strict=True):
            stream.flush()
            os.dup2(original, stream.fileno())
            os.close(original)


def drive(invocation: Run | Sweep, beating: Heartbeat | None = None) -> dict[str, Any]:
    """A submitted job has a heartbeat from its first moment. Any other run gets one once it holds its lease."""
    heartbeat = beating or Heartbeat()
    with terminal_progress() as terminal:
        progress = ProgressGroup(terminal, heartbeat)

        @contextmanager
        def recording(run: Folder) -> Iterator[None]:
            with nullcontext() if beating else heartbeat.beating(run), output_to_log(run, progress):
                yield

        return invocation.execute(progress, logging_to=recording)
