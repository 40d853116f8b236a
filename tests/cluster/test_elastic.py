"""Ray nodes that are drained, added and killed under a running training."""

import json
import secrets
import signal

import pytest

from tests.support.command import Started

pytestmark = [pytest.mark.cluster, pytest.mark.ray]


@pytest.fixture
def cluster(private_network, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    from ray.cluster_utils import Cluster

    started = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
    yield started
    started.shutdown()


def drain(cluster, node):
    from ray._raylet import GcsClient
    from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

    accepted, _ = GcsClient(address=cluster.gcs_address).drain_node(node.node_id, DRAIN_NODE_REASON_PREEMPTION, "", 0)
    assert accepted


def test_training_shrinks_grows_and_stops_with_its_cluster(workshop, cluster, tmp_path):
    store, (first, second) = workshop.new_store(), [cluster.add_node(num_cpus=1) for _ in range(2)]
    flat = ("train.schedule=wsd", "train.warmup_share=0", "train.decay_share=0")
    elastic = (
        "train={steps: 100000, workers: {min: 1, max: 2}, zero_stage: 2, max_restarts: 3}",
        "checkpoint.every_steps=10",
    )
    attempts = []

    def another_attempt_is_training():
        for path in store.glob("train/*/work/status.json"):
            status = json.loads(path.read_text())
            if status["step"] > status["first_step"] + 2 and status["attempt"] not in attempts:
                attempts.append(status["attempt"])
                return True
        return False

    arguments = ("run", workshop.file, f"store={store}", *flat, *elastic)
    with Started(*arguments, cwd=tmp_path, env={"RAY_ADDRESS": cluster.address}) as driver:
        for event in (
            lambda: drain(cluster, second),
            lambda: cluster.add_node(num_cpus=1),
            lambda: cluster.remove_node(first, allow_graceful=False),
            lambda: driver.process.send_signal(signal.SIGTERM),
        ):
            driver.wait_until(another_attempt_is_training)
            event()
        assert driver.wait() == 75, driver.stderr
    sizes = [int(line.split()[2]) for line in driver.stderr.splitlines() if line.startswith("train: starting")]
    assert sizes[:3] + sizes[-1:] == [2, 1, 2, 1], driver.stderr
    for reason in ("is being drained", "has grown", "a worker failed", "stopped with a checkpoint"):
        assert reason in driver.stderr

    (metrics,) = store.glob("train/*/metrics.jsonl")
    losses = [json.loads(line)["loss"] for line in metrics.read_text().splitlines()]
    assert losses == pytest.approx(workshop.train(*flat, f"train.steps={len(losses)}").column("loss"), rel=1e-3)
