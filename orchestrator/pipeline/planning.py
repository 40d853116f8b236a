"""Decides, without changing anything, which steps a run needs, where each lives and why it is missing."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from math import inf
from typing import NamedTuple

from orchestrator.checkpoints.catalog import list_steps
from orchestrator.config.schema import Config
from orchestrator.corpus.sources.listing import LISTING
from orchestrator.errors import InputError, OrchestratorError, did_you_mean
from orchestrator.evaluation.steps import TRIAL_KIND
from orchestrator.pipeline.fingerprints import Record, differences, inputs_of, record_of
from orchestrator.pipeline.graph import steps_of
from orchestrator.pipeline.migration import Migration, keeping_downloads
from orchestrator.steps.step import EXTENDED, STAGES, Lock, Result, Step, step_url
from orchestrator.store.filesystem import first_contact, redacted, retry_for, without_secrets
from orchestrator.store.folder import Folder
from orchestrator.store.inputs import InputFile
from orchestrator.training.epochs import tokens_in, too_many_epochs
from orchestrator.training.steps import BUDGET_KEYS


@dataclass
class Planned:
    step: Step
    record: Record
    url: str
    result: Result | None
    inputs: list[InputFile] = field(default_factory=list)
    from_lock: bool = False
    """Its inputs were taken from the lock of an unfinished run, and not looked up."""

    @property
    def fingerprint(self) -> str:
        return self.record["fingerprint"]

    @property
    def extended(self) -> str | None:
        """`<fingerprint>/<step>` of the earlier result that it goes on from."""
        return next((file.digest for file in self.inputs if file.name == EXTENDED), None)


@dataclass
class Plan:
    config: Config
    earlier: Lock
    """The run's lock as it was found."""
    steps: dict[str, Planned]
    until: str | None

    @property
    def stages(self) -> dict[str, Planned]:
        """The last step of each stage that is asked for."""
        wanted = STAGES[: STAGES.index(self.until) + 1] if self.until else STAGES
        return {stage: self.steps[stage] for stage in wanted if stage in self.steps}

    @property
    def missing(self) -> list[Planned]:
        """The steps to build, in order. One that only finished steps needed may be gone from the store."""
        needed = set(self.stages)
        for name, planned in reversed(self.steps.items()):
            if name in needed and planned.result is None:
                needed.update(need.name for need in planned.step.needs)
        return [planned for name, planned in self.steps.items() if name in needed and planned.result is None]

    @property
    def trains(self) -> bool:
        return any(planned.step.name == "train" for planned in self.missing)

    @property
    def kept(self) -> list[str]:
        """The stages with a step that an earlier release built, and that this one would build differently."""
        own = (planned for planned in self.steps.values() if not planned.step.adopted_from)
        return list(dict.fromkeys(one.step.stage for one in own if one.record["version"] < one.step.version))

    @property
    def builds_what_it_did(self) -> bool:
        """Whether the last stage up to `train` is the lock's. If not, it should start from today's data."""
        last = next((name for name in reversed(STAGES[: STAGES.index("train") + 1]) if name in self.steps), None)
        return last is None or self.earlier.steps.get(last, {}).get("fingerprint") == self.steps[last].fingerprint

    def causes(self, name: str) -> list[str]:
        """What has changed, in a step or in those before it, since this run was last started."""
        planned, before = self.steps[name], self.earlier.steps.get(name)
        if before is None or before["fingerprint"] == planned.fingerprint:
            return []
        if planned.step.adopted_from:
            return [f"{name}.from names another result"]
        found = differences(
            *(
                _unextended(record) if planned.extended or planned.step.grows else record
                for record in (before, planned.record)
            )
        )
        found += [cause for need in planned.step.needs for cause in self.causes(need.name)]
        return list(dict.fromkeys(found)) or ["corpus.sources changed"]

    def unfinished_training(self, lock: Lock) -> int | None:
        """The latest checkpoint of the training in `lock`, when that has begun and not ended."""
        if "train" not in lock.steps:
            return None
        url = step_url(self.config.store, "train", lock.steps["train"]["fingerprint"])
        return None if Result.open(url) else max(list_steps(Folder(url)), default=None)

    def abandoned_work(self) -> str | None:
        """Says so when this config would start an unfinished training again."""
        causes = self.causes("train") if "train" in self.steps and self.earlier.unfinished else []
        if not causes or (step := self.unfinished_training(self.earlier)) is None:
            return None
        return (
            f"{self.config.run_url} has trained up to step {step}, and would start again because {'; '.join(causes)}. "
            "Undo the change to resume, pass --restart to start again, or branch off with train.continue_from"
        )

    def lock(self, unfinished: bool) -> Lock:
        records = {name: planned.record for name, planned in self.steps.items()}
        kept = self.earlier.steps if self.earlier.unfinished and "train" not in records else {}
        saved = redacted(json.loads(self.config.model_dump_json()))
        return Lock(unfinished, saved, _places(self.config), kept | records)


