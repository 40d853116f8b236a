from functools import partial

import pytest

from orchestrator.corpus import document, exchange
from tests.corpus.helpers import Corpus


@pytest.fixture
def corpus(tmp_path):
    return partial(Corpus, tmp_path)


@pytest.fixture
def tiny_shards(monkeypatch):
    """Five documents a shard, and so narrow an exchange that a dozen shards need relays."""
    monkeypatch.setattr(document, "SHARD_DOCUMENTS", 5)
    monkeypatch.setattr(exchange, "FAN_OUT", 3)
