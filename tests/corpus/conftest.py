from functools import partial

import pytest

from orchestrator.corpus import document, exchange
from orchestrator.steps import pages
from tests.corpus.helpers import Corpus


@pytest.fixture
def corpus(tmp_path):
    return partial(Corpus, tmp_path)


@pytest.fixture
def tiny_shards(monkeypatch):
    """Five documents a shard, and so narrow an exchange and such short pages that a dozen shards need trees."""
    monkeypatch.setattr(document, "SHARD_DOCUMENTS", 5)
    monkeypatch.setattr(exchange, "FAN_OUT", 3)
    monkeypatch.setattr(exchange, "SHARED_BYTES", 2000)
    monkeypatch.setattr(pages, "PAGE", 3)
