"""Evaluate a trained committee at controlled signal-to-noise ratios (SNRs)."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sercore import audio
from sercore.audio.features import FeatureSettings, cache_windows, compute_windows
from sercore.corpora.splits import subsample_clips
from sercore.methods import mcil
from sercore.methods.experiment import Experiment
from sercore.tables import make_predictions_table, select_emotion_columns
from sercore.training import derive_seed
from sercore.utils.cache import make_cache_key
from sercore.utils.progress import track_progress

SNRS = (-30, -15, 0, 15, 30, 45, 60)
"""In dB, from chance-level accuracy to almost clean speech."""
COMMITTEE = "committee"
"""The key of the members' mean probabilities, beside the members' names."""


def add_white_noise(waveform: audio.Waveform, snr: float, *, seed: int) -> audio.Waveform:
    """Add Gaussian white noise `snr` dB below the mean power of `waveform`."""
    noise = np.random.default_rng(seed).standard_normal(len(waveform), dtype=np.float32)
    return waveform + noise * np.float32(waveform.std() * 10 ** (-snr / 20))


def predict_at_snrs(
    experiment: Experiment, stages: Mapping[str, mcil.TrainedCommittee]
) -> dict[str, dict[str, pd.DataFrame]]:
    """Return `predict_trials` by stage, for D3's clips at each of `SNRS`. `clarity` is the SNR."""
    settings = experiment.settings
    test_clips = pd.concat(split.d3.assign(fold=split.number) for split in experiment.splits)
    # The folds are already assigned, so subsample by speaker even in a speaker-dependent split.
    test_clips = test_clips.drop(columns="random_group", errors="ignore")
    clips = subsample_clips(test_clips, max_speakers=None, clips_per_class=settings.noisy_clips)
    spectrograms = _extract_noisy_windows(clips, experiment.get_feature_settings("spectrogram"))
    trials = clips.drop(columns="clarity").merge(pd.Series(SNRS, name="clarity"), how="cross")
    members = [
        mcil.precompute_frozen_features(
            member.name, spectrograms, depth=settings.depth, device=experiment.device, flip_rows=[]
        )
        for member in experiment.get_members()
    ]
    return {
        stage: predict_trials(dataclasses.replace(committee, members=members), trials)
        for stage, committee in stages.items()
    }


def predict_trials(
    committee: mcil.TrainedCommittee, trials: pd.DataFrame
) -> dict[str, pd.DataFrame]:
    """Predict each trial with the networks of its fold.

    Parameters
    ----------
    trials
        A clip table with `fold` and `clarity`, indexed by row of the members' features.

    Returns
    -------
    predictions
        A predictions table with `clarity` for each member, and for `COMMITTEE`.
    """
    splits = [
        dataclasses.replace(split, d3=trials[trials.fold == split.number])
        for split in committee.splits
    ]
    trials = pd.concat([split.d3 for split in splits], ignore_index=True)
    tables = mcil.predict_d3(dataclasses.replace(committee, splits=splits)).predictions
    mean = np.mean([select_emotion_columns(table, "p") for table in tables.values()], axis=0)
    tables[COMMITTEE] = make_predictions_table(trials, mean, splits[0].emotions, fold=trials.fold)
    return {name: table.assign(clarity=trials.clarity) for name, table in tables.items()}


def _extract_noisy_windows(
    clips: pd.DataFrame, settings: FeatureSettings
) -> list[NDArray[np.float32]]:
    """Return the cached feature windows of each clip at each of `SNRS`, in clip-major order."""

    def transform_batch(batch: Sequence[tuple[str, str]]) -> list[NDArray[np.float32]]:
        windows = []
        for path, audio_digest in batch:
            clean = audio.load_audio(path, sample_rate=settings.sample_rate, trim=settings.trim)
            for snr in SNRS:
                noisy = add_white_noise(clean, snr, seed=derive_seed(audio_digest, snr))
                windows.append(compute_windows(noisy, settings))
        return windows

    def make_batches() -> Iterator[list[NDArray[np.float32]]]:
        pairs = zip(clips.path, clips.audio, strict=True)
        yield from track_progress(audio.map_batches(transform_batch, pairs, size=4), "noise")

    key = make_cache_key("features", add_white_noise, clips.audio.tolist(), settings, SNRS)
    return cache_windows(key, settings, make_batches)
