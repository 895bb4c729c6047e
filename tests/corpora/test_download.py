"""Corpus downloads from a local HTTP server."""

import dataclasses
import hashlib
import shutil
import socket
import threading
import time
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import soundfile

from sercore import corpora, load_corpus
from sercore.corpora import download
from sercore.corpora.layouts.ravdess import RAVDESS
from sercore.corpora.source import Archive
from sercore.errors import UnavailableError


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("SERCORE_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return tmp_path / "data"


@pytest.fixture
def set_ravdess_archive(monkeypatch, data_directory):
    def set_archive(archive):
        source = dataclasses.replace(RAVDESS, archive=archive)
        monkeypatch.setitem(corpora.LAYOUTS, "ravdess", source)

    return set_archive


class FaultyHandler(SimpleHTTPRequestHandler):
    """Responds to each request with the next of `faults`, and serves the file once none remain."""

    def __init__(self, faults, user_agents, *args, **kwargs):
        self.faults, self.user_agents = faults, user_agents
        super().__init__(*args, **kwargs)

    def do_GET(self):
        self.user_agents.append(self.headers["User-Agent"])
        fault = self.faults.pop(0) if self.faults else None
        if fault is None:
            return super().do_GET()
        if isinstance(fault, int):
            return self.send_error(fault)
        if fault.startswith("body"):
            with self.send_head() as file:
                self.wfile.write(file.read(100))
        if fault.endswith("timeout"):
            self.rfile.read(1)  # Blocks until the client disconnects.


@pytest.fixture
def faults():
    return []


@pytest.fixture
def user_agents():
    return []


@pytest.fixture
def delays(monkeypatch):
    """Record the backoff delays instead of sleeping, and shorten the read timeout."""
    monkeypatch.setattr(download, "_READ_SECONDS", 0.5)
    monkeypatch.setattr(time, "sleep", (seconds := []).append)
    return seconds


@pytest.fixture
def served_archive(tmp_path, faults, user_agents):
    """Serve a one-clip RAVDESS archive from a local server."""
    (tmp_path / "tree/Actor_01").mkdir(parents=True)
    soundfile.write(
        tmp_path / "tree/Actor_01/03-01-05-01-01-01-01.wav", np.sin(np.arange(4800)) / 2, 48000
    )
    shutil.make_archive(tmp_path / "speech", "zip", tmp_path / "tree")
    with zipfile.ZipFile(tmp_path / "speech.zip", "a") as archive:
        archive.writestr("../../../escaped.txt", "")
    checksum = hashlib.md5((tmp_path / "speech.zip").read_bytes()).hexdigest()
    handler = partial(FaultyHandler, faults, user_agents, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield Archive(f"http://127.0.0.1:{server.server_port}/speech.zip", f"md5:{checksum}")
        server.shutdown()


@pytest.fixture
def unreachable_archive():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield Archive(f"http://127.0.0.1:{bound_socket.getsockname()[1]}/speech.zip", "md5:0")


def test_download_runs_once_and_logs_licence(
    set_ravdess_archive, served_archive, unreachable_archive, capsys
):
    set_ravdess_archive(served_archive)
    assert load_corpus("ravdess").emotion.tolist() == ["angry"]
    assert "CC BY-NC-SA 4.0" in capsys.readouterr().err
    set_ravdess_archive(unreachable_archive)
    assert len(load_corpus("ravdess")) == 1


def test_extraction_stays_inside_target_directory(
    set_ravdess_archive, served_archive, data_directory
):
    set_ravdess_archive(served_archive)
    corpora.find_corpus("ravdess")
    assert list(data_directory.parent.rglob("escaped.txt")) == [
        data_directory / "ravdess/escaped.txt"
    ]


def test_failed_download_reports_cause_and_leaves_no_files(
    set_ravdess_archive, served_archive, data_directory
):
    failures = {
        "checksum mismatch": dataclasses.replace(served_archive, checksum="md5:0"),
        "HTTP 404": dataclasses.replace(served_archive, url=f"{served_archive.url}.gone"),
    }
    for cause, archive in failures.items():
        set_ravdess_archive(archive)
        with pytest.raises(UnavailableError, match=cause):
            load_corpus("ravdess")
        assert not list(data_directory.iterdir())


@pytest.mark.parametrize(
    "faults", [[429, 503, 500], ["header timeout", 502], ["body timeout", "body truncated"]]
)
def test_transient_faults_are_retried_with_backoff(
    set_ravdess_archive, served_archive, data_directory, faults, user_agents, delays
):
    request_count = len(faults) + 1
    set_ravdess_archive(served_archive)
    corpora.find_corpus("ravdess")
    assert len(list(data_directory.rglob("*.wav"))) == 1
    assert [agent.partition("/")[0] for agent in user_agents] == ["sercore"] * request_count
    assert delays
    assert delays == sorted(set(delays))


@pytest.mark.parametrize(
    ("faults", "cause", "request_count"),
    [([503] * 9, "HTTP 503", 5), ([403] * 9, "HTTP 403", 1), (["body truncated"] * 9, "Error", 5)],
)
def test_retries_are_bounded(
    set_ravdess_archive, served_archive, user_agents, delays, cause, request_count
):
    set_ravdess_archive(served_archive)
    with pytest.raises(UnavailableError, match=cause):
        corpora.find_corpus("ravdess")
    assert len(user_agents) == request_count


def test_refused_connection_fails_without_backoff(set_ravdess_archive, unreachable_archive, delays):
    set_ravdess_archive(unreachable_archive)
    with pytest.raises(UnavailableError, match="ConnectionError"):
        corpora.find_corpus("ravdess")
    assert delays == []


def test_only_default_corpus_falls_back_to_synthetic(
    set_ravdess_archive, unreachable_archive, capsys
):
    set_ravdess_archive(unreachable_archive)
    with pytest.raises(UnavailableError, match=r"Extract http.*SERCORE_DATA"):
        corpora.find_corpus("ravdess")
    assert corpora.find_corpus(None).source.name == "synthetic"
    assert "Running on synthetic speech instead" in capsys.readouterr().err
