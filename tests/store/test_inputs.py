import os

import pytest

from orchestrator.errors import InputError
from orchestrator.store import inputs
from orchestrator.store.folder import Folder
from orchestrator.store.inputs import find_files


@pytest.fixture
def data(any_store):
    for name in ("b.txt", "a.txt", "deep/c.txt", ".DS_Store", "deep/.git/d", "__MACOSX/e"):
        Folder(any_store).write(f"data/{name}", name.encode())
    return f"{any_store}/data"


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("", ["a.txt", "b.txt", "deep/c.txt"]),
        ("/*.txt", ["a.txt", "b.txt"]),
        ("/**/*.txt", ["a.txt", "b.txt", "deep/c.txt"]),
        ("/d*", ["deep/c.txt"]),
        ("/b.txt", ["b.txt"]),
    ],
)
def test_folders_globs_and_files(data, pattern, names):
    assert [file.url for file in find_files(data + pattern)] == [f"{data}/{name}" for name in names]


@pytest.mark.parametrize("pattern", ["/*.warc", "/absent.txt", "/absent/*"])
def test_no_match_is_an_error(data, pattern):
    with pytest.raises(InputError, match="no file matches"):
        find_files(data + pattern)


def test_brackets_in_an_existing_folder_are_no_pattern(tmp_path):
    Folder(str(tmp_path)).write("crawl [2024]/a.txt", b"x")
    assert len(find_files(f"{tmp_path}/crawl [2024]/*.txt")) == 1


def test_a_cached_hash_does_not_outlive_a_change_that_keeps_size_and_time(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(inputs, "_CACHE_HASHES_FROM_BYTES", 0)
    monkeypatch.setattr(inputs, "_SETTLED_AFTER_SECONDS", -1)
    path = tmp_path / "a.txt"
    path.write_text("one")
    (before,), status = find_files(str(path)), path.stat()
    assert find_files(str(path)) == [before]
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        path.write_text("two")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert find_files(str(path))[0].digest != before.digest


@pytest.mark.parametrize(
    ("pattern", "names"),
    [("", ["a.txt"]), ("/**/*.txt", ["a.txt"]), ("/deep", ["deep/c.txt"]), ("/b.txt", ["b.txt"])],
)
def test_places_are_left_out_unless_they_are_asked_for(data, pattern, names):
    found = find_files(data + pattern, without=[f"{data}/deep/", f"{data}/b.txt", f"{data}/a"])
    assert [file.url for file in found] == [f"{data}/{name}" for name in names]
