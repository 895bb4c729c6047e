import shutil
import subprocess

import pandas as pd
import pytest

from sercore.bootstrap import compare_to_reference
from sercore.metrics import compute_score_table, estimate_metrics
from sercore.results.latex import escape_latex, format_latex

SPECIAL_TEXT = '[1] &%$#_{}~^\\<>|*"` -- σ κ × − ± λ Δ é ñ ż ą ł ß 中'


def make_predictions(predicted):
    return pd.DataFrame({"speaker": [*"aabbcc"], "emotion": [*"xyxyxy"], "predicted": [*predicted]})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<|>", r"\textless{}\textbar{}\textgreater{}"),
        ("~^\\", r"\textasciitilde{}\textasciicircum{}\textbackslash{}"),
        ("σ κ × −", r"$\sigma$ $\kappa$ $\times$ $-$"),
        ("[a]\n--b", "{[}a{]} -{}-b"),
        ("e\u0301中", r"\'{e}{[}U+4E2D{]}"),
    ],
)
def test_special_characters_are_escaped(text, expected):
    assert escape_latex(text) == expected


def test_score_table_has_a_row_per_system_in_percent():
    systems = {"my_net": make_predictions("xxxxxx"), "cnn-lstm": make_predictions("xyxyxy")}
    lines = format_latex(compute_score_table(systems)).splitlines()
    assert lines[2] == r"System & UA (\%) & WA (\%) & Macro-F1 (\%) \\"
    assert lines[4].startswith(r"my\_net & 50.0 {\scriptsize[50.0, 50.0]} & ")
    assert lines[5].startswith("CNN-LSTM & 100.0 ")


def test_comparison_has_signed_differences_and_unscaled_divergences():
    good, poor = (estimate_metrics([make_predictions(text)]) for text in ("xyxyxy", "xxxxxx"))
    variants = {"a": good | {"KL": good["UA"]}, "b": poor | {"KL": poor["UA"]}}
    latex = format_latex(compare_to_reference("a", variants))
    assert r"UA (\%) & a & 100.0 {\scriptsize[100.0, 100.0]} &  \\" in latex
    assert r" & b & 50.0 {\scriptsize[50.0, 50.0]} & $-$50.0 {" in latex
    assert r" & b & 0.500 {\scriptsize[0.500, 0.500]} & $-$0.500 {" in latex


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_special_characters_compile_in_every_position(tmp_path):
    table = pd.DataFrame({SPECIAL_TEXT: SPECIAL_TEXT, "n": 1}, index=[SPECIAL_TEXT, "*"])
    latex = format_latex(table, caption=SPECIAL_TEXT, notes=[SPECIAL_TEXT])
    assert latex.isascii()
    (tmp_path / "table.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{latex}\end{{document}}"
    )
    command = ["pdflatex", "-halt-on-error", "-draftmode", "table.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, input=b"", check=False)
    assert result.returncode == 0, result.stdout
