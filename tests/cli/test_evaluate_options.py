"""The options of `sercore evaluate`, mostly with a system that learns only the class prior."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from sercore import EmoceptionSystem, McilSystem, SercoreError, load_corpus
from sercore.cli.settings import resolve_command_settings
from sercore.config import resolve_settings
from sercore.corpora.pool import POOL_SPEAKER, mark_pool_rows
from sercore.corpora.validation import validate_clips
from sercore.evaluation import compare_systems
from sercore.methods import registry
from sercore.methods.experiment import Experiment
from sercore.methods.system import PoolReport, System
from sercore.tables import encode_votes, read_stored
from tests.cli.helpers import invoke_command

SPLITS = {"01": "train", "02": "train", "03": "train", "04": "dev", "05": "test", "06": "test"}


@pytest.fixture(autouse=True)
def rows(synthetic, tmp_path, monkeypatch):
    """Six speakers with six clips each. In each speaker's first clip, the votes are tied."""
    monkeypatch.chdir(tmp_path)
    clips = synthetic[synthetic.emotion.isin(["angry", "sad"]) & synthetic.speaker.isin(SPLITS)]
    rows = clips.groupby(["speaker", "emotion"]).head(3)[["path", "emotion", "speaker"]]
    rows["votes_sad"] = np.where(rows.emotion == "sad", 4, 1)
    rows["votes_sad"] = rows.votes_sad.where(rows.speaker.duplicated(), 2)
    rows["votes_angry"] = 4 - rows.votes_sad
    rows["site"] = np.where(rows.speaker <= "03", "north", "south")
    rows.to_csv("corpus.csv", index=False)
    rows.assign(split=rows.speaker.map(SPLITS)).to_csv("split.csv", index=False)
    for site, subset in rows.groupby("site"):
        subset.to_csv(f"{site}.csv", index=False)
    return rows


@pytest.fixture(autouse=True)
def fitted(monkeypatch):
    """Register the systems `prior` and `pooled`, and return the `(fold, seed)` of each fit."""
    calls = []

    class PriorSystem(System):
        def fit(self, fold):
            calls.append((fold, self.seed))
            self.emotions, labelled = fold.emotions, fold.training.dropna(subset="emotion")
            self.prior = encode_votes(labelled, fold.emotions).mean(axis=0)
            if pool_size := int(mark_pool_rows(fold.training).sum()):
                self.pool_report = PoolReport(pool_size, 0.5, 0.6, True)
            return self

        def predict_proba(self, clips):
            return np.tile(self.prior, (len(clips), 1))

    class PooledSystem(PriorSystem):
        uses_pool = True

    for name, factory in {"prior": PriorSystem, "pooled": PooledSystem}.items():
        monkeypatch.setitem(registry.SYSTEMS, name, registry.SystemSpec(None, factory))
    return calls


def evaluate(*arguments, system="prior", out="scores/a"):
    result = invoke_command("evaluate", *arguments, "--system", system, "--out", out)
    assert result.exit_code == 0, (result.output, result.exception)
    return result.stdout, json.loads(Path(out, "metrics.json").read_text())


def test_vote_scores_include_ties_in_output_and_report():
    for targets in ("labels", "votes", "votes"):
        options = "--label-source", "plurality", "--targets", targets
        output, metrics = evaluate("corpus.csv", *options, out=f"scores/{targets}")
    assert (metrics["clips"], metrics["votes"]["clips"]) == (30, 36)
    assert "on 36 clips, including 6 without a label" in output
    assert metrics["protocol"].endswith("plurality labels, trained on votes")
    assert invoke_command("report", "scores").exit_code == 0
    leaderboard = pd.read_csv("scores/report-files/leaderboard.csv")
    assert leaderboard[["test", "vote_clips"]].to_numpy().tolist() == [[1, 36]] * 2
    for name in ("multilabel_F1", "KL", "JS"):
        actual = leaderboard[[name, f"{name}_low", f"{name}_high"]].iloc[0].tolist()
        assert actual == pytest.approx([*metrics["votes"][name].values()], abs=2e-4)
    assert "KL (nats)" in Path("scores/report.html").read_text(encoding="utf-8")
    latex = Path("scores/report-files/leaderboard-1-votes.tex").read_text()
    assert "\nprior (trained on votes) & " in latex


