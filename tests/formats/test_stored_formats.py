"""Stores as earlier releases wrote them. Never rewrite one: add the next version beside it."""

import shutil
from pathlib import Path

import pytest

import orchestrator
from orchestrator.steps.result import Result
from tests.support.training import execute

# Each store holds a run of two ranks at ZeRO 2 that was killed in step 3. These are the unbroken run's losses.
LOSSES = {"version-1": [5.711391, 5.647473, 5.513292, 5.438675]}


@pytest.mark.parametrize("version", LOSSES)
def test_an_old_store_opens_whole_and_its_run_resumes(tmp_path, version):
    project = shutil.copytree(Path(__file__).parent / version, tmp_path / version)
    results = [Result.open(str(manifest.parent)) for manifest in project.glob("store/*/*/manifest.json")]
    assert {result.manifest["kind"] for result in results} == {"extract", "corpus", "tokenizer", "tokens"}
    assert all(len(file.read()) == file.size for result in results for file in result.files.values())

    outcome = execute(orchestrator.load(project / "config.yaml"))
    assert [name for name, stage in outcome.stages.items() if not stage["cached"]] == ["train", "export", "report"]
    assert outcome.stages["train"]["resumed_from"] == 2
    assert outcome.column("loss") == pytest.approx(LOSSES[version], rel=1e-4)