def make_plan(config: Config, until: str | None = None, restart: bool = False, extend: bool = True) -> Plan:
    """Without `extend`, a step with a larger budget starts from nothing."""
    if until is not None and until not in STAGES:
        raise InputError(f"--until: '{until}' is no stage; {did_you_mean(until, STAGES)}")
    with blaming(config), first_contact(f"{config.store} cannot be read", "store"):
        earlier = Lock.read(config.run_url)
    config = keeping_downloads(config, earlier)
    if not restart:
        plan, spared = _plan(config, until, earlier, keep=True, extend=extend)
        needs_spared = any(planned.step.name in spared for planned in plan.missing)
        if not needs_spared and (earlier.unfinished or not plan.kept or plan.builds_what_it_did):
            return plan
    return _plan(config, until, earlier, keep=False, extend=extend and not restart)[0]


def _plan(
    config: Config, until: str | None, earlier: Lock, keep: bool, extend: bool, redone: Collection[str] = ()
) -> tuple[Plan, set[str]]:
    """With `keep`, an unfinished run keeps to its lock, and a finished one to what an earlier release built for it."""
    wanted = steps_of(config, until)
    outdated = {step.name for step in wanted if earlier.steps.get(step.name, {}).get("version", inf) < step.version}
    pins = {name: pin for name, pin in earlier.steps.items() if keep and (earlier.unfinished or name in outdated)}
    pins = {name: pin for name, pin in pins.items() if name not in redone}
    spared, migration = _spared(config, earlier.steps) if pins else set(), Migration(earlier, config)
    steps: dict[str, Planned] = {}
    problems = []
    for step in wanted:
        try:
            needs = [steps[need.name].fingerprint for need in step.needs if need.name in steps]
            same_places = _within(earlier.places, step.config_key) == _within(_places(config), step.config_key)
            pin = (
                _Pin(pins[step.name], same_places and earlier.unfinished, step.name in spared, migration)
                if step.name in pins
                else None
            )
            steps[step.name] = _plan_step(config, step, needs, pin)
            if extend and step.grows and step.name in earlier.steps:
                grown = [bool(steps[need.name].extended) for need in step.needs if need.name in steps]
                steps[step.name] = _growth(config, steps[step.name], earlier.steps[step.name], grown)
            elif extend and step.name in earlier.steps:
                steps[step.name] = _extension(config, steps[step.name], earlier.steps[step.name]) or steps[step.name]
        except InputError as error:
            problems.append(config.blame(error.key, str(error)) if error.key else str(error))
    if problems:
        raise InputError("\n".join(dict.fromkeys(problems)))
    plan = Plan(config, earlier, steps, until)
    if mixed := _old_trials_beside_new(plan):
        return _plan(config, until, earlier, keep, extend, {*redone, *mixed})
    return plan, spared & pins.keys()


def _old_trials_beside_new(plan: Plan) -> list[str]:
    """A task's scores are averaged and compared, so one release must have measured them all."""
    tasks = {planned.step.config_key for planned in plan.missing if planned.step.kind == TRIAL_KIND}
    old = (planned.step for planned in plan.steps.values() if planned.record["version"] < planned.step.version)
    return [step.name for step in old if step.kind == TRIAL_KIND and step.config_key in tasks]


def plan_alone(config: Config, step: Step, needs: list[str]) -> Planned:
    """With no regard to any run's lock. `needs` are fingerprints."""
    return _plan_step(config, step, needs, None)


@contextmanager
def blaming(config: Config) -> Iterator[None]:
    """Puts the file and line of the key at fault in front of an InputError's message."""
    try:
        yield
    except InputError as error:
        if error.key is None:
            raise
        raise InputError(config.blame(error.key, str(error))) from None


