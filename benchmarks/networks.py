"""Benchmark MCIL and Emoception against plain PyTorch, on the automatically selected device."""

import dataclasses
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from benchmarks.clips import get_corpus_name
from benchmarks.plain import networks as plain
from benchmarks.timing import format_comparison, time_function
from sercore import extract_features, load_corpus, training
from sercore.corpora.splits import (
    ClaritySplit,
    make_speaker_folds,
    split_by_clarity,
    subsample_clips,
)
from sercore.losses import MultiTaskLoss
from sercore.methods import mcil
from sercore.metrics import compute_unweighted_accuracy
from sercore.models.backbones import resolve_committee
from sercore.models.emoception import Emoception
from sercore.tables import encode_labels, sort_emotions
from sercore.training import Dataset, TrainingConfig
from sercore.utils import devices

type Spectrograms = NDArray[np.float32]

DEVICE = devices.select_device()
_ADAM = partial(TrainingConfig, optimiser="adam", batch_size=16)
_MCIL_CONFIGS = (
    _ADAM(learning_rate=1e-3, final_learning_rate=1e-4, epochs=4),
    _ADAM(learning_rate=3e-4, final_learning_rate=3e-5, epochs=4, weight_decay=5e-4),
)
_EMOCEPTION_CONFIG = TrainingConfig(
    optimiser="adadelta", learning_rate=1, final_learning_rate=1, batch_size=32,
    epochs=1 if DEVICE.type == "cpu" else 10,
)  # fmt: skip
_LOSS = MultiTaskLoss(neutral_index=0)


def run_sercore_mcil(
    names: list[str],
    spectrograms: Spectrograms,
    splits: list[ClaritySplit],
    configs: tuple[TrainingConfig, TrainingConfig],
    device: torch.device,
) -> float:
    d1_rows = mcil.list_d1_rows(splits)
    members = [
        mcil.precompute_frozen_features(
            name, spectrograms, depth="middle", device=device, flip_rows=d1_rows
        )
        for name in names
    ]
    first = mcil.train_on_precise_labels(members, splits, config=configs[0], seed=0, device=device)
    second = mcil.train_on_votes(first, mcil.cast_votes(first), config=configs[1], seed=0)
    predictions = pd.concat(mcil.predict_d3(second).predictions)
    return compute_unweighted_accuracy(predictions.emotion, predictions.predicted)


def train_with_sercore(spectrograms: Spectrograms, targets: NDArray[np.int64]) -> float:
    dataset, validation = (
        Dataset(spectrograms[:, None], np.arange(count), targets[:count])
        for count in (len(targets), 1)
    )
    fitted = training.fit_network(
        _create_network(),
        dataset,
        validation,
        loss=_LOSS,
        config=_EMOCEPTION_CONFIG,
        seed=0,
        device=DEVICE,
    )
    return fitted.history.loss.mean()


def train_with_pytorch(spectrograms: Spectrograms, targets: NDArray[np.int64]) -> float:
    inputs, labels = (torch.tensor(values, device=DEVICE) for values in (spectrograms, targets))
    network = plain.TextbookEmoception(_create_network()).to(DEVICE)
    torch.manual_seed(0)  # The dropout masks of `fit_network`.
    return np.mean(
        plain.train_network(network, inputs, labels, inputs[:1], _EMOCEPTION_CONFIG, _LOSS)
    ).item()


def predict_with_sercore(spectrograms: Spectrograms) -> Spectrograms:
    clip_rows = np.arange(len(spectrograms))
    return training.compute_outputs(
        _create_network(), spectrograms[:, None], clip_rows, device=DEVICE
    ).probabilities


def predict_with_pytorch(spectrograms: Spectrograms) -> Spectrograms:
    network = plain.TextbookEmoception(_create_network()).to(DEVICE)
    logits = plain.compute_logits(network, torch.tensor(spectrograms, device=DEVICE))
    return logits[:, :-2].softmax(dim=1).cpu().numpy()


def _create_network() -> Emoception:
    torch.manual_seed(0)
    return Emoception(num_classes=8, bands=128, multitask=True)


def run_benchmarks(directory: Path) -> Iterator[str]:
    is_cpu, peer = DEVICE.type == "cpu", "plain PyTorch"
    clips = load_corpus(get_corpus_name())
    if is_cpu:
        clips = subsample_clips(clips, max_speakers=None, clips_per_class=2)
    else:  # RAVDESS's size, whichever corpus this is.
        clips = pd.concat([clips] * (1440 // len(clips)), ignore_index=True)
        clips["clip"] = clips.index.astype(str)
    spectrograms = extract_features(clips.path, "spectrogram", frames=144, trim=True)
    splits = [split_by_clarity(fold) for fold in make_speaker_folds(clips, max_folds=2)]
    names, warm_up_config = (
        resolve_committee("hub-3"),
        dataclasses.replace(_MCIL_CONFIGS[0], epochs=1),
    )
    warm_up_arguments = (
        names,
        spectrograms[:, :32, :32],
        splits[:1],
        (warm_up_config, warm_up_config),
        DEVICE,
    )
    measured, reference = (
        time_function(
            partial(function, names, spectrograms, splits, _MCIL_CONFIGS, DEVICE),
            warm_up=partial(function, *warm_up_arguments),
        )
        for function in (run_sercore_mcil, plain.run_mcil)
    )
    title = f"MCIL, 3 members and 2 folds of {len(clips)} clips"
    check = f"UA {measured.result:.1%} and {reference.result:.1%}."
    yield format_comparison(
        title, measured, peer, reference, target=4 if is_cpu else 3, check=check
    )
    assert measured.result > reference.result - 0.08

    clips = clips.sample(96 if is_cpu else len(clips), random_state=0)
    spectrograms, targets = (
        extract_features(clips.path),
        encode_labels(clips, sort_emotions(clips.emotion)),
    )
    measured, reference = (
        time_function(
            partial(function, spectrograms, targets),
            warm_up=partial(function, spectrograms[:4], targets[:4]),
        )
        for function in (train_with_sercore, train_with_pytorch)
    )
    title = f"Emoception at the paper's size, {_EMOCEPTION_CONFIG.epochs} × {len(clips)} clips"
    check = f"Mean loss {measured.result:.2f} and {reference.result:.2f}."
    yield format_comparison(
        title, measured, peer, reference, target=2 if is_cpu else 3, check=check
    )
    assert measured.result < 1.25 * reference.result

    predicted, expected = (
        time_function(partial(function, spectrograms), warm_up=partial(function, spectrograms[:4]))
        for function in (predict_with_sercore, predict_with_pytorch)
    )
    max_error = np.abs(predicted.result - expected.result).max()
    assert max_error < 0.02
    check = f"Probabilities within {max_error:.1g}."
    yield format_comparison(
        "Emoception inference on the same clips", predicted, peer, expected, target=2, check=check
    )
