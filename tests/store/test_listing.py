"""No listing takes a failure for an empty folder."""

import errno
import glob
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.errors import InputError
from orchestrator.store.folder import Folder
from orchestrator.store.inputs import find_files
from orchestrator.store.listing import Listing

NAMES = ["data/a/1.jsonl", "data/b/2.jsonl", "data/b/deep/3.jsonl"]


def fill(url):
    for name in NAMES:
        Folder(url).write(name, name.encode())


@pytest.mark.parametrize(("pattern", "count"), [("data/*/*.jsonl", 2), ("data/**/*.jsonl", 3), ("data", 3)])
def test_whichever_request_fails_every_file_is_found(remote, pattern, count):
    url, proxy = remote
    fill(url)
    for sound in range(100):
        proxy.plan([*[None] * sound, "error"])
        assert [file.url for file in find_files(f"{url}/{pattern}")] == [f"{url}/{name}" for name in NAMES[:count]]
        if proxy.pending:
            break
    assert proxy.delivered["error"] >= 2


def test_a_subfolder_whose_listing_fails_once_is_not_left_out(s3):
    url, proxy = s3
    fill(url)
    proxy.plan(["error"], "prefix=[^&]*data(/|%2F)b(/|%2F)&")
    assert [file.url for file in find_files(f"{url}/data/*/*.jsonl")] == [f"{url}/{name}" for name in NAMES[:2]]
    assert proxy.injected == ["error"]


def failing(monkeypatch, folder, numbers):
    scan = os.scandir

    def scandir(path):
        if str(path).endswith(folder) and numbers:
            raise OSError(number := numbers.pop(), os.strerror(number), str(path))
        return scan(path)

    monkeypatch.setattr(os, "scandir", scandir)


@pytest.mark.parametrize("number", [errno.EIO, errno.EACCES])
@pytest.mark.parametrize("pattern", ["data", "data/*/*.jsonl", "**/*.jsonl"])
def test_a_folder_that_cannot_be_listed_is_named(tmp_path, monkeypatch, pattern, number):
    fill(str(tmp_path))
    failing(monkeypatch, "data/b", [number] * 2)
    with pytest.raises(InputError, match=f"data/b cannot be read: {os.strerror(number)}"):
        find_files(f"{tmp_path}/{pattern}")
    with pytest.raises(OSError, match=os.strerror(number)):
        Folder(str(tmp_path)).names()


def test_a_stale_handle_is_tried_again(tmp_path, monkeypatch):
    fill(str(tmp_path))
    failing(monkeypatch, "data/b", [errno.ESTALE])
    assert Folder(str(tmp_path)).names() == NAMES


def test_links_are_followed_but_not_in_circles_and_a_broken_one_is_named(tmp_path):
    fill(str(tmp_path / "elsewhere"))
    (folder := tmp_path / "text").mkdir()
    (folder / "linked").symlink_to(tmp_path / "elsewhere/data/a")
    (folder / "up").symlink_to(tmp_path)
    assert [file.url for file in find_files(str(folder))] == [f"{folder}/linked/1.jsonl"]
    (folder / "unmounted.txt").symlink_to(tmp_path / "absent")
    with pytest.raises(InputError, match=r"unmounted\.txt cannot be read: it is a broken link"):
        find_files(str(folder))


@given(
    st.sets(st.lists(st.sampled_from(["a", "ab", ".a"]), max_size=3).map(lambda parts: "/".join([*parts, "f.txt"]))),
    st.lists(st.sampled_from(["a", "a*", "*", "**", "?b", ".*"]), max_size=3),
)
def test_a_glob_matches_what_the_standard_library_matches(names, parts):
    with tempfile.TemporaryDirectory() as root:
        for name in names:
            Path(root, name).parent.mkdir(parents=True, exist_ok=True)
            Path(root, name).touch()
        pattern = "/".join([root, *parts, "*.txt"])
        assert Listing(pattern).glob(lambda found: False).keys() == set(glob.glob(pattern, recursive=True))
