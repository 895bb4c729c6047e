"""Every notebook under papermill at the `smoke` profile, and again under nbval."""

import ast
import inspect
import json
import os
import re
import subprocess
import symtable
import sys
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest

from sercore.cli.notebooks import list_bundled_notebooks
from sercore.config import Settings
from sercore.metrics import compute_scores, compute_unweighted_accuracy
from sercore.results.reader import find_runs
from sercore.results.run import Run
from sercore.tables import select_emotion_columns
from tests.miniatures import FACTORIES
from tests.notebook_source import parse_code_cells

NOTEBOOKS = list_bundled_notebooks()
ROOT = Path(__file__).parents[1]


def run_program(program, *arguments, **variables):
    command = [Path(sys.executable).with_name(program), *arguments]
    variables |= {"OMP_NUM_THREADS": "1", "SERCORE_HEADLESS": "1"}
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def check_notebooks(out):
    for path in out.glob("*.ipynb"):
        outputs = [output for cell in read_code_cells(path) for output in cell.outputs]
        assert any("image/png" in output.get("data", {}) for output in outputs)
        assert not [
            output.text for output in outputs if re.search(r"\wWarning: ", output.get("text", ""))
        ]


def check_run(out, corpus):
    assert {path.name for path in out.glob("*.ipynb")} == {path.name for path in NOTEBOOKS}
    check_notebooks(out)
    check_results(out / "figures", corpus)
    record = json.loads((out / "records/03_mcil_stages.json").read_text())
    assert record["inputs"]["corpus"] == corpus
    assert record["weights"]["resnet34"].startswith("timm/resnet34.tv_in1k@")


def read_code_cells(path):
    return [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]


def check_results(figures, corpus):
    """The predictions tables are well formed, and the score tables follow from them."""
    results, tables = figures / "results" / corpus, figures / "tables" / corpus
    for path in results.iterdir():
        table = pd.read_csv(path)
        assert list(table)[:5] == ["clip", "speaker", "fold", "emotion", "predicted"]
        assert table["clip"].is_unique
        np.testing.assert_allclose(select_emotion_columns(table, "p").sum(axis=1), 1, atol=1e-3)
    best = pd.read_csv(tables / "encoders-scores.csv").system.iloc[-1].removesuffix("-adapted")
    for system, name, row in [
        ("mcil", "mcil-scores", ("after", "chosen member")),
        ("best", "encoders-scores", (best,)),
        ("emoception-2-mfcc", "emoception-scores", ("model 2, MFCC",)),
    ]:
        saved = pd.read_csv(tables / f"{name}.csv", index_col=list(range(len(row) + 1)))
        recomputed = compute_scores(pd.read_csv(results / f"{system}.csv"))
        rows = saved[[key[:-1] == row for key in saved.index]]
        np.testing.assert_allclose(rows, recomputed, atol=1e-4)


def check_studies(figures, corpus, papers=("mcil", "emoception")):
    """Each study's UA follows from the stored predictions."""
    for paper in papers:
        tables = figures / "tables" / corpus
        predictions = pd.read_csv(tables / f"{paper}-study-answers.csv")
        for path in tables.glob(f"{paper}-study-*.csv"):
            if (study := path.stem.rpartition("-")[2]) in ("answers", "listeners"):
                continue
            levels = pd.read_csv(path, header=[0, 1], index_col=[0, 1])["level", "value"]
            study_columns = {}
            for variant, measure in levels.index:
                if measure == "UA":
                    columns = [f"{study}: {variant}" if paper == "emoception" else variant]
                elif measure == "mean member's UA":
                    columns = [name for name in predictions if name.startswith(f"{variant}: ")]
                else:
                    continue
                study_columns[variant, measure] = columns
            # A reference variant may have more seeds than the study's other variants.
            seed_count = min(
                predictions.dropna(subset=columns, how="all").repeat.nunique()
                for columns in study_columns.values()
            )
            for key, columns in study_columns.items():
                rows = predictions[predictions.repeat < seed_count].melt(["emotion"], columns)
                rows = rows.dropna()
                assert compute_unweighted_accuracy(rows.emotion, rows.value) == pytest.approx(
                    levels[key], abs=1e-4
                )


def run_smoke(corpus, out, *options):
    run_program("sercore", "run", "--corpus", corpus, "--profile", "smoke", "--out", out, *options)
    return out


def test_every_notebook_runs_on_ravdess(require_corpus, tmp_path):
    require_corpus("ravdess")
    check_run(run_smoke("ravdess", tmp_path, "-p", "studies", "none"), "ravdess")


def test_both_papers_run_on_emodb(require_corpus, tmp_path):
    require_corpus("emodb")
    out = run_smoke("emodb", tmp_path, "-p", "studies", "none", "00", "03", "05")
    assert sorted(path.name[:2] for path in out.glob("*.ipynb")) == ["00", "03", "05"]
    check_notebooks(out)


