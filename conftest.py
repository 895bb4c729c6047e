"""Shared test setup: an isolated cache, and the real and synthetic corpora."""

import logging
import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["TQDM_DISABLE"] = "1"
# pytest's root handler would otherwise keep warnings from stderr, where users see them.
logging.getLogger("sercore").addHandler(logging.lastResort)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SERCORE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def require_corpus():
    """Return a lookup of corpus directories under SERCORE_DATA, which skips if one is absent."""

    def get_corpus_directory(name):
        data_directory = os.environ.get("SERCORE_DATA")
        if not data_directory or not any(Path(data_directory, name).glob("*")):
            pytest.skip(f"SERCORE_DATA does not contain {name}/")
        return Path(data_directory, name)

    return get_corpus_directory


@pytest.fixture(scope="session")
def synthetic(_isolate_cache):
    from sercore import load_corpus

    return load_corpus("synthetic")


@pytest.fixture(autouse=True)
def _restore_headless_variable(monkeypatch):
    """`sercore run` sets this variable, which would otherwise outlive an in-process call."""
    monkeypatch.setenv("SERCORE_HEADLESS", "")
