"""Runs one small function on each node, whatever that node is busy with."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.compute.nodes import staying_nodes
from orchestrator.errors import StoppedError

_SECONDS_TO_ANSWER = 600
_GONE = (ray.exceptions.TaskUnschedulableError, ray.exceptions.NodeDiedError)


@ray.remote(num_cpus=0)
def _call(function: Callable[[], Any]) -> Any:
    return function()


def on_every_node(function: Callable[[], Any]) -> dict[str, Any]:
    calls = {}
    for node in staying_nodes():
        there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        name = f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})"
        calls[name] = _call.options(scheduling_strategy=there).remote(function)
    answers = {}
    for name, call in sorted(calls.items()):
        try:
            with suppress(*_GONE):
                answers[name] = ray.get(call, timeout=_SECONDS_TO_ANSWER)
        except ray.exceptions.GetTimeoutError:
            raise StoppedError(f"the node {name} has not answered for {_SECONDS_TO_ANSWER} seconds") from None
    return answers
