import re
from html.parser import HTMLParser

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.stats

from sercore.metrics import compute_paired_difference, compute_scores, estimate_metric
from sercore.results.leaderboard import make_leaderboard
from sercore.results.reader import find_runs
from sercore.results.run import Run
from sercore.tables import encode_labels, make_predictions_table, sort_emotions
from tests.cli.helpers import invoke_command

MARKUP = "<script>alert(1)</script> & 5%_"


@pytest.fixture(scope="module")
def sweep(tmp_path_factory, synthetic):
    """A sweep's directory, and its predictions by system and seed."""
    directory, tables = tmp_path_factory.mktemp("runs") / "sweep", {}
    for seed in (0, 1):
        run = Run(
            "simulated", corpus="synthetic", profile="quick", out=directory / str(seed), seed=seed
        )
        run.update_record(label=MARKUP)
        rng, emotions = np.random.default_rng(seed), sort_emotions(run.clips.emotion)
        for name, margin, step in [
            ("good", 2, 1),
            ("poor", 1, 1),
            ("good-adapted", 3, 1),
            ("half", 4, 2),
        ]:
            clips = run.clips[::step].sample(frac=1, random_state=rng)
            logits = margin * np.eye(5)[encode_labels(clips, emotions)]
            logits += rng.normal(size=logits.shape)
            tables[name, seed] = make_predictions_table(clips, logits, emotions, fold=1)
            run.save_predictions(tables[name, seed], name)
    run.save_table(pd.DataFrame({"UA_x": [0.5]}, index=pd.Index(["=a&b"], name="system")), "scores")
    run.save_figure(plt.figure(figsize=(1, 1)), "plot")
    (directory / "2").mkdir()
    (directory / "2" / "error.txt").write_text(MARKUP)
    return directory, tables


def test_leaderboard_groups_by_test_set_and_averages_seeds(sweep):
    directory, tables = sweep
    leaderboard = make_leaderboard(find_runs(directory.parent)).set_index("system")
    assert leaderboard.test.to_dict() == {"good": 1, "poor": 1, "good-adapted": 1, "half": 2}
    assert list(leaderboard.index[:3]) == ["good", "poor", "good-adapted"]
    seed_scores = [compute_scores(tables["poor", seed]).at["UA", "value"] for seed in (0, 1)]
    expected = [2, np.mean(seed_scores), np.std(seed_scores, ddof=1)]
    assert leaderboard.loc["poor", ["seeds", "UA", "UA_seed_deviation"]].tolist() == pytest.approx(
        expected
    )

    row = make_leaderboard(find_runs(directory / "0")).set_index("system").loc["poor"]
    paired = compute_paired_difference(tables["poor", 0], tables["good", 0]).loc["UA"]
    assert row.filter(like="difference").tolist() == pytest.approx(paired.tolist())
    assert row.filter(regex="^F1").tolist() == pytest.approx(
        compute_scores(tables["poor", 0]).loc["F1"].tolist()
    )


def test_leaderboard_intervals_include_seed_variance(sweep):
    directory, tables = sweep
    row = make_leaderboard(find_runs(directory)).set_index("system").loc["poor"]
    poor, good = (estimate_metric([tables[name, 0], tables[name, 1]]) for name in ("poor", "good"))
    assert row[["UA", "UA_low", "UA_high"]].tolist() == pytest.approx(
        poor.compute_interval().tolist()
    )
    assert row.filter(like="difference").tolist() == pytest.approx(
        (poor - good).compute_interval().tolist()
    )


def test_different_seeds_give_welch_interval(tmp_path):
    """All speakers have the same score, so the difference's interval is Welch's over the seeds."""
    correct_counts = {"good": {0: 5, 1: 4, 2: 5}, "poor": {1: 1, 3: 3}}
    for system, counts in correct_counts.items():
        for seed, count in counts.items():
            out = tmp_path / f"{system}{seed}"
            run = Run("trial", corpus="synthetic", profile="smoke", out=out, seed=seed)
            table, emotions = (
                run.clips[["clip", "speaker", "emotion"]],
                sort_emotions(run.clips.emotion),
            )
            predicted = table.emotion.where(table.emotion.isin(emotions[:count]), emotions[0])
            run.save_predictions(table.assign(predicted=predicted), system)
    row = make_leaderboard(find_runs(tmp_path)).set_index("system").loc["poor"]
    welch = scipy.stats.ttest_ind([0.2, 0.6], [1, 0.8, 1], equal_var=False).confidence_interval()
    assert row[["difference_low", "difference_high"]].tolist() == pytest.approx(
        np.clip(welch, -1, 1)
    )


def test_report_is_self_contained_and_escapes_text(sweep):
    directory, _ = sweep
    for _ in range(2):
        assert invoke_command("report", directory).exit_code == 0
    page, tags, texts = (directory / "report.html").read_text(encoding="utf-8"), [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(page)
    assert "script" not in tags
    assert {MARKUP, f"2: {MARKUP}"} <= set(texts)
    assert "significantly lower" in page
    assert [link[:15] for link in re.findall(r'(?:src|href)="(.*?)"', page)] == ["data:image/png;"]

    export_directory = directory / "report-files"
    assert len(pd.read_csv(export_directory / "leaderboard.csv")) == 4
    assert r"\& 5\%\_" in (export_directory / "leaderboard.tex").read_text()
    assert "\n=a\\&b & 0.500 " in (export_directory / "1/synthetic/scores.tex").read_text()
    assert (export_directory / "1/synthetic/plot.pdf").read_bytes().startswith(b"%PDF")

    (directory / "report.html").write_text("user content")
    assert "not overwritten" in invoke_command("report", directory).stderr
    assert "no run" in invoke_command("report", export_directory).stderr
