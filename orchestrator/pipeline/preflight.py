"""A run's first act on a cluster: refusing one that cannot do the remaining steps."""

from __future__ import annotations

from orchestrator.errors import InputError
from orchestrator.pipeline.planning import Plan
from orchestrator.steps.job import Compute


def check_cluster(plan: Plan, compute: Compute) -> None:
    capacity, ranks = compute.capacity(), max(planned.step.ranks for planned in plan.missing)
    # A run that has trained before waits for its machines to come back.
    if ranks > capacity.ranks and not (capacity.can_grow and plan.unfinished_training(plan.lock(True))):
        devices = "GPU" if capacity.gpus else "CPU"
        message = f"asks for {ranks} workers, and each needs a {devices}, but the cluster has {capacity.ranks}"
        raise InputError(message, "train.workers")