def test_every_study_runs_with_the_papers_sets_on_a_miniature_of_iemocap(synthetic, tmp_path):
    tree, options = FACTORIES["iemocap"](tmp_path / "tree", synthetic), ["-p", "paper_sets", "true"]
    out = run_smoke(tree, tmp_path / "run", *options, "-p", "studies", "all")
    check_run(out, "iemocap")
    for path in out.glob("0[45]_*.ipynb"):
        printed = [
            output.get("text", "") for cell in read_code_cells(path) for output in cell.outputs
        ]
        assert not re.search(r"Skipped:", "".join(printed))
    check_studies(out / "figures", "iemocap")
    test_clips = pd.read_csv(out / "figures/results/iemocap/recurrent.csv")["clip"]
    assert test_clips.str.contains("impro").all()


@pytest.mark.parametrize(
    ("corpus", "numbers"),
    [("fau-aibo", "00 03 04 07"), ("mas", "00 02 03 08"), ("msp-podcast", "00 04 05")],
)
def test_notebooks_run_on_the_other_miniatures(synthetic, corpus, numbers, tmp_path):
    """Each corpus runs the notebooks that depend on its classes, votes or missing clarity."""
    options = ["-p", "paper_sets", "true", *numbers.split()]
    options += ["-p", "share_speakers", "true"] * (corpus == "mas")
    options += ["-p", "depth", "head"] if corpus == "mas" else []
    out = run_smoke(FACTORIES[corpus](tmp_path / "tree", synthetic), tmp_path / "run", *options)
    assert sorted(path.name[:2] for path in out.glob("*.ipynb")) == numbers.split()
    check_notebooks(out)
    for path in out.glob("03_*.ipynb"):
        text = "".join(
            output.get("text", "") for cell in read_code_cells(path) for output in cell.outputs
        )
        is_frozen = corpus == "mas"
        assert ("No verdict: depth='head'" in text) == is_frozen
        assert ("inner-class distance fell" in text) != is_frozen


def test_nbval_finds_the_same_outputs_from_an_empty_cache(tmp_path, tmp_path_factory):
    """Each cell's text is compared with papermill's, or if tagged with the committed output."""
    executed = run_smoke("synthetic", tmp_path_factory.mktemp("run"))
    check_run(executed, "synthetic")
    for source in NOTEBOOKS:
        notebook = nbformat.read(executed / source.name, as_version=4)
        committed = {cell.source: cell.outputs for cell in read_code_cells(source)}
        for cell in notebook.cells:
            if "any-corpus" in cell.metadata.tags:
                cell.outputs = committed[cell.source]
                assert cell.outputs, f"{source.name} was committed without its outputs"
        nbformat.write(notebook, tmp_path / source.name)
    options = ["--nbval", "--nbval-current-env", "-q", "-p", "no:cacheprovider"]
    report = run_program("pytest", *options, tmp_path, SERCORE_CACHE=str(tmp_path / "cache"))
    cells = sum(len(read_code_cells(executed / source.name)) for source in NOTEBOOKS)
    assert f"{cells} passed" in report


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_committed_notebooks_are_executed_and_hold_no_audio_or_local_path(path):
    cells = read_code_cells(path)
    assert cells[0].metadata.tags == ["parameters"]
    assert [cell.execution_count for cell in cells] == [*range(1, len(cells) + 1)]
    text = re.sub(r'"image/png": ".*"', "", path.read_text())
    profiles = "quick|standard" if path.name.startswith("09") else "standard"
    assert (
        re.search(f"(RAVDESS|CREMA-D), profile ({profiles})", text)
        or "corpus" not in cells[0].source
    )
    assert not re.search(r"<audio|/(home|tmp|Users|root|work)/", text)
    assert path.stat().st_size < 2_000_000


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_only_the_parameters_cell_assigns_a_parameter_of_the_run(path):
    """`Run.from_parameters` would take such a global as a setting when its cell runs again."""
    reserved = {*inspect.signature(Run).parameters, *vars(Settings())} - {"notebook", "overrides"}
    for cell in parse_code_cells(path)[1:] if "Run.from_parameters" in path.read_text() else []:
        symbols = symtable.symtable(ast.unparse(cell), path.name, "exec").get_symbols()
        assigned = {
            symbol.get_name()
            for symbol in symbols
            if (symbol.is_assigned() or symbol.is_imported()) and not symbol.is_comp_iter()
        }
        assert not assigned & reserved


def test_committed_scores_follow_from_the_committed_predictions():
    check_results(ROOT / "figures", "ravdess")
    check_studies(ROOT / "figures", "crema-d")
    check_studies(ROOT / "figures", "ravdess", papers=["emoception"])


def test_committed_ravdess_predictions_are_all_labelled_as_the_standard_profile():
    (run,) = (run for run in find_runs(ROOT) if run.corpus == "ravdess")
    results = [result for stages in run.results.values() for result in stages.values()]
    assert run.label == "RAVDESS, profile standard"
    assert all(result.label.startswith(run.label) for result in results)


def test_documented_crema_d_scores_follow_from_the_committed_predictions():
    (run,) = (run for run in find_runs(ROOT) if run.corpus == "crema-d")
    page, results = (ROOT / "docs/models.md").read_text(encoding="utf-8"), run.results
    for name in ("best", "best-votes"):
        predictions = results[name][""].predictions
        assert (predictions.groupby("speaker").fold.nunique() == 1).all()
        ua = compute_unweighted_accuracy(predictions.emotion, predictions.predicted)
        assert re.search(rf"`{name}\.csv`\) \| \**{100 * ua:.1f}", page)
