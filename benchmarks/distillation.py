"""The distilled Emoception's UA, against the same network without teachers, and its speed."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from benchmarks.clips import get_corpus_name, write_wav_corpus
from benchmarks.encoders import load_recogniser
from benchmarks.pool import remove_labels
from benchmarks.timing import format_comparison, time_function
from sercore import Recogniser, load_corpus
from sercore.audio import Waveform
from sercore.audio.files import read_recording
from sercore.audio.vad import trim_to_speech
from sercore.corpora import is_installed
from sercore.corpora.splits import subsample_clips
from sercore.evaluation import cross_validate
from sercore.methods.distillation import DistillationSystem
from sercore.methods.experiment import Experiment
from sercore.metrics import compute_calibration_error, compute_paired_difference, compute_scores
from sercore.results.formatting import format_interval
from sercore.tables import encode_labels

STUDENT, REFERENCE = "emoception-distilled", "labels alone"
LABEL_SMOOTHING = 0.1


class HardLabelSystem(DistillationSystem):
    """The control: the same network, clips and schedule, with smoothed labels and no teacher."""

    temperature = 1.0

    def compute_soft_labels(self, labelled: pd.DataFrame, paths: pd.Series) -> NDArray[np.float32]:
        class_count = len(self.emotions)
        labels = encode_labels(labelled.loc[paths.index], self.emotions)
        one_hot = np.eye(class_count, dtype=np.float32)[labels]
        return (1 - LABEL_SMOOTHING) * one_hot + LABEL_SMOOTHING / class_count


def run_benchmarks(directory: Path) -> Iterator[str]:
    yield from compare_speed(directory)
    yield from format_scores(dict(cross_validate_variants()))


def cross_validate_variants() -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield each variant's name and predictions, at the `standard` profile."""
    clips = load_corpus(get_corpus_name())
    experiment = Experiment(clips)
    yield "distilled", cross_validate(DistillationSystem(experiment)).predictions
    yield REFERENCE, cross_validate(HardLabelSystem(experiment)).predictions
    if is_installed("crema-d"):
        table = pd.concat([clips, remove_labels(load_corpus("crema-d"))], ignore_index=True)
        folds = [
            replace(fold, training=pd.concat([fold.training, table[len(clips) :]]))
            for fold in experiment.folds
        ]
        result = cross_validate(DistillationSystem(Experiment(table)), folds)
        yield "distilled, with CREMA-D as the pool", result.predictions


def format_scores(variants: dict[str, pd.DataFrame]) -> Iterator[str]:
    """Yield each variant's UA, and its paired difference from `REFERENCE`."""
    for name, predictions in variants.items():
        score = format_interval(compute_scores(predictions).loc["UA"])
        change = compute_paired_difference(predictions, variants[REFERENCE]).loc["UA"]
        yield (
            f"{name}: UA {score}, change {format_interval(change, format_spec='+.1f')}, "
            f"calibration error {compute_calibration_error(predictions):.1%}"
        )


def compare_speed(directory: Path) -> Iterator[str]:
    """Time loaded models on 48 kHz WAV files, and on their detected speech."""
    clips = write_wav_corpus(directory / "audio")
    training = subsample_clips(clips, max_speakers=4, clips_per_class=1)
    for system in (STUDENT, "fast"):  # The speed does not depend on the weights.
        recogniser = Recogniser(system, device="cpu", profile="smoke")
        recogniser.fit(training.path, training.emotion, speakers=training.speaker)
        recogniser.save(directory / system)
    paths = tuple(clips.path[clips.fold <= 2])
    for title, predict in {"file": predict_files, "waveform": predict_speech}.items():
        student, fast = (
            time_function(
                partial(predict, directory / system, paths),
                warm_up=partial(warm_up_model, directory / system, paths),
            )
            for system in (STUDENT, "fast")
        )
        check = f"{len(paths) / student.seconds:.0f} and {len(paths) / fast.seconds:.0f} clips/s."
        label = f"{STUDENT}, {title} to label, {len(paths)} clips"
        yield format_comparison(label, student, "fast", fast, target=5, check=check)


def warm_up_model(model_directory: Path, paths: tuple[str, ...]) -> None:
    """Load the model, and the speech that `predict_speech` takes."""
    predict_files(model_directory, paths[:2])
    load_speech(paths)


def predict_files(model_directory: Path, paths: tuple[str, ...]) -> None:
    load_recogniser(model_directory).predict(list(paths))


def predict_speech(model_directory: Path, paths: tuple[str, ...]) -> None:
    load_recogniser(model_directory).predict_waveform_proba(load_speech(paths))


@cache
def load_speech(paths: tuple[str, ...]) -> list[Waveform]:
    return [trim_to_speech(read_recording(path)) for path in paths]
