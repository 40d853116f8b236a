"""Clusters that are shared, that are still starting, or whose nodes do not all see the same files."""

import json
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from orchestrator.errors import InputError, StoppedError
from orchestrator.launch import doctor
from orchestrator.steps.job import Capacity, Progress
from orchestrator.store.reachability import Target
from orchestrator.training import supervisor
from tests.support.jobs import InProcess


def soon(condition):
    return any(condition() or time.sleep(0.1) for _ in range(600))


class Joined(InProcess):
    """Has no room until it is asked for some, and then takes a few looks to get it."""

    def __init__(self, grows_to):
        super().__init__()
        self.grows_to, self.asked, self.looks = grows_to, [], 0

    def make_room(self, ranks):
        self.asked.append(ranks)

    def capacity(self):
        self.looks += bool(self.asked)
        return Capacity(self.grows_to if self.looks > 3 else 0, can_grow=True)


def test_a_first_run_asks_for_its_workers_and_waits_for_them(workshop):
    compute = Joined(grows_to=1)
    outcome = workshop.train("train={steps: 2, workers: 1, zero_stage: 0}", compute=compute)
    assert (outcome.result("train").summary["workers"], compute.asked) == (1, [1, 0, 0])
    with pytest.raises(StoppedError, match="fewer than 2 workers"):
        workshop.train("train={workers: 2, timeout_minutes: 0.01}", compute=Joined(grows_to=1))


def test_training_waits_for_all_the_gpus_that_were_promised(workshop):
    arrivals = iter([0, 0, 0, 4, 4, 4, 8])
    compute = SimpleNamespace(
        capacity=lambda: Capacity(next(arrivals), gpus=True, can_grow=True, promised=8), make_room=lambda ranks: None
    )
    job = SimpleNamespace(config=workshop.config(), compute=compute, progress=Progress())
    assert supervisor._wait_for_workers(job, linger=60) == 8


def test_a_node_that_lacks_an_input_is_named_before_any_work(workshop, tmp_path):
    class Blind(Joined):
        def on_every_node(self, probe):
            elsewhere = tuple(Target(f"{target.url}.gone", target.key) for target in probe.targets)
            return {"head": probe(), "n2": replace(probe, targets=elsewhere)()}

    (tmp_path / "a.txt").write_text("A text.")
    with pytest.raises(InputError, match=r"corpus\.sources\.0\.path: only the head can see .*: it is not on n2\. "):
        workshop.train(f"corpus.sources=[{tmp_path}/a.txt]", compute=Blind(1))


@pytest.mark.ray
@pytest.mark.slow
def test_capacity_counts_what_is_free_and_gpus_that_are_still_to_come(monkeypatch):
    from orchestrator.compute.cluster import connect

    monkeypatch.setenv("RAY_enable_autoscaler_v2", "0")  # The first version keeps its request where we can read it.

    with connect() as private:
        import ray
        from ray._private.state import state
        from ray.core.generated.autoscaler_pb2 import ClusterConfig, NodeGroupConfig

        @ray.remote(num_cpus=1)
        class Neighbour:
            def ready(self):
                pass

        def standing_request():
            return json.loads(ray.experimental.internal_kv._internal_kv_get(b"autoscaler_resource_request") or "[]")

        with connect() as joined:
            total, neighbour = private.capacity().ranks, Neighbour.remote()
            ray.get(neighbour.ready.remote())
            assert soon(lambda: joined.capacity().ranks == total - 1)

            assert private.part(total, least=total).capacity().ranks == total
            assert private.part(total).capacity().ranks == 1

            monkeypatch.setenv("ORCHESTRATOR_CPUS", str(total + 3))
            assert joined.capacity().coming_cpus == 3

            monkeypatch.setenv("ORCHESTRATOR_GPUS", "8")
            assert joined.capacity() == Capacity(0, gpus=True, can_grow=True, promised=8)
            joined.make_room(8)
            assert soon(lambda: standing_request() == [{"GPU": 1}] * 8)
            joined.make_room(0)
            assert soon(lambda: standing_request() == [])

            monkeypatch.delenv("ORCHESTRATOR_GPUS")
            assert not joined.capacity().gpus
            groups = ClusterConfig(node_group_configs=[NodeGroupConfig(resources={"GPU": 4}, max_count=2)])
            monkeypatch.setattr(state, "get_cluster_config", lambda: groups)
            assert joined.capacity() == Capacity(0, gpus=True, can_grow=True)


def test_another_version_of_ray_gets_a_clear_message(monkeypatch):
    from orchestrator.compute import cluster
    from orchestrator.compute.jobs_api import JobsApi

    monkeypatch.setenv("RAY_AUTH_TOKEN", cluster._TOKEN)  # Ray keeps the first token that this process shows it.

    class OldDashboard(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"ray_version": "2.9.3"}')

    with HTTPServer(("127.0.0.1", 0), OldDashboard) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with pytest.raises(InputError, match=r"runs Ray 2\.9\.3, and this installation has Ray 2\..*pip install"):
            JobsApi(f"http://127.0.0.1:{server.server_port}").check_version()
        server.shutdown()


@pytest.mark.parametrize(
    ("check", "change", "found"),
    [
        (doctor.check_versions, {"versions": {"ray": "2.9.3"}}, "n2 has ray 2.9.3"),
        (doctor.check_shared_memory, {"shared_memory": 64 << 20}, "0.07 GB, on n2"),
        (lambda nodes: doctor.check_devices(nodes, 0), {"cuda_fault": "no driver"}, "torch on n2 says: no driver"),
        (lambda nodes: doctor.check_devices(nodes, 8), {"gpus": 0}, "4 GPUs on 2 nodes, where 8 were asked for"),
    ],
)
def test_doctor_names_the_node_at_fault_and_a_remedy(check, change, found):
    versions = {"ray": "2.61.0"}
    healthy = {"versions": versions, "gpus": 4, "cuda_fault": None, "shared_memory": 1 << 30}
    assert check({"n1": healthy, "n2": healthy}).remedy is None
    finding = check({"n1": healthy, "n2": healthy | change})
    assert found in finding.found
    assert finding.remedy
