from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest

from orchestrator.steps.job import Job
from orchestrator.store.folder import Folder
from tests.support.jobs import InProcess


@dataclass
class Square:
    log: Path
    fails_at: int = -1

    def __call__(self, number, output):
        if number == self.fails_at:
            raise RuntimeError("crash")
        with self.log.open("a") as log:
            log.write(str(number))
        output.write(f"{number}.txt", str(number**2).encode())
        return (number,)


def test_after_a_crash_only_unfinished_and_damaged_tasks_are_done_again(tmp_path):
    def squares(**options):
        job = Job(None, SimpleNamespace(stage="test"), Folder(str(tmp_path / "out")), {}, [], InProcess())
        return job, job.map("squaring", Square(tmp_path / "log", **options), range(5))

    with pytest.raises(RuntimeError):
        squares(fails_at=1)
    (tmp_path / "out" / "4.txt").write_text("1")
    job, done = squares()
    assert (tmp_path / "log").read_text() == "432" + "410"
    assert [task.value for task in done] == [[0], [1], [2], [3], [4]]
    assert {name: file.read() for name, file in job.output.written.items()} == {
        f"{number}.txt": str(number**2).encode() for number in range(5)
    }
