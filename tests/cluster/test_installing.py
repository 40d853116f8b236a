"""The package as users get it, away from the checkout. `FAULT_RUN=short` stops after a small corpus."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from orchestrator.steps.result import Result
from tests.cluster.services import QUICK_TO_PLAN
from tests.support.command import orchestrator
from tests.support.ranks import ROOT

pytestmark = [pytest.mark.cluster, pytest.mark.ray]

PIP = (sys.executable, "-m", "pip", "--quiet")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index")


def test_the_quickstart_runs_from_a_wheel_built_from_git(tmp_path):
    subprocess.run([*PIP, "wheel", *OFFLINE, f"git+file://{ROOT}", "-w", tmp_path], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    tracked = subprocess.check_output(
        ["git", "ls-tree", "-r", "--name-only", "HEAD", "orchestrator"], cwd=ROOT, text=True
    )
    assert {"orchestrator/configs/quickstart.yaml", *tracked.splitlines()} <= set(zipfile.ZipFile(wheel).namelist())
    subprocess.run([*PIP, "install", *OFFLINE, "--target", tmp_path / "site", wheel], check=True)

    environment = {"PYTHONPATH": str(tmp_path / "site")}
    where = orchestrator(
        "-c", "import orchestrator as o; print(o.__file__)", cwd=tmp_path, env=environment, command=[sys.executable]
    )
    assert Path(where.stdout.strip()).is_relative_to(tmp_path)
    command = [tmp_path / "site" / "bin" / "orchestrator"]
    short = os.environ.get("FAULT_RUN") == "short"
    arguments = (*QUICK_TO_PLAN, "--until", "corpus") if short else ("quickstart",)
    stages = orchestrator("run", *arguments, "--json", cwd=tmp_path, env=environment, command=command).json["stages"]
    assert Result.open(stages["corpus"]["url"]).summary["documents_out"] > 10
    if short:
        return

    summary = Result.open(stages["train"]["url"]).summary
    assert summary["validation_loss"] < summary["unigram_loss"] - 0.5
    assert (summary["workers"], summary["zero_stage"]) == (2, 2)