def _places(config: Config) -> dict[str, str]:
    return {key: without_secrets(place) for key, place in config.places().items() if key != "store"}


def _within(places: dict[str, str], config_key: str) -> dict[str, str]:
    return {key: place for key, place in places.items() if not config_key or key.startswith(f"{config_key}.")}


def _spared(config: Config, pins: dict[str, Record]) -> set[str]:
    """The pinned steps that are not in the store and need not be, because all that was made from them is."""
    spared, needless = set(), set()
    for name, pin in reversed(pins.items()):
        users = [user for user, other in pins.items() if pin["fingerprint"] in other["needs"]]
        if Result.open(step_url(config.store, pin["kind"], pin["fingerprint"])):
            needless.add(name)
        elif users and name not in STAGES and needless.issuperset(users):
            spared.add(name)
            needless.add(name)
    return spared


class _Pin(NamedTuple):
    """A step as the run's lock has it."""

    record: Record
    keeps_inputs: bool
    """Whether the files that it recorded still count, whatever lies at their places now."""
    spared: bool
    migration: Migration


def _plan_step(config: Config, step: Step, needs: list[str], pin: _Pin | None) -> Planned:
    if step.adopted_from:
        return _adopt(step, step.adopted_from)

    def planned(record: Record, inputs: list[InputFile]) -> Planned:
        url = step_url(config.store, step.kind, record["fingerprint"])
        return Planned(step, record, url, Result.open(url), inputs)

    def as_pinned(pin: _Pin, inputs: list[InputFile]) -> Planned | None:
        record = record_of(step, needs, inputs, pin.record["version"])
        if record["fingerprint"] == pin.record["fingerprint"]:
            found = planned(record, inputs)
        elif pin.migration.keeps(pin.record, step, needs, inputs):
            found = planned(pin.record, inputs)
        else:
            return None
        # Only training goes on across versions. Any other half-built step would mix the shards of two.
        is_listed = record["version"] == step.version and step.kind == "extract" and Folder(found.url).exists(LISTING)
        return found if pin.spared or found.result or is_listed or list_steps(Folder(found.url)) else None

    if pin and pin.keeps_inputs and (found := as_pinned(pin, inputs_of(pin.record))):
        return replace(found, from_lock=True)
    inputs = step.find_inputs()
    if pin and pin.keeps_inputs:
        # Files that have appeared since wait for the next run, so that finished tasks stay valid.
        recorded = inputs_of(pin.record)
        present = {
            (file.size, file.digest, file.name): file
            for file in inputs + [file for file in recorded if step.grows and file.name == EXTENDED]
        }
        pinned = [present.get((file.size, file.digest, file.name)) for file in recorded]
        is_same = record_of(step, needs, recorded, pin.record["version"])["fingerprint"] == pin.record["fingerprint"]
        if pinned and None not in pinned and is_same:
            inputs = [file for file in pinned if file]
    return (pin and as_pinned(pin, inputs)) or planned(record_of(step, needs, inputs, step.version), inputs)


def _extension(config: Config, planned: Planned, before: Record) -> Planned | None:
    """The step as a branch of the run's last result, or of one that this went on from in its turn."""
    step, needs, own = planned.step, planned.record["needs"], [file for file in planned.inputs if file.name != EXTENDED]
    basis = [
        (record["version"], record["needs"], [entry["digest"] for entry in _unextended(record)["inputs"]])
        for record in (before, planned.record)
    ]
    if not (extends := step.extends) or basis[0] != basis[1] or before["version"] != step.version:
        return None

    def url_of(fingerprint: str) -> str:
        return step_url(config.store, step.kind, fingerprint)

    def parent_of(record: Record) -> Result | None:
        branch = next((file.digest for file in inputs_of(record) if file.name == EXTENDED), None)
        return Result.open(url_of(branch.partition("/")[0])) if branch else None

    def as_planned(inputs: list[InputFile]) -> Planned:
        record = record_of(step, needs, inputs, step.version)
        url = url_of(record["fingerprint"])
        return Planned(step, record, url, Result.open(url), inputs)

    def branch_of(earlier: Result | None) -> Planned | None:
        if earlier is None:
            return None
        return as_planned([*own, part]) if (part := extends(earlier)) else branch_of(parent_of(earlier.manifest))

    if (same := as_planned(inputs_of(before))).fingerprint == before["fingerprint"]:
        branch = branch_of(parent_of(before))  # Looked up anew where it can be, since the store may have moved.
        is_begun = same.result or list_steps(Folder(same.url))
        return same if is_begun and not (branch and branch.fingerprint == same.fingerprint) else branch
    if planned.result:  # The very thing, made from the start.
        return None
    return branch_of(Result.open(url_of(before["fingerprint"])) or parent_of(before))


