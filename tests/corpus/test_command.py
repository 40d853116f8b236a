"""The corpus stage through the real command, on Ray."""

import json
from pathlib import Path

import pytest

from tests.support.command import Started, orchestrator
from tests.support.shared import shared_data

pytestmark = pytest.mark.ray


def receipts(store):
    return {path: path.stat().st_ino for path in store.glob("corpus/*/work/receipts/filtering-*/*.json")}


def files_of(run):
    return json.loads(Path(run.json["stages"]["corpus"]["url"], "manifest.json").read_text())["files"]


def test_one_worker_gives_the_same_bytes_as_two_with_an_actor_and_the_driver_killed(tmp_path):
    sources = [str(shared_data("corpus/en-news-reuters.jsonl.gz"))] * 2
    (tmp_path / "mine.py").write_text("def keep(document):\n    return 'wheat' not in document.text\n")
    corpus = {"sources": sources, "filters": ["fineweb", {"python": "mine:keep"}]}
    (tmp_path / "corpus.yaml").write_text(json.dumps({"corpus": corpus}))
    calm = orchestrator("run", "corpus.yaml", "store=calm", "corpus.workers=1", "--json", cwd=tmp_path)
    assert any(name.startswith("duplicates/") for name in files_of(calm))
    assert "rejects/python.keep.jsonl" in files_of(calm)

    store, command = tmp_path / "rough", ("run", "corpus.yaml", "store=rough", "corpus.workers=2", "--json")
    with Started(*command, cwd=tmp_path) as run:
        run.wait_until(lambda: receipts(store))
        run.processes("ray::_Worker")[0].kill()
        # Filtering ends only if the killed actor's task is run again.
        run.wait_until(lambda: list(store.glob("corpus/*/work/receipts/comparing-*/*.json")))
        run.process.kill()
    finished = receipts(store)
    assert len(finished) > 4
    assert not list(store.glob("corpus/*/manifest.json"))

    with Started(*command, cwd=tmp_path) as resumed:
        resumed.wait_until(lambda: list(store.glob("corpus/*/documents/*.parquet")))
        assert receipts(store) == finished  # A task that ran again would have replaced its receipt.
        resumed.wait()
    assert files_of(resumed) == files_of(calm)
