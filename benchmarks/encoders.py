"""Whisper's embeddings and labels, compared with transformers and with the exact float32 path."""

import io
import shutil
import sys
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.linear_model import RidgeClassifierCV
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.clips import write_wav_corpus
from benchmarks.plain import whisper as plain
from benchmarks.timing import SERCORE, format_comparison, time_command, time_function
from sercore import Recogniser
from sercore.corpora.splits import subsample_clips
from sercore.encoders import encoding
from sercore.encoders.checkpoints import find_checkpoint
from sercore.encoders.embeddings import embed_files
from sercore.encoders.whisper import Whisper
from sercore.metrics import compute_unweighted_accuracy

ENCODER = "whisper-tiny"


def embed_with_sercore(paths: list[str]) -> NDArray[np.float32]:
    hidden = embed_files(paths, ENCODER, device=torch.device("cpu")).parts["hidden"]
    return hidden.swapaxes(0, 1).reshape(len(paths), -1).astype(np.float32)


@cache
def load_recogniser(model_directory: Path) -> Recogniser:
    return Recogniser.load(model_directory, device="cpu")


def label_with_loaded_model(
    model_directory: Path, paths: list[str], *, is_exact: bool
) -> pd.DataFrame:
    """Label `paths`. Only the first call in a process loads the encoder."""
    with mock.patch.object(encoding, "Whisper", partial(Whisper, is_exact=is_exact)):
        return load_recogniser(model_directory).label(paths)


def label_with_sercore(model_directory: Path, paths: list[str]) -> NDArray[np.str_]:
    return Recogniser.load(model_directory, device="cpu").predict(paths)


def label_with_transformers(weights: str, head: Pipeline, paths: list[str]) -> NDArray[np.str_]:
    return head.predict(plain.embed_files(weights, paths))


def run_benchmarks(directory: Path) -> Iterator[str]:
    clips = write_wav_corpus(directory / "audio")
    training = subsample_clips(clips[clips.fold > 2], max_speakers=None, clips_per_class=1)
    test = subsample_clips(clips[clips.fold <= 2], max_speakers=None, clips_per_class=2)
    yield compare_labelling("whisper-base", training, test, directory)
    yield compare_with_exact_path("fast", training, clips[clips.fold <= 2], directory)
    training = subsample_clips(training, max_speakers=3, clips_per_class=1)
    yield compare_with_exact_path("accurate", training, test[::4], directory)
    yield from compare_embeddings_and_commands(clips, directory)


def compare_labelling(
    encoder: str, training: pd.DataFrame, test: pd.DataFrame, directory: Path
) -> str:
    """Time files to labels on both sides, including the loading of the encoder."""
    weights = str(find_checkpoint(encoder).directory)
    embeddings = plain.embed_files(weights, training.path.tolist())
    head = _make_head().fit(embeddings, training.emotion.to_numpy(str))
    model_directory, paths = _train_model(encoder, training, directory), test.path.tolist()
    actual, baseline = (
        time_function(partial(label, paths), warm_up=partial(label, paths[:2]))
        for label in (
            partial(label_with_sercore, model_directory),
            partial(label_with_transformers, weights, head),
        )
    )
    scores = [compute_unweighted_accuracy(test.emotion, run.result) for run in (actual, baseline)]
    title, check = f"{encoder}, file to label, {len(paths)} clips", _check_accuracy(*scores)
    return format_comparison(title, actual, "transformers", baseline, target=20, check=check)


