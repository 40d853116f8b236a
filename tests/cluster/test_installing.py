"""The wheel as users get it from git. `.ci/run` installs one and runs the demo from it."""

import subprocess
import sys
import zipfile

import pytest

from tests.support.ranks import ROOT

pytestmark = pytest.mark.cluster

PIP = (sys.executable, "-m", "pip", "--quiet")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index")


def test_a_wheel_built_from_git_holds_the_package_and_its_configs(tmp_path):
    subprocess.run([*PIP, "wheel", *OFFLINE, f"git+file://{ROOT}", "-w", tmp_path], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    tracked = subprocess.check_output(
        ["git", "ls-tree", "-r", "--name-only", "HEAD", "orchestrator"], cwd=ROOT, text=True
    )
    assert {"orchestrator/configs/quickstart.yaml", *tracked.splitlines()} <= set(zipfile.ZipFile(wheel).namelist())
