import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator.errors import DamagedError, InputError
from orchestrator.store.cache import FileCache
from orchestrator.store.filesystem import connect, redacted, without_secrets
from orchestrator.store.folder import Folder


def test_a_failed_write_publishes_nothing(any_store):
    folder = Folder(any_store)
    with pytest.raises(RuntimeError), folder.writing("file") as stream:
        stream.write(b"half")
        raise RuntimeError
    assert (folder.names(), folder.written) == ([], {})


def test_what_another_process_wrote_is_seen_at_once(bucket):
    import boto3

    folder = Folder(bucket)
    folder.write("old", b"1")
    assert folder.names() == ["old"]
    for name in ("old", "new"):
        boto3.client("s3").put_object(Bucket=bucket.removeprefix("s3://"), Key=name, Body=b"longer")
    assert (folder.names(), folder.read("old")) == (["new", "old"], b"longer")


def test_only_one_exclusive_writer_wins(any_store):
    folder = Folder(any_store)
    folder.write("manifest", b"first", exclusive=True)
    with pytest.raises(FileExistsError):
        folder.write("manifest", b"second", exclusive=True)
    assert folder.read("manifest") == b"first"


def test_a_link_whose_answer_was_lost_counts_and_a_disk_without_links_is_named(tmp_path, monkeypatch):
    link, folder = os.link, Folder(str(tmp_path))
    monkeypatch.setattr(os, "link", lambda *paths: [link(*paths) for _ in range(2)])
    assert folder.write("manifest", b"first", exclusive=True).read() == b"first"
    monkeypatch.setattr(os, "link", lambda source, target: link(tmp_path, target))  # No system links a folder.
    with pytest.raises(InputError, match="hard links"):
        folder.write("other", b"first", exclusive=True)


@pytest.mark.parametrize("name", ["a b+c", "a#1", "a?x=1", "100%25", "a@b:c", "é/中"])
def test_any_name_is_a_name(any_store, name):
    folder = Folder(any_store)
    stored = folder.write(name, bytearray(b"content"))
    assert (folder.names(), folder.exists(name), folder.exists("a"), stored.read()) == ([name], True, False, b"content")
    folder.write(name, b"").verify()
    folder.remove(name)
    assert folder.names() == []


@pytest.mark.parametrize("content", [b"conten", b"contenT", b"contents", None])
def test_a_changed_file_is_named(any_store, content):
    folder = Folder(any_store)
    stored = folder.write("a/file", b"content")
    assert stored.read() == b"content"
    folder.write("a/file", content) if content else folder.remove("a")
    for use in (stored.read, stored.verify):
        with pytest.raises(DamagedError, match="a/file"):
            use()


def test_removing_a_folder_spares_its_namesakes(any_store):
    folder = Folder(any_store)
    for name in ("work/a", "work/b/c", "workshop", "work[1]/d"):
        folder.write(name, b"x")
    folder.remove("work")
    assert folder.names() == ["work[1]/d", "workshop"]
    assert set(folder.subfolders()) - {"work"} == {"work[1]"}


def test_a_large_file_goes_up_in_parts(bucket, tmp_path):
    folder, block = Folder(bucket), os.urandom(1 << 20)
    with folder.writing("large") as stream:
        for _ in range(105):
            stream.write(block)
    filesystem, path = connect(folder.url_of("large"))
    assert filesystem.info(path)["ETag"].endswith('-3"')
    folder.written["large"].download(tmp_path / "copy")
    assert (tmp_path / "copy").stat().st_size == 105 << 20


def test_the_cache_keeps_to_its_limit_and_serves_more_than_fits(bucket, tmp_path):
    contents = [os.urandom(1000) for _ in range(8)]
    files = [Folder(bucket).write(str(number), content) for number, content in enumerate(contents)]
    caches = [FileCache(tmp_path, 3000) for _ in range(2)]

    def read_all(cache):
        return [cache.open(file)[:] for file in files * 2]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(read_all, caches)) == [contents * 2] * 2
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) == 3000


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "https://ann:pw@host/a?X-Amz-Signature=abc&part=2&token=t",
            "https://***@host/a?X-Amz-Signature=***&part=2&token=***",
        ),
        ("see https://me:p@ss'w0rd@host/x?auth=1&pwd=2 now", "see https://***@host/x?auth=***&pwd=*** now"),
        ("s3://AKIA:abc/def@bucket/key", "s3://***@bucket/key"),
        ("https://tokenonly@host", "https://***@host"),
        ("http://host:8080/@ann?keyword=a ann@example.org", None),
        ("hf://datasets/team/set@main/a", None),
    ],
)
def test_secrets_are_taken_out_of_urls(text, expected):
    assert without_secrets(text) == (expected or text)


def test_secrets_are_taken_out_of_settings_by_their_key():
    settings = {"comet": {"api_key": "k"}, "a.b.password": "p", "mask_token": "[MASK]", "text": '<a href="x?key=1">'}
    expected = {
        "comet": {"api_key": "***"},
        "a.b.password": "***",
        "mask_token": "[MASK]",
        "text": '<a href="x?key=***">',
    }
    assert redacted(settings) == expected


def test_a_range_beyond_the_end_of_a_truncated_file_is_damage(any_store):
    stored = Folder(any_store).write("file", b"0123456789")
    Folder(any_store).write("file", b"01")
    with pytest.raises(DamagedError, match="file is damaged"):
        stored.read_range(5, 10, "any")
