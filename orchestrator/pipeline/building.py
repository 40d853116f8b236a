"""Builds one step under a lease, and commits its manifest."""

from __future__ import annotations

from datetime import UTC, datetime
from functools import cache
from pkgutil import resolve_name

from orchestrator.config.schema import Config
from orchestrator.pipeline.planning import Planned
from orchestrator.steps.job import WORK, Compute, Job
from orchestrator.steps.lock import step_url
from orchestrator.steps.progress import Progress
from orchestrator.steps.releases import release_of
from orchestrator.steps.result import MANIFEST, MANIFEST_FORMAT, Result, describe_files
from orchestrator.store import lease
from orchestrator.store.folder import Folder

_LIBRARIES = ("pretrain-orchestrator", "ray", "torch", "deepspeed", "transformers", "sentencepiece", "trafilatura")


def build_step(
    config: Config,
    planned: Planned,
    needs: dict[str, Result],
    compute: Compute,
    progress: Progress,
    side_by_side: int = 1,
) -> tuple[Result, bool]:
    """The result, and whether it was built here. Another driver may have been first."""
    step = planned.step
    say_once = cache(lambda holder: progress.note(f"{step.stage}: waiting for {holder}, which is building it too"))

    def wait(holder: str) -> None:
        say_once(holder)
        if step.side_by_side:
            progress.update(0)  # No signal reaches this thread, so this is where it learns of a stop.

    leases = Folder(step_url(f"{config.store.rstrip('/')}/leases", step.kind, planned.fingerprint))
    with lease.hold(leases, wait) as fence:
        if finished := Result.open(planned.url):
            return finished, False
        output = Folder(planned.url, fence)
        output.abort_uploads()
        job = Job(config, step, output, needs, planned.inputs, compute, progress, side_by_side=side_by_side)
        summary = resolve_name(step.build)(job)
        files = {name: file for name, file in output.written.items() if not name.startswith(f"{WORK}/")}
        manifest = {
            "format": MANIFEST_FORMAT,
            **planned.record,
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
            "libraries": {name: release_of(name) for name in _LIBRARIES},
            "summary": summary,
            "files": describe_files(files),
        }
        output.write_json(MANIFEST, manifest, exclusive=True)
        output.remove(WORK)
    return Result(planned.url, output.read_json(MANIFEST)), True
