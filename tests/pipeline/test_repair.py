"""A finished step whose files are damaged is built again, and nothing is lost where it cannot be."""

import shutil
from pathlib import Path

import pytest

from orchestrator.errors import DamagedError, OrchestratorError
from tests.pipeline.test_identity import load, project  # noqa: F401
from tests.support import faults
from tests.support.training import execute


def flip(file):
    content = bytearray(Path(file.url).read_bytes())
    content[len(content) // 2] ^= 1
    Path(file.url).write_bytes(content)


@pytest.mark.parametrize("harm", [flip, lambda file: Path(file.url).unlink()], ids=["flipped", "deleted"])
@pytest.mark.parametrize(("stage", "folder"), [("corpus", "documents/"), ("tokens", "train/")])
def test_the_step_that_reads_it_has_it_built_again(project, harm, stage, folder):  # noqa: F811
    (file,) = execute(load(project), until=stage).result(stage).files_under(folder)
    harm(file)
    outcome = execute(load(project), until="train")
    assert file.read()
    assert not outcome.stages[stage]["cached"]
    assert any(file.url in note and "built again" in note for note in outcome.notes)


def test_repair_finds_damage_that_no_step_reads_and_trains_nothing_again(project):  # noqa: F811
    first = execute(load(project))
    flip(weights := first.result("export").files["model.safetensors"])
    stages = execute(load(project), repair=True).stages
    assert [name for name, stage in stages.items() if not stage["cached"]] == ["export"]
    assert weights.read()


def test_a_step_whose_source_is_gone_stays_and_its_training_resumes(project):  # noqa: F811
    with pytest.raises(OrchestratorError, match="-9"):
        execute(load(project), compute=faults.at_step(3, faults.kill))
    flip(execute(load(project), until="corpus").result("corpus").files_under("documents/")[0])
    for folder in ("data", "store/extract"):
        shutil.rmtree(project / folder)
    with pytest.raises(DamagedError, match=r"parquet is damaged.*cannot be built again as it was.*no file matches"):
        execute(load(project), repair=True)
    assert execute(load(project), until="train").stages["train"]["resumed_from"] == 2
