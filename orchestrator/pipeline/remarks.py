"""Says where a run keeps to what it had, and so differs from what its config would give in an empty store."""

from __future__ import annotations

from collections.abc import Iterator

from orchestrator.errors import OrchestratorError
from orchestrator.pipeline.planning import Plan, Planned
from orchestrator.store.retries import patience


def remarks_on(plan: Plan) -> Iterator[str]:
    if plan.kept:
        stages = ", ".join(plan.kept)
        yield f"kept as an earlier release built them: {stages}. --restart builds them, and what follows, anew"
    pinned = (planned for planned in plan.steps.values() if planned.from_lock and planned.step.stage == "corpus")
    if plan.missing and (change := next(filter(None, map(_change_in, pinned)), None)):
        yield f"{change}. This unfinished run goes on with the text that it began with; --restart takes today's"


def _change_in(planned: Planned) -> str | None:
    try:
        with patience(0):
            found = planned.step.find_inputs()
    except OrchestratorError as error:
        return str(error)
    recorded, urls = {file.digest for file in planned.inputs}, {file.url for file in found}
    changed = [f"{file.url} is new or has changed" for file in found if file.digest not in recorded]
    if planned.record["version"] == planned.step.version and len(found) < len(planned.inputs):
        changed += [f"{file.url} is gone" for file in planned.inputs if file.url not in urls]
    return changed[0] if changed else None
