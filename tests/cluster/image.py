"""Builds `cluster/Dockerfile` with buildah, which needs no daemon. It downloads, so it runs before the tests do.

python -m tests.cluster.image

No registry is asked. A fresh Debian root with Python in /usr/local stands in for the base, and its pip finds only the
wheels that this machine's pip has chosen. So the CUDA image has the torch that `make install` has.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from tests.support.ranks import ROOT
from tests.support.seaweed import SERVICES

STORAGE = SERVICES.parent / "image"
IMAGE = "localhost/orchestrator"
BUILT = STORAGE / "built"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
EXTRAS = {name: needs for name, needs in PROJECT["project"]["optional-dependencies"].items() if name != "dev"}
_BASE = "localhost/python"
_PIP = "[global]\nno-index = true\nfind-links = /wheels\n[install]\ncompile = false\n"


def buildah(*words, **options):
    """In a mount namespace of its own, so that no mount outlives it."""
    storage = (f"--root={STORAGE}/root", f"--runroot={STORAGE}/run", "--storage-driver=overlay")
    command = ["unshare", "--mount", "buildah", *storage, *map(str, words)]
    return subprocess.run(command, env=os.environ | {"BUILDAH_ISOLATION": "chroot"}, **{"check": True} | options)


def build(scratch):
    wheels, base = scratch / "wheels", scratch / "base"
    wanted = (f"{ROOT}[{','.join(EXTRAS)}]", *PROJECT["build-system"]["requires"])
    pip = (sys.executable, "-m", "pip", "wheel", "--quiet", f"--constraint={ROOT}/constraints.txt")
    with subprocess.Popen([*pip, f"--wheel-dir={wheels}", *wanted]) as fetching:
        debian = ("--quiet", "--variant=apt", "--include=python3-venv", "bookworm", base / "root")
        base.mkdir()
        subprocess.run(["mmdebstrap", *debian], check=True)
    if fetching.returncode:
        sys.exit("pip could not fetch the image's packages")
    (base / "root/etc/pip.conf").write_text(_PIP)
    path = "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    (base / "Dockerfile").write_text(f"FROM scratch\nCOPY root /\nENV PATH={path}\nRUN python3 -m venv /usr/local\n")
    buildah("build", "--quiet", f"--tag={_BASE}", base)
    options = (f"--from={_BASE}", "--pull-never", f"--volume={wheels}:/wheels:ro", "--build-arg=DEVICE=cuda")
    buildah("build", "--quiet", *options, f"--file={ROOT}/cluster/Dockerfile", f"--tag={IMAGE}", ROOT)


if __name__ == "__main__":
    if os.geteuid() or not shutil.which("buildah") or sys.version_info[:2] != (3, 11):
        print("Without root, buildah and the image's Python 3.11, the tests of the image are skipped")
    else:
        shutil.rmtree(STORAGE, ignore_errors=True)
        with tempfile.TemporaryDirectory() as folder:
            build(Path(folder))
        BUILT.touch()
