"""SIGKILL, concurrent processes, corrupt cache entries and a full disk never change a result."""

import os
import resource
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import soundfile

from sercore import extract_features
from sercore.utils.cache import get_or_compute_array

JOB = """
import hashlib, sys
import torch
from sercore import load_corpus
from sercore.config import resolve_settings
from sercore.evaluation import evaluate

torch.set_num_threads(1)
clips = load_corpus(sys.argv[1])
settings = resolve_settings("smoke", bands=40, epochs=2, batch_size=8, crop=True)
for system in ("emoception-2-mfsc", "whisper-tiny:2"):
    table = evaluate(clips, system, device=torch.device("cpu"), settings=settings)
    print(hashlib.sha256(table.to_csv().encode()).hexdigest())
"""


@pytest.fixture(scope="module")
def start_job(synthetic, tmp_path_factory):
    manifest = tmp_path_factory.mktemp("faults") / "clips.csv"
    synthetic.query("speaker < '04'").to_csv(manifest)

    def start_process(cache, **options):
        variables = os.environ | {"SERCORE_CACHE": str(cache)}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(
            [sys.executable, "-c", JOB, manifest], env=variables, **pipes, **options
        )

    return start_process


@pytest.fixture(scope="module")
def reference(start_job, tmp_path_factory):
    """The stdout of two concurrent jobs that share an empty cache, and that cache's directory."""
    cache = tmp_path_factory.mktemp("shared")
    first, second = (job.communicate() for job in [start_job(cache), start_job(cache)])
    assert first[0] == second[0]
    assert len(first[0].split()) == 2, first[1]
    return first[0], cache


def test_repeatedly_killed_job_matches_reference(start_job, reference, tmp_path):
    for pattern in ["features/.partial-*", "networks/*.crc", "embeddings/*/*.crc"]:
        with start_job(tmp_path) as job:
            while not any(tmp_path.glob(pattern)) and job.poll() is None:
                time.sleep(0.005)
            job.kill()
        assert job.returncode == -9
    assert start_job(tmp_path).communicate()[0] == reference[0]


def test_corrupt_cache_entries_are_recomputed(start_job, reference, tmp_path):
    shutil.copytree(reference[1], tmp_path, dirs_exist_ok=True)
    entries = [
        path for path in sorted(tmp_path.rglob("*.*")) if path.suffix not in (".crc", ".lock")
    ]
    for index, path in enumerate(entries):
        content = path.read_bytes()
        midpoint = len(content) // 2
        if "embeddings" not in path.parts or index % 7 == 0:
            path.write_bytes(content[:midpoint] + bytes(midpoint if index % 2 else 0))
    assert start_job(tmp_path).communicate()[0] == reference[0]


def test_full_disk_fails_job_without_partial_files(start_job, tmp_path):
    job = start_job(
        tmp_path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))
    )
    stdout, stderr = job.communicate()
    assert (stdout, job.returncode) == ("", 1)
    assert "File too large" in stderr
    assert not [*tmp_path.glob("features/*.npy"), *tmp_path.glob("*/.partial-*")]


def test_modified_file_with_same_mtime_is_read_again(tmp_path):
    path, tone = tmp_path / "a.wav", np.sin(np.arange(8000) / 5)
    soundfile.write(path, tone / 2, 16000)
    status, original_peak = path.stat(), extract_features([path]).max()
    soundfile.write(path, tone / 20, 16000)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert extract_features([path]).max() == pytest.approx(original_peak - 20, abs=0.01)


def test_valid_cache_entry_is_not_recomputed():
    get_or_compute_array("trial", 2, lambda: [np.ones(2)])
    assert get_or_compute_array("trial", 2, lambda: [np.zeros(2)]).tolist() == [1, 1]
