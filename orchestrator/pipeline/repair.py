"""Withdraws finished steps whose files are damaged, so that they are built again."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from orchestrator.checkpoints.catalog import list_steps
from orchestrator.errors import DamagedError, InputError
from orchestrator.pipeline.planning import Plan, Planned
from orchestrator.steps.result import MANIFEST
from orchestrator.store.folder import Folder, StoredFile


def find_damage(plan: Plan, suspect: str | None = None) -> dict[str, DamagedError]:
    """The first fault of each finished step, by name. It reads all their files, or only the one at `suspect`."""
    found = {}
    for name, planned in plan.steps.items():
        files = planned.result.files.values() if planned.result and not planned.step.adopted_from else ()
        faults = filter(None, (_fault_of(file) for file in files if suspect in (None, file.url)))
        if fault := next(faults, None):
            found[name] = fault
    return found


def withdraw(plan: Plan, damage: dict[str, DamagedError], plan_again: Callable[[], Plan]) -> Plan:
    """Only manifests are removed. They are put back unless the new plan builds the very same steps."""
    manifests = {name: Folder(plan.steps[name].url).read(MANIFEST) for name in damage}
    for name in damage:
        Folder(plan.steps[name].url).remove(MANIFEST)
    try:
        new = plan_again()
        for cause in filter(None, map(partial(_obstacle, new), (plan.steps[name] for name in damage))):
            raise InputError(cause)
    except InputError as error:
        for name, manifest in manifests.items():
            Folder(plan.steps[name].url).write(MANIFEST, manifest)
        first = next(iter(damage.values()))
        remedy = "Restore the file from a copy, or start again with --restart"
        raise DamagedError(f"{first}, and it cannot be built again as it was: {error}. {remedy}") from None
    return new


def _fault_of(file: StoredFile) -> DamagedError | None:
    try:
        file.verify()
    except DamagedError as error:
        return error
    return None


def _obstacle(new: Plan, old: Planned) -> str | None:
    name = old.step.name
    if new.steps[name].fingerprint != old.fingerprint:
        return "; ".join(new.causes(name)) or "its inputs have changed"
    if name == "train" and not list_steps(Folder(old.url)):
        return "its checkpoints are gone"
    return None
