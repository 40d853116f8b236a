import pytest


@pytest.fixture(autouse=True)
def short_back_off(monkeypatch):
    monkeypatch.setattr("orchestrator.corpus.sources.crawler.fetching.FIRST_BACK_OFF_SECONDS", 0.002)


@pytest.fixture
def short_rounds(monkeypatch):
    monkeypatch.setattr("orchestrator.corpus.sources.crawler.rounds.ROUND_SECONDS", (0.1,))
