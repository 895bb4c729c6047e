"""Execution of a notebook with papermill, in a kernel that another thread can stop."""

import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from subprocess import Popen
from typing import Any, TextIO

import nbformat
import papermill
from jupyter_client.kernelspec import NoSuchKernel
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from traitlets.config import Config

from sercore.errors import SercoreError
from sercore.results.compatibility import hash_cells
from sercore.results.records import read_records
from sercore.utils.paths import write_atomically

UNFINISHED_SUFFIX = ".unfinished.ipynb"
_IMPORT_HINT = (
    "An import from sercore failed. If the notebook was written for an earlier release, update its "
    'imports with the table "Moved imports" in sercore\'s CHANGELOG.md.'
)
# Imports create many long-lived objects, which each full garbage collection scans.
_GC_SETUP = "import gc; gc.set_threshold(200_000)"


class KernelGroup:
    """The kernels of one command, which have additional environment `variables`."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self.is_stopped = False
        self._variables = variables
        self._processes: list[Popen[bytes]] = []

    def stop(self) -> None:
        """Kill the running kernels, and any that starts later."""
        self.is_stopped = True
        for process in self._processes:
            process.kill()

    def make_manager_class(self) -> type[AsyncKernelManager]:
        """Return a kernel manager class whose kernels belong to this group."""
        group = self

        class GroupKernelManager(AsyncKernelManager):
            async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
                if self.ipykernel:
                    setup = f"--IPKernelApp.code_to_run=exec({_GC_SETUP!r}, {{}})"
                    options["extra_arguments"] = [*options["extra_arguments"], setup]
                await super().start_kernel(env={**os.environ, **group._variables}, **options)
                if process := getattr(self.provisioner, "process", None):  # A local kernel.
                    group._processes.append(process)
                if group.is_stopped:
                    group.stop()

        return GroupKernelManager


def read_notebook(path: Path) -> nbformat.NotebookNode:
    """Read a notebook file."""
    try:
        return nbformat.read(path, as_version=4)
    except (ValueError, nbformat.ValidationError) as error:
        raise SercoreError(f"{path} is not a notebook: {error}") from error


def execute_notebook(
    source: Path,
    target: Path,
    parameters: dict[str, Any],
    call: dict[str, Any],
    *,
    kernels: KernelGroup,
    stdout: TextIO,
    stderr: TextIO,
) -> None:
    """Execute `source`, and replace `target` with the result only on success.

    `call` is stored in the notebook's metadata, for `sercore repeat`.
    """
    unfinished = target.with_suffix(UNFINISHED_SUFFIX).absolute()
    started: list[nbformat.NotebookNode] = []
    with tempfile.TemporaryDirectory() as directory:
        temporary_path = Path(directory, target.name)
        try:
            executed = papermill.execute_notebook(
                _escape_path(source),
                _escape_path(temporary_path),
                parameters,
                config=Config({"KernelManager": {"transport_encryption": "auto"}}),
                kernel_manager_class=kernels.make_manager_class(),
                on_notebook_start=lambda notebook: started.append(notebook),
                request_save_on_cell_execute=False,
                progress_bar=False,
                store_widget_state=False,
                stdout_file=stdout,
                stderr_file=stderr,
            )
        except NoSuchKernel as error:
            raise SercoreError(f"{source} cannot run: {error}.") from error
        except (papermill.PapermillExecutionError, DeadKernelError) as error:
            if kernels.is_stopped:
                return
            # papermill saves a notebook whose cell raised, but not one whose kernel died.
            partial = read_notebook(temporary_path) if temporary_path.exists() else started[0]
            _write_notebook(partial, unfinished, call)
            cause = (
                "its kernel died, perhaps for lack of memory"
                if isinstance(error, DeadKernelError)
                else f"{error.evalue} ({error.ename})"
            )
            message = f"{target.stem} failed: {cause}. See {unfinished}"
            hint = f"\n{_IMPORT_HINT}" if _is_sercore_import_error(error) else ""
            raise SercoreError(message + hint) from error
    records = [name for name in read_records(target.parent) if name == target.stem]
    _write_notebook(executed, target, call | {"records": records})
    unfinished.unlink(missing_ok=True)


def _is_sercore_import_error(error: Exception) -> bool:
    return (
        isinstance(error, papermill.PapermillExecutionError)
        and error.ename in ("ImportError", "ModuleNotFoundError")
        and re.search(r"(named|from) 'sercore[.']", error.evalue) is not None
    )


def _escape_path(path: Path) -> str:
    """Escape braces, since papermill treats a path as a format string."""
    return str(path.absolute()).replace("{", "{{").replace("}", "}}")


def _write_notebook(executed: nbformat.NotebookNode, target: Path, call: dict[str, Any]) -> None:
    """Write a notebook with a hash of its cells, so that later edits can be detected."""
    for cell in executed.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if not _is_progress_output(output)]
    executed.metadata.papermill.update(call, output_path=target.name, sources=hash_cells(executed))
    with write_atomically(target) as path:
        nbformat.write(executed, path)


def _is_progress_output(output: nbformat.NotebookNode) -> bool:
    """Return whether `output` is a progress bar update or a cursor movement."""
    if output.get("name") != "stderr":
        return False
    return "\r" in output.text or not output.text.replace("\x1b[A", "").strip()
