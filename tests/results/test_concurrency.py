"""Concurrent notebooks share a directory, and leave a cache that a later kernel can use."""

from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
import torch

from sercore.results import threads
from sercore.results.reader import find_runs
from sercore.results.run import Run


def test_reader_accepts_directory_while_notebook_writes(tmp_path):
    run = Run("writer", corpus="synthetic", profile="smoke", out=tmp_path)

    def write_tables():
        for index in range(40):
            run.save_table(pd.DataFrame({"index": [index]}), "table")

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(write_tables)
        while not future.done():
            find_runs(tmp_path)
        future.result()


@pytest.mark.parametrize(
    ("variable", "seed", "expected"), [("", 0, 1), ("", 1, 4), ("4", 0, 4)], ids=str
)
def test_thread_count_of_cached_run_is_restored(monkeypatch, tmp_path, variable, seed, expected):
    counts = [1]
    monkeypatch.setenv("SERCORE_CACHE", str(tmp_path))
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    monkeypatch.setattr(threads, "threadpool_limits", lambda count: None)
    assert threads.restore_thread_count("03", {"seed": 0}) == 1
    counts.append(4)
    assert threads.restore_thread_count("03", {"seed": seed}) == expected
