"""The corpus stage through the real command, on Ray."""

import json
from pathlib import Path

import pytest

from tests.support.command import Started, orchestrator
from tests.support.shared import shared_data

pytestmark = [pytest.mark.cluster, pytest.mark.ray]


COUNTING_FILTER = """
def keep(document, log):
    with open(log, "a") as file:
        file.write(".")
    return "wheat" not in document.text
"""


def has_finished(store, phase):
    return any(store.glob(f"corpus/*/work/receipts/{phase}-*/*.json"))


def files_of(run):
    return json.loads(Path(run.json["stages"]["corpus"]["url"], "manifest.json").read_text())["files"]


def test_one_worker_gives_the_same_bytes_as_two_with_an_actor_and_the_driver_killed(tmp_path):
    sources = [str(shared_data("corpus/en-news-reuters.jsonl.gz"))] * 2
    (tmp_path / "mine.py").write_text(COUNTING_FILTER)
    log = tmp_path / "log"
    corpus = {
        "sources": sources,
        "filters": ["fineweb", {"python": {"function": "mine:keep", "arguments": {"log": str(log)}}}],
    }
    (tmp_path / "corpus.yaml").write_text(json.dumps({"corpus": corpus}))
    calm = orchestrator("run", "corpus.yaml", "store=calm", "corpus.workers=1", "--json", cwd=tmp_path)
    assert any(name.startswith("duplicates/") for name in files_of(calm))
    assert "rejects/python.keep.jsonl" in files_of(calm)

    store, command = tmp_path / "rough", ("run", "corpus.yaml", "store=rough", "corpus.workers=2", "--json")
    with Started(*command, cwd=tmp_path) as run:
        run.wait_until(lambda: has_finished(store, "filtering"))
        run.processes("ray::_Worker")[0].kill()
        # Filtering ends only if the killed actor's task is run again.
        run.wait_until(lambda: has_finished(store, "comparing"))
        run.process.kill()
    filtered = log.stat().st_size
    assert not list(store.glob("corpus/*/manifest.json"))

    assert files_of(orchestrator(*command, cwd=tmp_path)) == files_of(calm)
    assert log.stat().st_size == filtered