def compare_with_exact_path(
    system: str, training: pd.DataFrame, test: pd.DataFrame, directory: Path
) -> str:
    """Time files to labels with a loaded model, by default and with `Whisper`'s `is_exact`."""
    label = partial(label_with_loaded_model, _train_model(system, training, directory))
    paths = test.path.tolist()
    actual, exact = (
        time_function(
            partial(label, paths, is_exact=is_exact),
            warm_up=partial(label, paths[:2], is_exact=is_exact),
        )
        for is_exact in (False, True)
    )
    agreement = (actual.result.predicted == exact.result.predicted).mean()
    difference = (actual.result.filter(like="p_") - exact.result.filter(like="p_")).abs()
    mean_difference = difference.max(axis=1).mean()
    assert mean_difference < 0.1, f"The probabilities differ by {mean_difference:.2f} on average"
    check = (
        f"{len(paths) / actual.seconds:.3g} and {len(paths) / exact.seconds:.3g} clips/s; "
        f"{agreement:.0%} of predictions agree; a clip's largest difference in probability "
        f"averages {mean_difference:.3f}."
    )
    title = f"{system}, file to label, {len(paths)} clips"
    return format_comparison(title, actual, "exact float32", exact, target=2, check=check)


def compare_embeddings_and_commands(clips: pd.DataFrame, directory: Path) -> Iterator[str]:
    weights = str(find_checkpoint(ENCODER).directory)
    training = subsample_clips(clips[clips.fold > 2], max_speakers=None, clips_per_class=2)
    paths, emotions = training.path.tolist(), training.emotion.to_numpy(str)
    actual, baseline = (
        time_function(partial(embed, paths), warm_up=partial(embed, paths[:2]))
        for embed in (embed_with_sercore, partial(plain.embed_files, weights))
    )
    head = _make_head()
    predict_out_of_fold = partial(
        cross_val_predict, head, groups=training.fold, cv=LeaveOneGroupOut()
    )
    scores = [
        compute_unweighted_accuracy(emotions, predict_out_of_fold(run.result, emotions))
        for run in (actual, baseline)
    ]
    title = f"{ENCODER} embeddings of {len(paths)} clips"
    yield format_comparison(
        title, actual, "transformers", baseline, target=10, check=_check_accuracy(*scores)
    )

    scaler, ridge = head.fit(baseline.result, emotions)
    coefficients = ridge.coef_ / scaler.scale_
    bias = ridge.intercept_ - coefficients @ scaler.mean_
    np.savez(directory / "head.npz", weights=coefficients.T, bias=bias, emotions=ridge.classes_)
    model_directory = _train_model(ENCODER, training, directory)
    for clip_count, repeat_count in ((1, 3), (400, 1)):
        test = clips.sort_values("fold", kind="stable")[:clip_count].sort_values("path")
        (audio := directory / str(clip_count)).mkdir()
        for path in test.path:
            shutil.copy(path, audio)
        script = sys.executable, "-m", plain.__name__, weights, directory / "head.npz", audio
        actual_run = time_command(
            SERCORE, "predict", model_directory, audio, "--device", "cpu", repeat_count=repeat_count
        )
        baseline_run = time_command(*script, repeat_count=repeat_count)
        is_held_out = (test.fold <= 2).to_numpy()
        predictions = [
            pd.read_csv(io.StringIO(run.result)).predicted[is_held_out]
            for run in (actual_run, baseline_run)
        ]
        scores = [
            compute_unweighted_accuracy(test.emotion[is_held_out], labels) for labels in predictions
        ]
        check = _check_accuracy(*scores) if clip_count > 1 else ""
        title = f"sercore predict, {len(test):,} clip(s)"
        yield format_comparison(
            title, actual_run, "a transformers script", baseline_run, target=2, check=check
        )


def _make_head() -> Pipeline:
    return make_pipeline(StandardScaler(), RidgeClassifierCV(np.geomspace(10, 1e4, 7)))


def _train_model(system: str, training: pd.DataFrame, directory: Path) -> Path:
    recogniser = Recogniser(system, device="cpu")
    recogniser.fit(training.path, training.emotion, speakers=training.speaker)
    recogniser.save(directory / system)
    return directory / system


def _check_accuracy(actual: float, baseline: float) -> str:
    assert actual > baseline - 0.05, f"UA {actual:.1%} is over 5 points below {baseline:.1%}"
    return f"Speaker-independent UA {actual:.1%} and {baseline:.1%}."
