"""Builds steps in the test's own process, without Ray."""

import pickle
from pathlib import Path
from pkgutil import resolve_name

from orchestrator.models.building import BUILDING
from orchestrator.steps.job import WORK, Capacity, Job
from orchestrator.steps.step import Result, describe_files
from orchestrator.store.folder import Folder
from tests.support.ranks import run_on_ranks


class InProcess:
    """A `Compute` that pickles what Ray would pickle, and runs tasks last to first to expose any reliance on order.

    Threads take turns, since they share torch's random numbers and transformers' global switches.
    """

    def __init__(self, ranks=4, wrap=lambda function: function, threads=1, timeout=600):
        """`wrap` may put a fault around what the ranks run."""
        self.ranks, self.wrap, self.threads, self.timeout = ranks, wrap, threads, timeout
        self.suspects = set()

    def cpus(self):
        return 2

    def map(self, function, tasks, workers=None):
        function = pickle.loads(pickle.dumps(function))
        for index in reversed(range(len(tasks))):
            with BUILDING:
                outcome = function(pickle.loads(pickle.dumps(tasks[index])))
            yield index, pickle.loads(pickle.dumps(outcome))

    map_on_devices = map

    def call(self, function, concurrency, poll):
        with BUILDING:
            poll()
            return pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(function))()))

    def capacity(self):
        return Capacity(self.ranks)

    def make_room(self, ranks):
        pass

    def part(self, parts, least=1):
        return self

    def spare(self):
        return self

    def on_every_node(self, function, within=None):
        return {"here": pickle.loads(pickle.dumps(function))()}

    def suspect(self, node):
        self.suspects.add(node)

    def run_ranks(self, function, workers, poll, timeout):
        run_on_ranks(self.wrap(function), workers, poll, self.timeout, self.threads)


def build(step, config, folder, compute=None):
    """Builds `step` and all that it needs under `folder`, with no caching, and returns its `Result`."""
    needs = {need.name: build(need, config, folder, compute) for need in step.needs}
    output = Folder(str(Path(folder) / step.name))
    summary = resolve_name(step.build)(Job(config, step, output, needs, step.find_inputs(), compute or InProcess()))
    files = {name: file for name, file in output.written.items() if not name.startswith(f"{WORK}/")}
    return Result(output.url, {"summary": summary, "files": describe_files(files)})
