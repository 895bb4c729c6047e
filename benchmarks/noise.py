"""Accuracy in additive noise, and the miss rate and cost of voice activity detection."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import scipy.fft
import scipy.signal
import soundfile
from numpy.typing import NDArray

from benchmarks.clips import get_corpus_name
from sercore import Recogniser, load_corpus
from sercore.audio import SAMPLE_RATE, Waveform, vad
from sercore.audio.augmentation import mix_at_snr
from sercore.audio.bandwidth import apply_passband
from sercore.audio.files import read_recording
from sercore.corpora import is_installed
from sercore.corpora.splits import assign_folds
from sercore.metrics import compute_unweighted_accuracy

NOISE_KINDS = ("mains buzz", "typing", "music", "pink", "babble")
"""Training adds coloured noise and synthetic babble, so the first three kinds are unseen."""


def run_benchmarks(directory: Path) -> Iterator[str]:
    clips = load_corpus(get_corpus_name())
    folds = assign_folds(clips)
    is_test = folds.isin([folds.min(), folds.max()])
    training, test = clips[~is_test], clips[is_test]
    model = Recogniser("fast").fit(training.path, training.emotion, speakers=training.speaker)
    clean_ua = compute_unweighted_accuracy(test.emotion, model.predict(test.path))
    yield f"fast on {len(test)} clips of {test.speaker.nunique()} test speakers: UA {clean_ua:.1%}"
    yield measure_vad_time_fraction(model, test.path.tolist())
    talkers = load_babble_speech()
    for kind in NOISE_KINDS:
        for snr_db in (20, 10):
            paths = write_noisy_copies(test.path.tolist(), kind, snr_db, talkers, directory)
            ua = compute_unweighted_accuracy(test.emotion, model.predict(paths))
            yield f"  {kind} at {snr_db} dB: UA {ua:.1%} ({100 * (ua - clean_ua):+.1f})"
    for name in filter(is_installed, ["ravdess", "emodb", "crema-d"]):
        yield measure_miss_rates(name)


def measure_vad_time_fraction(model: Recogniser, paths: list[str]) -> str:
    """Time the detector within one call of `predict`."""
    durations, extract_speech = [], vad.extract_speech

    def extract_timed(waveform: Waveform) -> Waveform | None:
        start = time.perf_counter()
        speech = extract_speech(waveform)
        durations.append(time.perf_counter() - start)
        return speech

    with mock.patch.object(vad, "extract_speech", extract_timed):
        start = time.perf_counter()
        model.predict(paths)
        total = time.perf_counter() - start
    return f"  VAD takes {sum(durations) / total:.1%} of predict's {total:.1f} s (target: 15%)"


def measure_miss_rates(name: str) -> str:
    """Count the clips with no detected speech: overall, angry, and simulated whispers."""
    clips, rng = load_corpus(name), np.random.default_rng(0)
    is_missed = np.array([vad.extract_speech(read_recording(path)) is None for path in clips.path])
    is_angry = (clips.emotion == "angry").to_numpy()
    sample = clips.path.sample(min(500, len(clips)), random_state=0)
    whispers = (simulate_whisper(read_recording(path), rng) for path in sample)
    missed_whispers = sum(vad.extract_speech(whisper) is None for whisper in whispers)
    return (
        f"VAD misses on {name}: {is_missed.sum()} of {len(clips)} clips, "
        f"{is_missed[is_angry].sum()} of {is_angry.sum()} angry clips, "
        f"{missed_whispers} of {len(sample)} simulated whispers (target: under 1%)"
    )


def simulate_whisper(waveform: Waveform, rng: np.random.Generator) -> Waveform:
    """Return noise with the cepstrally smoothed spectral envelope of `waveform`: no pitch."""
    stft = scipy.signal.ShortTimeFFT.from_window("hann", SAMPLE_RATE, 512, 384)
    cepstra = scipy.fft.irfft(np.log(np.abs(stft.stft(waveform)) + 1e-9), axis=0)
    cepstra[30:-29] = 0
    envelope = np.exp(scipy.fft.rfft(cepstra, axis=0).real)
    whisper = stft.istft(envelope * stft.stft(rng.normal(size=len(waveform))), k1=len(waveform))
    return apply_passband(whisper, (300, SAMPLE_RATE // 2))


def load_babble_speech() -> Waveform:
    """Return speech for babble, from EmoDB if it is installed, at unit variance per clip."""
    paths = load_corpus("emodb" if is_installed("emodb") else "synthetic").path
    waveforms = map(read_recording, paths.sample(200, random_state=0))
    return np.concatenate([waveform / waveform.std() for waveform in waveforms])


def write_noisy_copies(
    paths: list[str], kind: str, snr_db: float, talkers: Waveform, directory: Path
) -> list[Path]:
    """Write each file with noise of `kind` added over its full duration."""
    rng, targets = np.random.default_rng(0), []
    for index, waveform in enumerate(map(read_recording, paths)):
        noisy = mix_at_snr(waveform, make_noise(kind, len(waveform), talkers, rng), snr_db)
        targets.append(directory / f"{index}.wav")
        soundfile.write(targets[-1], noisy, SAMPLE_RATE, "FLOAT")
    return targets


def make_noise(
    kind: str, sample_count: int, talkers: Waveform, rng: np.random.Generator
) -> NDArray[Any]:
    """Return `sample_count` samples of one of `NOISE_KINDS`."""
    times, white = np.arange(sample_count) / SAMPLE_RATE, rng.normal(size=sample_count)
    match kind:
        case "mains buzz":
            harmonics = np.arange(1, 40)[:, np.newaxis]
            phases = 2 * np.pi * (rng.choice([50, 60]) * harmonics * times + rng.random((39, 1)))
            return (np.sin(phases) / harmonics).sum(axis=0)
        case "typing":
            keystrokes = np.bincount(
                rng.integers(sample_count, size=1 + sample_count // 2700), None, sample_count
            )
            return white * scipy.signal.lfilter([1], [1, -np.exp(-120 / SAMPLE_RATE)], keystrokes)
        case "music":
            semitones = rng.integers(18, size=(3, 1 + sample_count // 4000)).repeat(4000, axis=1)
            phases = 2 * np.pi * 220 * 2 ** (semitones[:, :sample_count] / 12) * times
            partials = np.array([np.sin(order * phases) / order**1.5 for order in range(1, 6)])
            return partials.sum(axis=(0, 1)) * np.exp(-6 * (times % 0.25))
        case "pink":
            gains = (50 + scipy.fft.rfftfreq(sample_count, 1 / SAMPLE_RATE)) ** -0.5
            return scipy.fft.irfft(scipy.fft.rfft(white) * gains, sample_count)
    offsets = rng.integers(len(talkers) - sample_count, size=12)
    return np.sum([talkers[offset : offset + sample_count] for offset in offsets], axis=0)
