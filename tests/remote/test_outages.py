"""Servers that are down, slow or not trusted, and hosts that lack the files."""

import os
import shutil
import ssl
import subprocess
import time

import pytest
import tenacity

from mploader import Dataset, Loader, SourceError
from mploader.io.remote import retries
from support import python
from support.remote import SOURCES, source
from support.server import Server

DEFAULTS = {
    name: getattr(retries, name) for name in ("FIRST_WAIT_SECONDS", "_LONGEST_WAIT_SECONDS")
}


def test_by_default_an_outage_of_45_seconds_is_waited_out_and_reported(
    scratch, monkeypatch, caplog
):
    (scratch.folder / "a.txt").write_text("line")
    lines, waits = Dataset.from_text(f"{scratch.url}/a.txt?X-Amz-Signature=hunter2"), []
    for name, value in DEFAULTS.items():
        monkeypatch.setattr(retries, name, value)
    monkeypatch.setattr(retries, "_sleep", waits.append)
    monkeypatch.setattr(retries, "_next_outage_warning", time.monotonic())
    monkeypatch.setattr(
        tenacity.RetryCallState, "seconds_since_start", property(lambda _: sum(waits))
    )
    scratch.fault = lambda handler: 503 if sum(waits) < 45 else None
    for _ in range(10):  # The waits are random.
        waits.clear()
        assert list(Loader(lines, 0)) == ["line"] and sum(waits) >= 45
    assert caplog.text.count("is tried again: the server answered 503") == 1
    assert "hunter2" not in caplog.text


def test_s3fs_does_not_cut_the_wait_for_a_slow_server_short(scratch, monkeypatch):
    monkeypatch.setattr("s3fs.S3FileSystem.read_timeout", 0.01)
    (scratch.folder / "a.txt").write_text("line")
    scratch.latency = 0.1
    lines = Dataset.from_text("s3://bucket/a.txt", storage_options=scratch.s3_options)
    assert list(iter(lines)) == ["line"]


@pytest.mark.parametrize("kind", [*SOURCES, "listed", "store", "arrow"])
def test_files_that_a_workers_host_lacks_are_never_skipped(kind, shards, scratch, monkeypatch):
    shutil.copytree(shards, scratch.folder, dirs_exist_ok=True, copy_function=os.symlink)
    if kind == "listed":
        dataset = Dataset.list_files(f"{scratch.folder}/*.csv").map(os.path.getsize)
    elif kind in ("store", "arrow"):
        Dataset.range(9).save(store := scratch.folder / "store", workers=0)
        dataset = Dataset.load(store) if kind == "store" else Dataset.from_arrow(store / "*.arrow")
    else:
        dataset = source(kind, scratch, "local")
    shutil.rmtree(scratch.folder)
    monkeypatch.setattr("mploader.io.local_versions._MACHINE", "another")
    with pytest.raises(SourceError, match="same paths on every machine"):
        list(iter(dataset.ignore_errors()))


def test_lanes_over_remote_files_move_to_a_worker_that_joins(scratch):
    for name in range(4):
        (scratch.folder / f"{name}.txt").write_text("".join(f"{name} {n}\n" for n in range(50)))
    lines = Dataset.from_text(f"{scratch.url}/*.txt").repeat()
    dataset = lines.map(lambda line: (line, os.getpid())).batch(10).lanes(4)
    with Loader(dataset, 1, start_method="fork") as loader, Loader(dataset, 0) as serial:
        pids = set()
        for step, (got, expected) in enumerate(zip(loader, serial)):
            assert list(got[0]) == list(expected[0])
            if step == 4:
                loader.resize(2)
            if len(pids := pids | set(got[1])) == 2:
                break
            assert step < 20_000


class TlsServer(Server):
    connections = 0

    def get_request(self):
        self.connections += 1
        connection, address = super().get_request()
        return self.context.wrap_socket(connection, server_side=True), address


@pytest.mark.parametrize("scheme", ["https", "s3"])
def test_an_untrusted_certificate_is_not_retried_and_the_advice_works(
    scheme, tmp_path, monkeypatch
):
    command = (
        "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=own"
    )
    command += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out own.pem"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    (tmp_path / "a.txt").write_text("line")
    with TlsServer(tmp_path) as server:
        server.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        server.context.load_cert_chain(tmp_path / "own.pem", tmp_path / "key.pem")
        server.url = server.url.replace("http", "https")
        url, options, variable = f"{server.url}/a.txt", None, "SSL_CERT_FILE"
        if scheme == "s3":
            url, options, variable = "s3://bucket/a.txt", server.s3_options, "AWS_CA_BUNDLE"
        with pytest.raises(SourceError, match=f"certificate is not trusted.*{variable}"):
            Dataset.from_text(url, storage_options=options)
        assert server.connections == 1
        monkeypatch.setenv(variable, str(tmp_path / "own.pem"))
        program = f"print(*Dataset.from_text({url!r}, storage_options={options}))"
        assert python("-c", f"from mploader import Dataset; {program}").stdout == "line\n"
