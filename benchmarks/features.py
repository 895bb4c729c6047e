"""MFSC and MFCC of the same files, against librosa."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import librosa
import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from benchmarks.clips import write_wav_corpus
from benchmarks.timing import Measurement, format_comparison, time_function
from sercore import extract_features

THREAD_COUNTS = {"a librosa loop": 1, "librosa on two threads": 2}

type Features = list[NDArray[np.float32]]


def extract_with_sercore(paths: list[str]) -> Features:
    return [extract_features(paths, kind) for kind in ("mfsc", "mfcc")]


def extract_with_librosa(paths: list[str], thread_count: int) -> Features:
    def extract_clip(path: str) -> Features:
        samples, rate = librosa.load(path)
        padded = librosa.util.fix_length(samples, size=6 * int(rate))
        log_mel = librosa.power_to_db(librosa.feature.melspectrogram(y=padded, sr=rate)[:, :256])
        return [log_mel, librosa.feature.mfcc(S=log_mel, n_mfcc=40)]

    with threadpool_limits(1), ThreadPoolExecutor(thread_count) as pool:
        return [np.stack(arrays) for arrays in zip(*pool.map(extract_clip, paths), strict=True)]


def run_benchmarks(directory: Path) -> Iterator[str]:
    paths = write_wav_corpus(directory / "audio").path.tolist()

    def time_extraction(extract: Callable[..., Features], *options: int) -> Measurement[Features]:
        return time_function(
            partial(extract, paths, *options), warm_up=partial(extract, paths[:32], *options)
        )

    measurement = time_extraction(extract_with_sercore)
    for baseline_name, thread_count in THREAD_COUNTS.items():
        baseline = time_extraction(extract_with_librosa, thread_count)
        pairs = zip(measurement.result, baseline.result, strict=True)
        max_error = max(np.abs(actual - expected).max() for actual, expected in pairs)
        assert max_error < 0.01
        yield format_comparison(
            f"MFSC and MFCC of {len(paths):,} 48 kHz WAVs",
            measurement,
            baseline_name,
            baseline,
            target=5 / thread_count,
            check=f"Within {max_error:.1g} dB.",
        )