def _growth(config: Config, planned: Planned, before: Record, grown: list[bool]) -> Planned:
    """The step as grown from the run's last result, or from one that this grew from in its turn."""
    step, needs, own = planned.step, planned.record["needs"], [file for file in planned.inputs if file.name != EXTENDED]
    if planned.from_lock or step.adopted_from or planned.record["version"] != step.version:
        return planned

    def url_of(fingerprint: str) -> str:
        return step_url(config.store, step.kind, fingerprint)

    def grown_from(parents: list[str]) -> Planned:
        inputs = own + [InputFile(url_of(parent), 0, parent, EXTENDED) for parent in parents]
        record = record_of(step, needs, inputs, step.version)
        return Planned(step, record, url := url_of(record["fingerprint"]), Result.open(url), inputs)

    record: Record | None = before
    while record and record["version"] == step.version:
        parents = [file.digest for file in inputs_of(record) if file.name == EXTENDED]
        older = Result.open(url_of(parents[0])) if parents else None
        if (same := grown_from(parents)).fingerprint == record["fingerprint"] and (same.result or older or not parents):
            return same
        is_start = step.grows and step.grows(_unextended(record), _unextended(planned.record), grown)
        if is_start and not planned.result and Result.open(url_of(record["fingerprint"])):
            return grown_from([record["fingerprint"]])
        record = older.manifest if older else None
    return grown_from([])


def _unextended(record: Record) -> Record:
    return record | {"inputs": [entry for entry in record["inputs"] if entry.get("name") != EXTENDED]}


def _adopt(step: Step, url: str) -> Planned:
    result = Result.open(url.rstrip("/"))
    if result is None or result.manifest.get("kind") != step.kind:
        raise InputError(f"{url} holds no finished {step.kind} stage; `run --json` prints its url", f"{step.name}.from")
    keys = ("kind", "fingerprint", "version", "settings", "needs", "inputs")
    return Planned(step, {key: result.manifest[key] for key in keys}, result.url, result)


def remarks_on(plan: Plan) -> Iterator[str]:
    if plan.kept:
        stages = ", ".join(plan.kept)
        yield f"kept as an earlier release built them: {stages}. --restart builds them, and what follows, anew"
    train = plan.steps.get("train")
    if train and not train.result and not train.extended and _has_only_another_budget(plan):
        yield (
            "with another budget this run trains from nothing. Only a larger one goes on, and only from the checkpoint "
            "at which `train.schedule: wsd` began to decay. train.continue_from can start from any other"
        )
    yield from remarks_on_epochs(plan)
    pinned = (planned for planned in plan.steps.values() if planned.from_lock and planned.step.stage == "corpus")
    if plan.missing and (change := next(filter(None, map(_change_in, pinned)), None)):
        yield f"{change}. This unfinished run goes on with the text that it began with; --restart takes today's"


def remarks_on_epochs(plan: Plan) -> list[str]:
    """There are none until the `tokens` stage is finished."""
    if not plan.config.train or "train" not in plan.steps or plan.steps["train"].result:
        return []
    return too_many_epochs(plan.config.train, tokens_in(plan.steps["tokens"].result))


def _has_only_another_budget(plan: Plan) -> bool:
    changes = plan.causes("train")
    url = step_url(plan.config.store, "train", plan.earlier.steps["train"]["fingerprint"]) if changes else None
    return bool(url and all(change.startswith(BUDGET_KEYS) for change in changes) and Result.open(url))


def _change_in(planned: Planned) -> str | None:
    try:
        with retry_for(2):  # Enough for a lone failure.
            found = planned.step.find_inputs()
    except OrchestratorError as error:
        return str(error)
    own = [file for file in planned.inputs if file.name != EXTENDED]
    recorded, urls = {file.digest for file in own}, {file.url for file in found}
    changed = [f"{file.url} is new or has changed" for file in found if file.digest not in recorded]
    if planned.record["version"] == planned.step.version and len(found) < len(own):
        changed += [f"{file.url} is gone" for file in own if file.url not in urls]
    return changed[0] if changed else None
