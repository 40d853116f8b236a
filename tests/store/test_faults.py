"""Object stores behind a proxy that misbehaves."""

import os
import random
import re
import time

import pytest

from orchestrator.errors import InputError, LeaseLostError, StoppedError
from orchestrator.store import lease
from orchestrator.store.filesystem import connect, first_contact, retry_for
from orchestrator.store.folder import Folder
from orchestrator.store.inputs import find_files
from orchestrator.store.listing import Listing
from orchestrator.store.s3 import S3Path, is_s3
from tests.support.proxy import PASSING

PART = 5 << 20  # The least that S3 allows.
LARGE = random.Random(0).randbytes(2 * PART + 1000)
COMPLETION = r"POST .*uploadId"


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr("orchestrator.store.s3._PART_BYTES", PART)
    monkeypatch.setattr("orchestrator.store.folder._PIECE_BYTES", PART)


def open_uploads(url):
    filesystem, path = connect(url)
    bucket, _, prefix = path.partition("/")
    return [
        upload["Key"]
        for upload in filesystem.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix).get("Uploads", [])
    ]


@pytest.mark.parametrize("fault", PASSING)
def test_every_operation_rides_out_frequent_faults(remote, fault):
    url, proxy = remote
    if fault == "throttled" and not is_s3(url):
        pytest.skip("Azure and Google throttle with 503 and 429 only")
    proxy.stall_seconds = 0.05
    proxy.plan(random.Random(0).choices([fault, None, None], k=40))
    folder, content = Folder(url, fence=f"{url}/fence"), os.urandom(30_000)
    stored = folder.write("a/file", content, exclusive=True)
    with folder.writing("b") as stream:
        stream.write(b"b")
    with pytest.raises(FileExistsError):
        folder.write("a/file", b"a rival", exclusive=True)
    assert (stored.read(), folder.read("b"), folder.read_json("absent")) == (content, b"b", None)
    assert (folder.names(), folder.subfolders()) == (["a/file", "b"], ["a"])
    folder.remove("a")
    assert folder.names() == ["b"]
    assert proxy.delivered[fault] >= 2


def test_a_request_that_gets_no_answer_is_given_up_and_sent_again(s3, monkeypatch):
    url, proxy = s3
    monkeypatch.setattr("s3fs.S3FileSystem.read_timeout", 0.5)
    proxy.plan(["stall"])
    with first_contact("no", seconds=0.1):
        assert Folder(url).write("file", b"content").read() == b"content"
    assert proxy.injected == ["stall"]


def test_an_outage_is_no_cache_miss_and_ends_as_a_resumable_stop(remote):
    url, proxy = remote
    Folder(url).write("manifest", b"{}")
    proxy.outage(60)
    with retry_for(0), pytest.raises(StoppedError, match="does not answer"):
        Folder(url).exists("manifest")


def test_a_transfer_that_outlasts_the_patience_is_still_tried_again(s3):
    url, proxy = s3
    proxy.on_request = lambda method, path, body: time.sleep(1.1) or "error" if not proxy.log else None
    with retry_for(1):
        assert Folder(url).write("file", b"content").read() == b"content"
    assert proxy.injected == ["error"]


@pytest.mark.parametrize("fault", ["error", "throttled", "cut_request", "lost_answer"])
def test_a_part_that_fails_is_the_only_one_sent_again(s3, small_parts, fault):
    url, proxy = s3
    proxy.plan([fault], "partNumber=2")
    folder = Folder(url)
    with folder.writing("large") as stream:
        stream.write(LARGE)
    assert [proxy.count(f"partNumber={number}") for number in (1, 2, 3)] == [1, 2, 1]
    assert folder.written["large"].read() == LARGE


@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize("fault", ["error", "lost_answer", "cut_response"])
def test_a_completion_that_fails_or_seems_to_sends_no_part_again(s3, small_parts, fault, exclusive):
    url, proxy = s3
    proxy.plan([fault], COMPLETION)
    assert Folder(url).write("large", LARGE, exclusive=exclusive).read() == LARGE
    assert (proxy.injected, proxy.count("partNumber"), open_uploads(url)) == ([fault], 3, [])


@pytest.mark.cluster  # moto crashes on an upload that it does not know.
def test_an_upload_that_the_server_has_dropped_starts_over(seaweed, small_parts):
    url, proxy = seaweed
    Folder(url).write("large", b"an older file")
    dropped = []

    def drop(method, path, body):
        if method == "POST" and "uploadId" in path and not dropped:
            dropped.append(path)
            Folder(url).abort_uploads()
            return "error"
        return None

    proxy.on_request = drop
    assert Folder(url).write("large", LARGE).read() == LARGE
    assert proxy.count("partNumber") == 6