@pytest.mark.parametrize(
    "options", [("--targets", "votes"), ("--classes", "sad,angry"), ("-p", "clips_each", "9")]
)
def test_only_given_options_are_inputs_and_protect_directory(options):
    default_inputs = evaluate("corpus.csv")[1]["inputs"]
    assert len(default_inputs) == 5
    assert len(evaluate("corpus.csv", *options, out="scores/b")[1]["inputs"]) == 6
    for arguments in [(*options, "--out", "scores/a"), ("--out", "scores/b")]:
        result = invoke_command("evaluate", "corpus.csv", "--system", "prior", *arguments)
        assert "another system configuration" in result.stderr


def test_groups_come_from_extra_manifest_column():
    output, metrics = evaluate("corpus.csv", "--by", "site", "--by", "fold")
    assert "north minus south: UA +0.0 [+0.0, +0.0]" in output
    assert "An interval requires 3 speakers." in output
    assert metrics["by"]["site"]["groups"]["south"]["clips"] == 18


def test_cross_corpus_test_has_validation_set_votes_and_groups(fitted):
    _, metrics = evaluate("north.csv", "--test", "south.csv", "--targets", "votes", "--by", "site")
    ((fold, _),) = fitted
    assert (len(fold.training), len(fold.validation), metrics["votes"]["clips"]) == (12, 6, 18)
    assert set(fold.training.speaker).isdisjoint(fold.validation.speaker)
    assert list(metrics["by"]["site"]["groups"]) == ["south"]


def test_speaker_limit_applies_to_each_corpus(fitted, rows):
    rows[rows.speaker <= "04"].to_csv("first.csv", index=False)
    rows[rows.speaker > "04"].to_csv("second.csv", index=False)
    evaluate("first.csv", "--test", "second.csv", "-p", "speakers", "3")
    ((fold, _),) = fitted
    assert len(fold.training) + len(fold.validation) == 18


def test_pool_is_trained_on_in_every_fold_and_named_in_protocol(fitted, synthetic, monkeypatch):
    pool = synthetic[synthetic.speaker == "07"][:3][["clip", "path"]]
    pool = validate_clips(pool.assign(speaker=POOL_SPEAKER, emotion=np.nan))
    monkeypatch.setattr("sercore.results.run.read_pool", lambda sources: pool)
    output, metrics = evaluate("corpus.csv", "--unlabelled", "audio", system="pooled")
    assert [fold.training.emotion.isna().sum() for fold, _ in fitted] == [3] * 5
    assert "3 unlabelled clips (their speakers are unknown" in metrics["protocol"]
    assert "used in 5 of 5 fold(s)" in output
    without_pool = evaluate("corpus.csv", system="pooled", out="scores/b")[1]
    assert metrics["inputs"]["fingerprint"] == without_pool["inputs"]["fingerprint"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("corpus.csv --by age", "Unknown column 'age'"),
        ("corpus.csv --classes sad,tired", "Unknown class 'tired'"),
        ("corpus.csv --unlabelled missing", "prior cannot use unlabelled audio"),
        ("corpus.csv -p epoch 3", "Unknown parameter 'epoch'"),
        ("corpus.csv -p epochs 3", "-p epochs has no effect on prior"),
        ("corpus.csv -p targets labels --targets votes", "contradicts"),
        ("unvoted.csv --targets votes", "requires listeners' votes"),
        ("unvoted.csv --label-source plurality", "requires listeners' votes"),
        ("unvoted.csv --test south.csv --targets votes", "the training clips have none"),
    ],
)
def test_invalid_options_are_refused_before_training(rows, fitted, arguments, message):
    rows[rows.site == "north"][["path", "emotion", "speaker"]].to_csv("unvoted.csv", index=False)
    result = invoke_command("evaluate", *arguments.split(), "--system", "prior", "--out", "out")
    assert (result.exit_code, fitted) == (1, [])
    assert message in result.stderr


def test_options_resolve_to_settings():
    settings = resolve_command_settings(
        "mcil", profile="quick", parameters={"mcil_folds": 1}, targets="votes", uses_pool=True
    )
    assert settings == resolve_settings(
        "quick", mcil_folds=1, targets="votes", validate_pool=True, self_training=True
    )


