"""The manual's examples that are marked `<!-- tested -->` run, and its relative links resolve."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.helpers import invoke_command

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^<!-- tested -->\n+```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def read_page(path):
    return path.read_text(encoding="utf-8")


def run_shell_line(line):
    """Run `sercore` in this process, which saves its start-up time, and the rest in a shell."""
    if not (words := shlex.split(line, comments=True)):
        return
    if words[0] == "sercore" and not {">", "|", "&&"} & set(words):
        result = invoke_command(*words[1:])
        assert result.exit_code == 0, f"{line}\n{result.output}\n{result.exception!r}"
    else:
        search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        subprocess.run(line, shell=True, check=True, env=os.environ | {"PATH": search_path})


def list_anchors(path):
    headings = re.findall(r"(?m)^#+ (.*)$", read_page(path))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "<!-- tested -->" in read_page(page)],
    ids=lambda page: page.stem,
)
def test_marked_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples, namespace = EXAMPLE.findall(read_page(page)), {"__name__": "__main__"}
    assert len(examples) == read_page(page).count("<!-- tested -->")
    for language, source in examples:
        if language == "python":
            exec(compile(source, page.name, "exec"), namespace)
        else:
            for line in source.replace("\\\n", " ").splitlines():
                run_shell_line(line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_relative_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)(?:#([^)\s]+))?\)", read_page(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in list_anchors(target), f"{name}#{anchor}"
