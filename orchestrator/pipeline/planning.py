"""Decides, without changing anything, which steps a run needs, where each lives and why it is missing."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from orchestrator.checkpoints.catalog import list_steps
from orchestrator.config.schema import Config
from orchestrator.config.section import did_you_mean
from orchestrator.errors import InputError
from orchestrator.pipeline.graph import steps_of
from orchestrator.pipeline.identity import Record, differences, inputs_of, record_of
from orchestrator.steps.lock import Lock, step_url
from orchestrator.steps.result import Result
from orchestrator.steps.step import STAGES, Step
from orchestrator.store.filesystem import redacted, without_secrets
from orchestrator.store.folder import Folder
from orchestrator.store.inputs import InputFile
from orchestrator.store.retries import first_contact


@dataclass
class Planned:
    step: Step
    record: Record
    url: str
    result: Result | None
    inputs: list[InputFile] = field(default_factory=list)

    @property
    def fingerprint(self) -> str:
        return self.record["fingerprint"]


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

    def causes(self, name: str) -> list[str]:
        """What has changed, in a step or in those before it, since this run was last started."""
        planned, before = self.steps[name], self.earlier.steps.get(name)
        if before is None or before["fingerprint"] == planned.fingerprint:
            return []
        if planned.step.adopted_from:
            return [f"{name}.from names another result"]
        found = differences(before, planned.record)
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


def make_plan(config: Config, until: str | None = None, restart: bool = False) -> Plan:
    if until is not None and until not in STAGES:
        raise InputError(f"--until: '{until}' is no stage; {did_you_mean(until, STAGES)}")
    with blaming(config), first_contact(f"{config.store} cannot be read", "store"):
        earlier = Lock.read(config.run_url)
    pins = earlier.steps if earlier.unfinished and not restart else {}
    spared = _spared(config, pins)
    steps: dict[str, Planned] = {}
    problems = []
    for step in steps_of(config, until):
        try:
            needs = [steps[need.name].fingerprint for need in step.needs if need.name in steps]
            same_places = _within(earlier.places, step.config_key) == _within(_places(config), step.config_key)
            steps[step.name] = _plan_step(config, step, needs, pins.get(step.name), same_places, step.name in spared)
        except InputError as error:
            problems.append(config.blame(error.key, str(error)) if error.key else str(error))
    if problems:
        raise InputError("\n".join(dict.fromkeys(problems)))
    plan = Plan(config, earlier, steps, until)
    if any(planned.step.name in spared for planned in plan.missing):  # The config has changed, and needs it after all.
        return make_plan(config, until, restart=True)
    return plan


def plan_alone(config: Config, step: Step) -> Planned:
    """For a step that needs no other, with no regard to any run's lock."""
    return _plan_step(config, step, [], None, same_places=False, spared=False)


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


def _plan_step(
    config: Config, step: Step, needs: list[str], pin: Record | None, same_places: bool, spared: bool
) -> Planned:
    if step.adopted_from:
        return _adopt(step, step.adopted_from)

    def planned(inputs: list[InputFile], version: int) -> Planned:
        record = record_of(step, needs, inputs, version)
        url = step_url(config.store, step.kind, record["fingerprint"])
        return Planned(step, record, url, Result.open(url), inputs)

    def honours_pin(candidate: Planned) -> bool:
        # Only training goes on across versions. Any other half-built step would mix the shards of two.
        usable = spared or candidate.result is not None or bool(list_steps(Folder(candidate.url)))
        return pin is not None and candidate.fingerprint == pin["fingerprint"] and usable

    if pin is None:
        return planned(step.find_inputs(), step.version)
    if same_places and honours_pin(candidate := planned(inputs_of(pin), pin["version"])):
        return candidate
    inputs = step.find_inputs()
    if same_places:  # Files that have appeared since wait for the next run, so that finished tasks stay valid.
        present = {(file.size, file.digest, file.name): file for file in inputs}
        pinned = [present.get((file.size, file.digest, file.name)) for file in inputs_of(pin)]
        if pinned and None not in pinned and planned(inputs_of(pin), pin["version"]).fingerprint == pin["fingerprint"]:
            inputs = [file for file in pinned if file]
    candidate = planned(inputs, pin["version"])
    return candidate if honours_pin(candidate) else planned(inputs, step.version)


def _adopt(step: Step, url: str) -> Planned:
    result = Result.open(url.rstrip("/"))
    if result is None or result.manifest.get("kind") != step.kind:
        raise InputError(f"{url} holds no finished {step.kind} stage; `run --json` prints its url", f"{step.name}.from")
    keys = ("kind", "fingerprint", "version", "settings", "needs", "inputs")
    return Planned(step, {key: result.manifest[key] for key in keys}, result.url, result)
