"""A feature whose packages are missing is refused before any work is done."""

import sys

import pytest

import orchestrator
from orchestrator.errors import InputError
from orchestrator.pipeline.forecast import forecast


@pytest.mark.parametrize(
    ("extra", "module", "setting"),
    [
        ("fasttext", "fasttext", "corpus.language_model=demo://presidents.tsv"),
        ("generation", "sacrebleu", "evaluate.tasks.say={kind: prompt, test: 'demo://century-test.jsonl'}"),
        ("wandb", "wandb", "train.wandb.project=mine"),
    ],
)
def test_a_missing_extra_is_named(tmp_path, monkeypatch, extra, module, setting):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=f"needs the extra `{extra}`"):
        forecast(orchestrator.load("quickstart", [f"store={tmp_path}", setting]))
