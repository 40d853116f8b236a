"""Reading a run's logs as they grow, and stopping it."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from orchestrator.errors import OrchestratorError, StoppedError
from orchestrator.launch.launcher import launcher_of
from orchestrator.launch.observing import Observation, observe
from orchestrator.launch.records import LOGS, ask_to_stop
from orchestrator.store.folder import Folder
from orchestrator.store.inputs import open_input

_SECONDS_BETWEEN_READS = 2.0
# A scheduler serves many users, and should be asked less often than the store.
_READS_PER_LOOK = 3


class LogReader:
    """There is one file for each start of the driver. Each is replaced, now and then, by a longer one."""

    def __init__(self, run: Folder, skip_existing: bool = False) -> None:
        self._logs = run / LOGS
        self._passed = set(self._logs.names() if skip_existing else ())
        self._offset = 0

    def read(self) -> str:
        """What has been added since the last call."""
        text, names = "", [name for name in self._logs.names() if name not in self._passed]
        for name in names:
            with open_input(self._logs.url_of(name), patiently=True) as stream:
                stream.seek(self._offset)
                data = stream.read()
            text += data.decode(errors="replace")
            self._offset += len(data)
            if name != names[-1]:
                self._passed.add(name)
                self._offset = 0
        return text


def follow(run: Folder, reader: LogReader, show: Callable[[str], None]) -> Observation:
    """Shows the logs until nothing more will happen, through requeues and retries."""
    while not (seen := observe(run)).is_over:
        for _ in range(_READS_PER_LOOK):
            show(reader.read())
            time.sleep(_SECONDS_BETWEEN_READS)
    show(reader.read())
    return seen


def cancel(run: Folder, seconds_to_save: float, note: Callable[[str], None]) -> bool:
    """Lets the run save, and then ends its job. Returns whether there was anything to stop."""
    seen = observe(run)
    if seen.is_over and (seen.state == "finished" or not seen.handle or (seen.job and seen.job.state == "ended")):
        return False
    ask_to_stop(run, seen.record)
    if seen.state == "running":
        note("asking the run to save and stop")
    deadline = time.monotonic() + seconds_to_save
    while seen.state == "running" and time.monotonic() < deadline:
        time.sleep(_SECONDS_BETWEEN_READS)
        seen = observe(run)
    ended = seen.state != "running"
    if seen.handle:
        try:
            launcher_of(seen.handle.launcher).stop(seen.handle)
            ended = True
        except OrchestratorError as error:
            note(f"the scheduler was not told ({error}). If it starts the job again, the job will end at once")
    if not ended:
        raise OrchestratorError("the run has been asked to stop, but has not yet. `status` will show when it has")
    if seen.record.state in ("queued", "running", "stopped"):
        with suppress(OrchestratorError):
            replace(seen.record, state="cancelled", exit_status=StoppedError.exit_status).write(run)
    return True
