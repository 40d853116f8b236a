"""What is particular to FTP, Azure and Google Cloud Storage."""

import logging
import os
import re
import sys
import threading

import pytest

from orchestrator.errors import InputError
from orchestrator.store.filesystem import first_contact, redacted, without_secrets
from orchestrator.store.folder import Folder
from orchestrator.store.inputs import find_files, open_input
from orchestrator.store.remote import read_range
from tests.support.emulators import ACCOUNT, ACCOUNT_KEY, with_key, with_sas

DATA = os.urandom(3 << 20)


@pytest.fixture
def ftp(tmp_path, short_pauses):
    """The address of `tmp_path`, and a list of (command, reply) that the server gives once. No reply hangs up."""
    from pyftpdlib.authorizers import DummyAuthorizer
    from pyftpdlib.handlers import FTPHandler
    from pyftpdlib.servers import FTPServer

    class Handler(FTPHandler):
        authorizer, auth_failed_timeout = DummyAuthorizer(), 0

        def process_command(self, command, *arguments, **keywords):
            if not (faults and re.fullmatch(faults[0][0].replace(" ", " .*"), f"{command} {arguments[0]}")):
                return super().process_command(command, *arguments, **keywords)
            return self.respond(reply) if (reply := faults.pop(0)[1]) else self.close()

    faults, stopping = [], threading.Event()
    Handler.authorizer.add_user("ann", "pass-word", str(tmp_path))
    for name, data in {"a/1.txt": b"one", "b/2.txt": DATA}.items():
        Folder(str(tmp_path)).write(name, data)
    server = FTPServer(("127.0.0.1", 0), Handler)

    def serve():
        while not stopping.is_set():
            server.ioloop.loop(0.01, blocking=False)
        server.close_all()

    (thread := threading.Thread(target=serve)).start()
    yield f"ftp://ann:pass-word@127.0.0.1:{server.address[1]}", faults
    stopping.set()
    thread.join()


def test_files_on_an_ftp_server_keep_their_host(ftp, tmp_path):
    url, _ = ftp
    found, local = find_files(f"{url}/*/*.txt"), find_files(str(tmp_path))
    assert [(file.url, file.digest) for file in found] == [
        (file.url.replace(str(tmp_path), url), file.digest) for file in local
    ]
    with open_input(found[1].url) as stream:
        assert stream.read() == DATA
    assert read_range(found[1].url, 1000, 10) == DATA[1000:1010] and found[1].is_unchanged()


@pytest.mark.parametrize("reply", ["450 Busy.", None])
@pytest.mark.parametrize("command", ["MLSD /b", "RETR /2.txt"])
def test_an_ftp_server_that_fails_once_hides_no_file(ftp, command, reply):
    url, faults = ftp
    faults.append((command, reply))
    assert [file.size for file in find_files(url)] == [3, len(DATA)]
    assert not faults


def test_what_an_ftp_server_refuses_is_reported_without_the_password(ftp):
    url, faults = ftp
    faults += [("MLSD /b", "550 Not for you."), *[("LIST /b", "550 Not for you.")] * 2]
    with pytest.raises(InputError, match="550 Not for you") as folder:
        find_files(url)
    with pytest.raises(InputError, match="530") as login:
        find_files(url.replace("pass-word", "pass-phrase"))
    assert "pass-" not in f"{folder.value}{login.value}"


@pytest.mark.parametrize(("url", "module", "extra"), [("gs://a/b", "gcsfs", "gcs"), ("az://a/b", "adlfs", "azure")])
def test_a_missing_extra_is_named(monkeypatch, url, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"pip install '\.\[{extra}\]'"):
        find_files(url)


@pytest.mark.parametrize(
    "url",
    ["abfs://data@account.dfs.core.windows.net/a", "abfss://data@account/a", "hf://gpt2@main", "ftp://ann@host/a"],
)
def test_a_name_before_the_host_is_no_password(url):
    assert without_secrets(url) == url
    assert "pass" not in without_secrets(url.replace("@", ":pass@"))


def test_azures_secrets_are_taken_out_of_texts_and_settings():
    assert without_secrets(with_key("http://host")) == with_key("http://host", "***")
    assert without_secrets(with_sas("http://host")).endswith(";SharedAccessSignature=***")
    names = [f"AZURE_STORAGE_{name}" for name in ("ACCOUNT_KEY", "SAS_TOKEN", "CONNECTION_STRING", "CLIENT_SECRET")]
    assert redacted(dict.fromkeys(names, "x")) == dict.fromkeys(names, "***")


@pytest.mark.cluster
@pytest.mark.parametrize("scheme", ["abfs", "abfss"])
def test_the_container_may_stand_before_the_account(azure, monkeypatch, scheme):
    url, proxy = azure
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", with_key(proxy.url))
    long = url.replace("az://models", f"{scheme}://models@{ACCOUNT}.dfs.core.windows.net")
    Folder(long).write("a/file", b"content")
    assert Folder(url).read("a/file") == b"content"
    assert [file.url for file in find_files(f"{long}/*/f*")] == [f"{long}/a/file"]
    with pytest.raises(InputError, match="another account"):
        Folder(long.replace(f"@{ACCOUNT}", "@other")).write("file", b"content")


@pytest.mark.cluster
@pytest.mark.parametrize("case", ["wrong key", "read only", "malformed", "outage", "in the address"])
def test_no_failure_in_azure_shows_a_secret(azure, monkeypatch, caplog, case):
    url, proxy = azure
    sas, wrong_key = with_sas(proxy.url, "rl"), ACCOUNT_KEY[::-1].lstrip("=")[:32]
    text = {"wrong key": with_key(proxy.url, wrong_key), "malformed": f"AccountKey={wrong_key};nonsense"}.get(case, sas)
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
    monkeypatch.setattr("orchestrator.store.filesystem._FIRST_CONTACT_SECONDS", 0.05)
    caplog.set_level(logging.WARNING)
    proxy.outage(60 if case == "outage" else 0)
    url += f"?{sas.partition('Signature=')[2]}" * (case == "in the address")
    with pytest.raises(InputError) as caught, first_contact(f"{url} cannot be written", seconds=0.2):
        Folder(url).write("file", b"content")
    shown = f"{caught.value}{caplog.text}"
    assert wrong_key not in shown and sas.partition("sig=")[2][:12] not in shown
    assert len(proxy.log) <= 1 or case == "outage"


def test_google_is_asked_to_write_only_if_nothing_is_there(gcs):
    url, proxy = gcs
    Folder(url).write("file", b"content", exclusive=True)
    assert proxy.count("POST .*ifGenerationMatch=0") == proxy.count("POST") == 1


def test_googles_refusal_is_no_outage(gcs):
    url, proxy = gcs
    proxy.outage(60, "denied")
    with pytest.raises(PermissionError, match="Access Denied"):
        Folder(url).read("file")
    assert len(proxy.log) == 1