@pytest.mark.parametrize(
    ("system", "parameters"),
    [
        ("mcil", {"epochs": 3}),
        ("mcil", {"committee": "fast,whisper-tiny:1", "precise_epochs": 3}),
        ("capsules", {"rival_epochs": 3, "epochs": 3}),
        ("emoception-2-mfsc", {"auxiliary_weight": 1, "learning_rate": 0.1}),
        ("emoception-distilled", {"student_steps": 3, "epochs": 3}),
        ("cnn-lstm", {"epochs": 3, "width": 0.5}),
        ("fast", {"validate_pool": False}),
    ],
)
def test_parameter_without_effect_is_refused(system, parameters):
    with pytest.raises(SercoreError, match=f"-p {[*parameters][-1]} has no effect on {system}"):
        resolve_command_settings(system, parameters=parameters)


def test_mcil_is_scored_on_all_clips_of_test_split():
    options = "--profile", "smoke", "-p", "committee", "resnet18,mobilenet_v2"
    _, metrics = evaluate("split.csv", *options, system="mcil")
    assert "D3" not in metrics["protocol"]
    speakers = read_stored(Path("scores/a/predictions.csv")).speaker
    assert speakers.value_counts().to_dict() == {"05": 4, "06": 4}


def test_comparison_accepts_names_instances_and_factories(fitted):
    clips = load_corpus("corpus.csv")
    experiment, factory = Experiment(clips, "smoke"), registry.SYSTEMS["prior"].factory
    systems = {"name": "prior", "instance": factory(experiment), "factory": factory}
    table = compare_systems(systems, reference="factory", seeds=[3, 4], metrics=["UA", "KL"])
    assert table.index.tolist() == [(name, metric) for name in systems for metric in ("UA", "KL")]
    assert [seed for _, seed in fitted] == [3, 3, 4, 4] * 3
    assert not table["change"].any(axis=None)
    with pytest.raises(SercoreError, match="Unknown reference"):
        compare_systems(systems, reference="other")
    with pytest.raises(SercoreError, match="same clips"):
        compare_systems(systems, Experiment(clips[:24]))


@pytest.mark.parametrize(("targets", "expected_count"), [("labels", 15), ("votes", 18)])
def test_ties_are_trained_on_only_with_vote_targets(fitted, targets, expected_count):
    _, metrics = evaluate("split.csv", "--label-source", "plurality", "--targets", targets)
    ((fold, _),) = fitted
    assert fold.training.emotion.count() == expected_count
    assert (len(fold.validation), metrics["clips"], metrics["votes"]["clips"]) == (5, 10, 12)


def test_pool_excludes_clips_that_the_selection_omits(rows, fitted, synthetic):
    pool = [*rows.path[rows.speaker == "06"], synthetic.query("speaker == '12'").path.iloc[0]]
    options = [f"--unlabelled={path}" for path in pool]
    _, metrics = evaluate("split.csv", "-p", "clips_each", "1", *options, system="pooled")
    ((fold, _),) = fitted
    assert fold.training.path[mark_pool_rows(fold.training)].tolist() == pool[-1:]
    assert metrics["inputs"]["parameters"] == {"clips_each": 1}


@pytest.mark.parametrize("options", [[], ["-p", "self_training", "true"]])
def test_probe_self_trains_on_unlabelled_rows_only_on_request(options):
    output, metrics = evaluate(
        "split.csv", "--label-source", "plurality", *options, system="whisper-tiny:1"
    )
    clip_counts = [report["clip_count"] for report in metrics.get("pool", {}).values()]
    assert clip_counts == ([3] if options else [])
    assert ("Semi-supervised" in output) == bool(options)


def test_comparison_refuses_invalid_arguments_before_training(fitted):
    clips = load_corpus("corpus.csv").drop(columns=["votes_sad", "votes_angry"])
    experiment = Experiment(clips, "smoke")
    network = EmoceptionSystem(experiment, loss=lambda logits, targets: logits)
    committee = McilSystem(experiment, pseudo_label_rule=lambda probabilities: probabilities)
    soft_label_system = registry.SYSTEMS["prior"].factory(
        Experiment(clips, resolve_settings("smoke", targets="votes"))
    )
    for system, options, message in [
        (network, {}, "scalar tensor"),
        (committee, {}, "soft labels of shape"),
        (soft_label_system, {}, "requires votes"),
        (lambda experiment, seed: None, {}, "must return a System"),
        ("prior", {"metrics": "KL"}, "KL requires listeners' votes"),
        ("prior", {"seeds": 3}, "seeds must be"),
    ]:
        with pytest.raises(SercoreError, match=message):
            compare_systems({"first": "prior", "second": system}, experiment, **options)
    assert not fitted
