"""Executes a run for whoever watches it: in this terminal, in its log, and through `status` on any machine."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from orchestrator.cli.log_file import Watchers, output_to_log
from orchestrator.cli.terminal import watching
from orchestrator.launch.heartbeat import Heartbeat
from orchestrator.store.folder import Folder

if TYPE_CHECKING:
    from orchestrator.pipeline.running import Run
    from orchestrator.studies.sweeping import Sweep


def drive(invocation: Run | Sweep, beating: Heartbeat | None = None) -> dict[str, Any]:
    """A submitted job has a heartbeat from its first moment. Any other run gets one once it holds its lease."""
    heartbeat = beating or Heartbeat()
    with watching() as terminal:
        progress = Watchers(terminal, heartbeat)

        @contextmanager
        def recording(run: Folder) -> Iterator[None]:
            with nullcontext() if beating else heartbeat.beating(run), output_to_log(run, progress):
                yield

        return invocation.execute(progress, logging_to=recording)
