"""Helpers for the tests of commands and output directories."""

import nbformat
from click.testing import CliRunner
from nbformat.v4 import new_code_cell, new_notebook

from sercore.cli import main


def invoke_command(*arguments):
    return CliRunner().invoke(main, [*map(str, arguments)])


def write_notebook(path, parameters, body):
    cells = [new_code_cell(parameters, metadata={"tags": ["parameters"]}), new_code_cell(body)]
    kernel = {"name": "python3", "display_name": "Python", "language": "python"}
    nbformat.write(new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
