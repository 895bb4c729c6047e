"""Cross-corpus accuracy and calibration of the pretrained model, and of its training recipe."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from benchmarks.noise import NOISE_KINDS, load_babble_speech, write_noisy_copies
from sercore import Recogniser, load_corpus
from sercore.corpora import is_installed
from sercore.corpora.splits import make_cross_corpus_fold
from sercore.evaluation import evaluate, summarise_predictions
from sercore.utils.paths import get_data_directory

ENROLMENT_CLIP_COUNT = 3


def run_benchmarks(directory: Path) -> Iterator[str]:
    names, nemo_table = ["ravdess", "crema-d", "emodb"], get_data_directory() / "nemo" / "data.tsv"
    if not (all(map(is_installed, names)) and nemo_table.exists()):
        yield f"Skipped: it requires {', '.join(names)} and {nemo_table}."
        return
    nemo = write_nemo_manifest(nemo_table, directory)
    model = Recogniser.load("pretrained")
    system, classes = ",".join(model.model.encoders), ",".join(model.classes_)
    for name in ("ravdess", nemo):
        yield from measure_model(model, Path(name).stem, load_corpus(name, classes=classes))
    yield from measure_noise(model, load_corpus("ravdess", classes=classes), directory)
    clips = load_corpus([*names, nemo], classes=classes)
    for title in clips.corpus.unique():
        folds = [make_cross_corpus_fold(clips, clips.corpus == title)]
        yield describe_scores(f"{title} left out", evaluate(clips, system, folds=folds))


def write_nemo_manifest(table: Path, directory: Path) -> str:
    """Convert nEMO's table, and return the manifest's path."""
    manifest = directory / "nemo.csv"
    arguments = ["inspect", str(table), "--column", "path=file_id", "--table", str(manifest)]
    subprocess.run(
        [Path(sys.executable).with_name("sercore"), *arguments],
        check=True,
        stdout=subprocess.DEVNULL,
    )
    return str(manifest)


def predict_clips(model: Recogniser, clips: pd.DataFrame) -> pd.DataFrame:
    """Return a predictions table. A clip without speech is an error, at uniform probabilities."""
    labels = model.label(clips.path, timeline=False).set_axis(clips.index)
    probabilities = labels.filter(regex="^p_").fillna(1 / len(model.classes_))
    return clips[["clip", "speaker", "emotion"]].join([labels.predicted, probabilities])


def measure_model(model: Recogniser, name: str, clips: pd.DataFrame) -> Iterator[str]:
    """Score `model` on all clips, by sex, and before and after enrolling each speaker."""
    predictions = predict_clips(model, clips)
    yield describe_scores(f"pretrained on {name}", predictions)
    for sex, subset in predictions.groupby(clips.sex):
        yield describe_scores(f"  {sex}", subset)
    neutral = clips[clips.emotion == "neutral"].sample(frac=1, random_state=0)
    enrolment = neutral.groupby("speaker").head(ENROLMENT_CLIP_COUNT)
    enrolled = pd.concat(
        predict_clips(model.enrol(enrolment.path[enrolment.speaker == speaker]), subset)
        for speaker, subset in clips.drop(enrolment.index).groupby("speaker")
    )
    yield describe_scores("  without the enrolment clips", predictions.loc[enrolled.index])
    yield describe_scores(f"  enrolled with {ENROLMENT_CLIP_COUNT} neutral clips", enrolled)


def measure_noise(model: Recogniser, clips: pd.DataFrame, directory: Path) -> Iterator[str]:
    """Score `model` with `NOISE_KINDS` in equal proportions."""
    talkers, shuffled = load_babble_speech(), clips.sample(frac=1, random_state=0)
    for snr_db in (20, 10):
        tables = []
        for index, kind in enumerate(NOISE_KINDS):
            subset = shuffled[index :: len(NOISE_KINDS)]
            paths = write_noisy_copies(subset.path.tolist(), kind, snr_db, talkers, directory)
            tables.append(predict_clips(model, subset.assign(path=paths)))
        yield describe_scores(f"pretrained on ravdess at {snr_db} dB", pd.concat(tables))


def describe_scores(name: str, predictions: pd.DataFrame) -> str:
    summary = summarise_predictions(predictions)
    ua, recalls = summary["UA"], " ".join(f"{k} {v:.0%}" for k, v in summary["recall"].items())
    return (
        f"{name}, {len(predictions)} clips: UA {ua['value']:.1%} [{ua['low']:.1%}, "
        f"{ua['high']:.1%}], ECE {summary['calibration_error']:.3f}, "
        f"{summary['share_ambiguous']:.0%} ambiguous, {summary['WA_unambiguous']:.0%} of the rest "
        f"correct; recall {recalls}"
    )
