"""hf:// against a server on loopback. Each use is a process, because huggingface_hub reads its address on import."""

import hashlib
import json
import re
import subprocess
import sys
from urllib.parse import unquote, urlsplit

import pytest

from tests.corpus.sources.helpers import jsonl
from tests.corpus.sources.web import with_ranges
from tests.support.proxy import FaultyProxy
from tests.support.ranks import ROOT

pytestmark = pytest.mark.slow

COMMIT = "1" * 40
FILES = {"data/a.jsonl": jsonl(["one", "two"]), "data/b.jsonl": jsonl(["three"]), "README.md": b"A card."}
FILES |= {"config.json": b"{}", "vocab.txt": b"a"}
EXTRACT = "from tests.corpus.sources.helpers import extract; print(*extract('hf://datasets/owner/set/data/*').texts)"
FIND = "from orchestrator.store.inputs import find_files; find_files('hf://datasets/owner/set/data/*')"
RESOLVE = "from orchestrator import pretrained as p; p._TIMEOUT_SECONDS = 1; m = p.resolve('owner/set', '.', False)"


def hub(request):
    """One repository, which has been pushed to since it was at `COMMIT`."""
    path = unquote(urlsplit(request.path).path)
    if found := re.search(r"/resolve/(\w+)/(.+)", path):
        reply = with_ranges(FILES[found[2]] if found[1] == COMMIT else FILES[found[2]].replace(b"o", b"0"))(request)
        reply.headers["X-Repo-Commit"] = COMMIT
        return reply
    if found := re.search(r"/tree/\w+/?(.*)", path):
        entries = [{"type": "directory", "path": "data", "oid": "0" * 40}] * (not found[1]) + [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in FILES.items()
            if name.rpartition("/")[0] == found[1]
        ]
        return json.dumps(entries).encode()
    return json.dumps({"id": "owner/set", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]}).encode()


@pytest.fixture
def proxy(site):
    with FaultyProxy(site({"*": hub}).url) as proxy:
        yield proxy


@pytest.fixture
def use(proxy, tmp_path):
    def run(code):
        """The exit status and the message that the command line would give."""
        script = f"import sys\ntry: {code}\nexcept Exception as error: print(error); sys.exit(error.exit_status)"
        environment = {"HF_ENDPOINT": proxy.url, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
        done = subprocess.run(
            [sys.executable, "-c", script], cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True, timeout=60
        )
        return done.returncode, done.stdout.strip()

    return run


def test_a_dataset_is_read_through_faults_at_the_commit_that_was_planned(proxy, use):
    proxy.plan(["error", "too_many"], "/api/")
    proxy.plan(["cut_response"], "/tree/")
    proxy.plan([None, "cut_response"], "/resolve/")
    assert use(EXTRACT) == (0, "one two three")
    assert not proxy.pending


@pytest.mark.parametrize(("code", "sound"), [(FIND, 0), (EXTRACT, 1)], ids=["while planning", "in a worker"])
def test_a_gated_dataset_is_a_wrong_input_and_no_outage(proxy, use, code, sound):
    proxy.plan([*[None] * sound, *["forbidden"] * 99], "/resolve/")
    status, message = use(code)
    assert (status, proxy.delivered["forbidden"]) == (2, 1) and "HF_TOKEN" in message


def test_a_token_that_may_not_read_a_models_files_is_a_wrong_input(proxy, use):
    proxy.outage(60, "forbidden", "vocab.txt")
    status, message = use(f"{RESOLVE}; m.fetch('vocab.txt', None)")
    assert status == 2 and "HF_TOKEN" in message


def test_a_busy_hub_is_waited_for_and_is_never_a_wrong_input(proxy, use):
    proxy.plan(["slow_down"], "/api/")
    assert use(f"{RESOLVE}; print(m.commit)") == (0, COMMIT)
    proxy.outage(60, "too_many")
    assert use(RESOLVE.replace("owner/set", "owner/other"))[0] == 75
