"""The store's disk fills up, on a real file system that is too small."""

import subprocess

import pytest

from orchestrator.errors import StoppedError
from tests.support import faults
from tests.support.command import orchestrator
from tests.support.shared import unavailable
from tests.support.training import SMALL, execute

pytestmark = pytest.mark.slow


@pytest.fixture
def disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", folder]).returncode:
        unavailable("needs the right to mount a file system")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def resize(disk, size):
    subprocess.run(["mount", "-o", f"remount,size={size}", disk], check=True)


def fill(loop, step):
    with pytest.raises(OSError, match="No space"), open(f"{loop.saver._training.url}/../../filler", "wb", 0) as filler:
        while True:
            filler.write(bytes(1 << 20))


def test_during_a_checkpoint_no_step_is_tried_again_and_the_run_resumes(workshop, disk):
    config = workshop.config("train={steps: 6, workers: 2, max_restarts: 3}", "checkpoint.every_steps=2", store=disk)
    with pytest.raises(StoppedError, match=rf"^{disk}/train/\S+ cannot be written: No space left on device"):
        execute(config, until="train", compute=faults.at_step(3, fill, rank=0))
    (disk / "filler").unlink()
    assert execute(config, until="train").stages["train"]["resumed_from"] == 2


@pytest.mark.ray
@pytest.mark.cluster
def test_during_the_corpus_one_line_names_the_store(disk, tmp_path):
    (tmp_path / "small.yaml").write_text(SMALL)
    resize(disk, "64k")
    command = ("run", "small.yaml", f"store={disk}", "--until", "corpus")
    stopped = orchestrator(*command, cwd=tmp_path)
    assert stopped.returncode == 75, stopped.stderr
    assert "Traceback" not in stopped.stderr
    assert stopped.stderr.splitlines()[-1].startswith(str(disk))
    resize(disk, "64m")
    assert orchestrator(*command, cwd=tmp_path).returncode == 0
