"""A run's first act on a cluster: refusing one that cannot do the remaining steps."""

from __future__ import annotations

from collections import defaultdict

from orchestrator.config.sources import CommonCrawlSource
from orchestrator.errors import InputError, StoppedError
from orchestrator.pipeline.planning import Plan, Planned
from orchestrator.steps.job import Compute
from orchestrator.steps.result import MANIFEST
from orchestrator.store.filesystem import is_local
from orchestrator.store.folder import Folder
from orchestrator.store.reach import Fault, Probe, Target, marked

_FILES_PER_PLACE = 3


def check_cluster(plan: Plan, compute: Compute) -> None:
    capacity, ranks = compute.capacity(), max(planned.step.ranks for planned in plan.missing)
    if capacity.can_grow:  # Training will wait for the machines that are missing.
        _check_reach(plan, compute)
    elif ranks > capacity.ranks:
        devices = "GPU" if capacity.gpus else "CPU"
        message = f"asks for {ranks} workers, and each needs a {devices}, but the cluster has {capacity.ranks}"
        raise InputError(message, "train.workers")


def _check_reach(plan: Plan, compute: Compute) -> None:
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
        message = fault.explain(url, nodes)
        raise StoppedError(message) if fault.may_pass else InputError(message, fault.target.key)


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
    if step.kind == "commoncrawl" and plan.config.corpus:
        source = plan.config.corpus.sources[step.argument]
        assert isinstance(source, CommonCrawlSource)
        listing = f"{source.commoncrawl[0]}/{'cc-index-table' if source.use_index else source.format}.paths.gz"
        key = f"corpus.sources.{step.argument}.base_url"
        targets.append(Target(f"{source.base_url.rstrip('/')}/crawl-data/{listing}", key))
    return targets
