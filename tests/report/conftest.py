import json

import pytest

HOSTILE = '</pre><script>document.title = "taken"</script><img src="http://127.0.0.1:9/x"> | `x` [a](b)'


@pytest.fixture(scope="package")
def hostile():
    return HOSTILE


@pytest.fixture(scope="package")
def reported(workshop, tmp_path_factory):
    """A finished run with a task, a baseline, and markup in its text and in its config."""
    folder = tmp_path_factory.mktemp("reported")
    pages = [{"text": f"{HOSTILE} and more words", "url": "javascript:alert(1)"}] * 2
    (folder / "pages.jsonl").write_text("\n".join(map(json.dumps, pages)))
    rows = [{"text": f"this is {word} number {n}", "label": word} for n in range(8) for word in ("good", "bad")]
    (folder / "task.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {"kind": "classification", "train": f"{folder}/task.jsonl", "test": f"{folder}/task.jsonl", "epochs": 1}
    baseline = workshop.train("train.steps=1", until="export").stages["export"]["url"]
    settings = {
        "corpus": {
            "sources": [{"docstrings": ["rich"]}, {"path": f"{folder}/pages.jsonl", "name": HOSTILE}],
            "filters": ["gopher_repetition"],
            "dedup": ["exact"],
        },
        "train": {"validate_every": 5},
        "objective": {"unit": "word"},
        "evaluate": {"tasks": {"mood": task}, "baseline": baseline},
        "reasons": {"objective.unit": HOSTILE},
    }
    return workshop.train(*(f"{key}={json.dumps(value)}" for key, value in settings.items()), until=None)
