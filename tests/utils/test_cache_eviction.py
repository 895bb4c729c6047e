import os
import re
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

import sercore
from sercore import SercoreError
from sercore.cli import main
from sercore.utils import cache_eviction
from sercore.utils.cache import get_or_create_entry, make_cache_key, use_temporary_cache


@pytest.fixture(autouse=True)
def _use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SERCORE_CACHE", str(tmp_path))


def set_age(path, days):
    os.utime(path, (time.time() - days * 86400,) * 2)


def create_entry(name, *, days=0, is_directory=False):
    def write_entry(path):
        if is_directory:
            path.mkdir()
        (path / "part" if is_directory else path).write_bytes(bytes(1000))

    path = get_or_create_entry(name, write_entry)
    set_age(f"{path}.crc", days)
    return path


def list_entries_after_eviction(tmp_path, monkeypatch, limit_bytes):
    monkeypatch.setenv("SERCORE_CACHE_GB", str(limit_bytes / 1e9))
    set_age(tmp_path / ".checked", 1)
    create_entry("maps/newest")
    return {entry.path.name for entry in cache_eviction.list_entries()} - {"newest"}


def test_eviction_removes_least_recently_used_entries(tmp_path, monkeypatch):
    create_entry("networks/a", days=9, is_directory=True)
    create_entry("embeddings/key/b", days=8)
    create_entry("features/c", days=7)
    create_entry("features/d", days=6)
    get_or_create_entry("embeddings/key/b", None)
    assert list_entries_after_eviction(tmp_path, monkeypatch, 2500) == {"b", "d"}
    assert not list((tmp_path / "networks").iterdir())


def test_eviction_spares_recent_entries_and_removes_stale_partial_writes(tmp_path, monkeypatch):
    create_entry("features/a", days=0.5)
    for name, days in {".partial-killed": 2, ".partial-running": 0}.items():
        (tmp_path / "features" / name).mkdir()
        set_age(tmp_path / "features" / name, days)
    assert list_entries_after_eviction(tmp_path, monkeypatch, 0) == {"a", ".partial-running"}


def test_cache_command_lists_and_clears_only_sercore_entries(tmp_path):
    create_entry("features/a")
    create_entry("networks/b", is_directory=True)
    user_files = [tmp_path / name for name in ("thesis.txt", "thesis.txt.crc", "features/user.npy")]
    for path in user_files:
        path.write_text("user data")
    assert re.search(r"networks .* entries: 1\n", CliRunner().invoke(main, ["cache"]).stdout)
    assert "networks" not in CliRunner().invoke(main, ["cache", "--clear"]).stdout
    assert {path for path in tmp_path.rglob("[!.]*") if path.is_file()} == set(user_files)


@pytest.mark.parametrize("text", ["lots", "-1", "nan"])
def test_invalid_size_limit_raises(monkeypatch, text):
    monkeypatch.setenv("SERCORE_CACHE_GB", text)
    with pytest.raises(SercoreError, match="SERCORE_CACHE_GB"):
        create_entry("features/a")


def test_make_cache_key_rejects_kind_that_eviction_does_not_cover():
    with pytest.raises(SercoreError, match="Unknown cache kind 'scratch'"):
        make_cache_key("scratch", get_or_create_entry)


def test_every_cache_kind_is_in_use():
    paths = Path(sercore.__file__).parent.rglob("*.py")
    source = "".join(path.read_text() for path in paths)
    assert set(re.findall(r'make_cache_key\(\s*"(\w+)"', source)) == set(cache_eviction.KINDS)


@pytest.mark.parametrize("is_variable_set", [True, False])
def test_temporary_cache_is_empty_and_restores_environment(monkeypatch, is_variable_set):
    create_entry("features/a")
    if not is_variable_set:
        monkeypatch.delenv("SERCORE_CACHE")
    expected = os.environ.get("SERCORE_CACHE")
    with use_temporary_cache():
        assert not list(cache_eviction.list_entries())
        path = create_entry("features/b")
    assert not path.exists()
    assert os.environ.get("SERCORE_CACHE") == expected