@pytest.mark.parametrize("content", [b"small", LARGE], ids=["small", "large"])
def test_a_write_is_not_repeated_once_another_driver_has_taken_over(remote, small_parts, content):
    url, proxy = remote
    commit = COMPLETION if is_s3(url) and content is LARGE else "PUT|POST"
    taken = []

    def take_over(method, path, body):
        if re.search(commit, f"{method} {path}") and not taken:
            taken.append(path)
            Folder(url).write("fence", b"{}")
            return "slow_down"
        return None

    proxy.on_request = take_over
    with pytest.raises(LeaseLostError):
        Folder(url, fence=f"{url}/fence").write("file", content)
    assert Folder(url).names() == ["fence"] and not (is_s3(url) and open_uploads(url))


@pytest.mark.parametrize("fault", ["error", "cut_response"])
def test_a_download_asks_again_only_for_the_piece_that_failed(remote, small_parts, tmp_path, fault):
    url, proxy = remote
    stored = Folder(url).write("large", LARGE)
    proxy.plan([None, fault], "GET")
    stored.download(tmp_path / "copy")
    assert ((tmp_path / "copy").read_bytes(), proxy.count("GET")) == (LARGE, 4)


@pytest.mark.parametrize("remote", ["gcs", pytest.param("azure", marks=pytest.mark.cluster)], indirect=True)
@pytest.mark.slow
def test_a_large_upload_to_google_or_azure_sends_only_the_failed_part_again(remote):
    url, proxy = remote
    part = "upload_id=|comp=block&"
    content = bytes(101 << 20)
    proxy.plan([None, "slow_down"], part)
    stored = Folder(url).write("large", content)
    stored.verify()
    served = [request for request in proxy.log if re.search(part, request.path) and not request.fault]
    assert proxy.injected == ["slow_down"] and sum(int(one.headers["Content-Length"]) for one in served) == len(content)


def test_short_and_empty_pages_hide_nothing_and_a_failed_one_is_asked_for_alone(s3):
    url, proxy = s3
    names = [f"data/{number}/file" for number in range(4)]
    for name in names:
        Folder(url).write(name, b"x")
    proxy.plan(["short_page", "empty_page", "error"] * 100, "list-type")
    assert Folder(url).names() == names
    assert proxy.count("list-type") <= 3 * len(names) + 1
    assert [file.url for file in find_files(f"{url}/data/*/file")] == [f"{url}/{name}" for name in names]
    assert [Listing(url).holds_more_than(count) for count in (3, 4)] == [True, False]
    assert proxy.pending


def test_abandoned_uploads_are_aborted_on_every_page_and_in_our_folder_only(s3):
    url, proxy = s3
    for name in ("1/a", "1/b", "1/c", "12/model"):
        place = S3Path(f"{url}/{name}")
        place._call("create_multipart_upload", Key=place.key)
    proxy.plan(["short_page"] * 2)
    Folder(f"{url}/1").abort_uploads()
    assert [key.partition("/")[2] for key in open_uploads(url)] == ["12/model"]


def test_a_refusal_is_reported_at_once_with_its_reason(s3):
    url, proxy = s3
    proxy.outage(60, "denied")
    with pytest.raises(InputError, match="Access Denied"):
        find_files(f"{url}/file")
    assert len(proxy.log) == 2


@pytest.mark.parametrize("fault", ["error", "slow_down"])
def test_a_busy_server_is_never_taken_for_a_wrong_config(remote, monkeypatch, fault):
    url, proxy = remote
    monkeypatch.setattr("orchestrator.store.filesystem._FIRST_CONTACT_SECONDS", 0.05)
    monkeypatch.setattr("orchestrator.store.filesystem.BUSY_AT_FIRST_CONTACT_SECONDS", 0.1)
    proxy.outage(60, fault)
    with pytest.raises(StoppedError), first_contact("as for a model in a bucket"):
        find_files(f"{url}/file")


@pytest.mark.parametrize("fault", ["not_implemented", "unconditional"])
def test_a_server_without_conditional_writes_is_refused_at_once(s3, fault):
    url, proxy = s3
    proxy.outage(60, fault, "PUT")
    with retry_for(2), pytest.raises(InputError, match="conditional writes") as caught:
        lease.hold(Folder(url), print).__enter__()
    assert caught.value.key == "store" and proxy.count("PUT") <= 2
