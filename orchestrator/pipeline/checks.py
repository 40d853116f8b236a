"""Checks that a cluster can do a run's steps, and finds and withdraws finished steps that are damaged."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial

from orchestrator.checkpoints.catalog import list_steps
from orchestrator.errors import BadNodesError, DamagedError, InputError, StoppedError, some_of
from orchestrator.pipeline.planning import Plan, Planned
from orchestrator.steps.job import Compute, Progress
from orchestrator.steps.step import MANIFEST
from orchestrator.store.filesystem import is_local
from orchestrator.store.folder import Folder, StoredFile
from orchestrator.store.reachability import Fault, Probe, Target, marked
from orchestrator.training.preflight import check_gpus, check_interconnect
from orchestrator.training.supervisor import workers_that_fit

_FILES_PER_PLACE = 3


def check_cluster(plan: Plan, compute: Compute, progress: Progress) -> None:
    """The preflight. A fault of a few nodes stops the run, so that it resumes on others; one of all is a mistake."""
    capacity, ranks = compute.capacity(), max(planned.step.ranks for planned in plan.missing)
    stages, nodes = [planned.step.stage for planned in plan.missing], 1
    if capacity.can_grow:  # Training will wait for the machines that are missing.
        progress.begin("preflight")
        nodes = _check_reach(plan, compute)
    elif ranks > capacity.ranks:
        devices = "GPU" if capacity.gpus else "CPU"
        message = f"asks for {ranks} workers, and each needs a {devices}, but the cluster has {capacity.ranks}"
        raise InputError(message, "train.workers")
    if {"train", "evaluate"} & set(stages):
        check_gpus(compute)
    # The ranks check the interconnect as they start, so this is only for a training that has to wait for its data.
    if (
        nodes > 1
        and "train" in stages
        and stages[0] != "train"
        and (workers := workers_that_fit(plan.config, compute)) > 1
    ):
        check_interconnect(compute, workers, Folder(plan.config.run_url), progress)


def _check_reach(plan: Plan, compute: Compute) -> int:
    """Returns the number of nodes."""
    config = plan.config
    if is_local(config.store) and "/runtime_resources/working_dir_files/" in config.store:
        cause = "is in Ray's copy of the working directory, which only the head can see and which goes with the job"
        raise InputError(f"{config.store} {cause}. Use a bucket, or a folder that every node mounts", "store")
    targets = dict.fromkeys(target for planned in plan.missing for target in _reads(plan, planned))
    with marked(Folder(config.run_url)) as mark:
        faults: dict[str, list[Fault]] = compute.on_every_node(Probe(mark, tuple(targets)))
    nodes_by_fault = defaultdict(list)
    for node, found in faults.items():
        for fault in found:
            nodes_by_fault[fault].append(node)
    # What is wrong for good comes first, so that no launcher retries it.
    for fault, nodes in sorted(nodes_by_fault.items(), key=lambda pair: pair[0].may_pass):
        url = config.store if fault.target == mark else fault.target.url
        is_of_few = sum(map(bool, faults.values())) < len(faults) - 1  # The head always sees what it has looked up.
        is_unmounted = is_of_few and fault.unseen and is_local(url)
        message = (
            f"{url} is not on {some_of(nodes)}, though other nodes have it"
            if is_unmounted
            else fault.explain(url, nodes)
        )
        for node in nodes if is_of_few else ():
            compute.suspect(node)
        if fault.may_pass:
            raise StoppedError(message)
        raise BadNodesError(message, nodes) if is_of_few else InputError(message, fault.target.key)
    return len(faults)


def _reads(plan: Plan, planned: Planned) -> list[Target]:
    """A few files from each place outside the run's store that a step reads."""
    step, places = planned.step, plan.config.places()
    adopted = [need for need in step.needs if need.adopted_from]
    targets = [Target(f"{plan.steps[need.name].url}/{MANIFEST}", f"{need.name}.from") for need in adopted]
    by_key = defaultdict(list)
    for file in planned.inputs:
        # Other inputs stand for something that is no file, such as a library or a parent's checkpoint.
        if file.size and (file.url.startswith("/") or not is_local(file.url)):
            key = next((key for key, place in places.items() if file.url.startswith(place)), step.config_key)
            by_key[key].append(file.url)
    for key, urls in by_key.items():
        targets += [Target(url, key or None) for url in urls[:: -(-len(urls) // _FILES_PER_PLACE)]]
    return targets + [Target(url, key) for key, url in step.downloads.items()]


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
