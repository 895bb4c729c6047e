import errno
import subprocess
import sys

import pytest

from sercore import SercoreError
from sercore.utils.paths import (
    lock_output_directory,
    require_empty_directory,
    require_writable_directory,
    write_atomically,
)

LOCK_HOLDER_SCRIPT = """
import pathlib, sys
from sercore.utils.paths import lock_output_directory
with lock_output_directory(pathlib.Path(sys.argv[1])):
    print("locked", flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("file", "file is not a directory"),
        ("file/a/b", "file is not a directory"),
        ("link", "link is a dangling symbolic link"),
        ("link/a", "link is a dangling symbolic link"),
        ("a/" + "x" * 300, "name too long"),
        ("x" * 300, "name too long"),
    ],
)
def test_require_writable_directory_rejects_invalid_path(tmp_path, name, cause):
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to(tmp_path / "missing")
    with pytest.raises(SercoreError, match=cause):
        require_writable_directory(tmp_path / name)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "link"]


def test_require_writable_directory_rejects_read_only_file_system(tmp_path, monkeypatch):
    def raise_read_only_error(*_):  # File modes do not restrict root.
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr("os.mkdir", raise_read_only_error)
    with pytest.raises(SercoreError, match="Read-only file system"):
        require_writable_directory(tmp_path)


def test_require_writable_directory_creates_nothing(tmp_path):
    for path in (tmp_path, tmp_path / "a" / "a" / "b"):
        require_writable_directory(path)
    assert not any(tmp_path.iterdir())


def test_require_empty_directory_rejects_file_and_non_empty_directory(tmp_path):
    require_empty_directory(tmp_path)
    require_empty_directory(tmp_path / "missing")
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "file"):
        with pytest.raises(SercoreError, match="already exists and is not empty"):
            require_empty_directory(path)


def test_locked_directory_stays_empty_and_can_be_replaced(tmp_path):
    directory = tmp_path / "directory"
    directory.mkdir()
    with lock_output_directory(directory), lock_output_directory(tmp_path / "sibling"):
        assert not any(directory.iterdir())
        with write_atomically(directory) as replacement:
            replacement.mkdir()
        with pytest.raises(SercoreError, match="Another run"), lock_output_directory(directory):
            pass
    assert list(tmp_path.iterdir()) == [directory]


def test_lock_excludes_other_processes_until_holder_is_killed(tmp_path):
    directory, link = tmp_path / "directory", tmp_path / "link"
    link.symlink_to(directory)
    command = [sys.executable, "-c", LOCK_HOLDER_SCRIPT, str(directory)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline().strip() == b"locked"
        with pytest.raises(SercoreError, match="Another run"), lock_output_directory(link):
            pass
        holder.kill()
    with lock_output_directory(directory):
        pass
    assert list(tmp_path.iterdir()) == [link]
