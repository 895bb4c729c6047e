import numpy as np
import pytest
import scipy.signal
import soundfile
import soxr
import torch
from hypothesis import given
from hypothesis import strategies as st

from sercore import Recogniser
from sercore.audio.augmentation import SNR_RANGE_DB, add_random_noise
from sercore.audio.bandwidth import (
    FULL_BAND,
    apply_passband,
    equalise_bandwidth,
    estimate_bandwidth,
)
from sercore.audio.files import read_recording
from sercore.evaluation import evaluate
from sercore.metrics import compute_scores

SYSTEM = "whisper-tiny:1"


def resample_clips(clips, mask, directory, sample_rate=8000):
    clips = clips.copy()
    for index, path in clips.path[mask].items():
        clips.loc[index, "path"] = str(directory / f"{index}.wav")
        waveform = soxr.resample(read_recording(path), 16000, sample_rate)
        soundfile.write(clips.path[index], waveform, sample_rate)
    return clips


@pytest.fixture(scope="module")
def clips(synthetic):
    """Return clips with randomly permuted labels."""
    subset = synthetic.query("speaker <= '06'")[::4].reset_index(drop=True)
    return subset.assign(emotion=np.random.default_rng(0).permutation(["sad", "angry"] * 30))


@given(st.integers(0, 479), st.integers(3200, 7000))
def test_estimate_bandwidth_finds_low_pass_cutoff(synthetic, index, cutoff):
    waveform = read_recording(synthetic.path[index])
    assert estimate_bandwidth(waveform) == FULL_BAND[1]
    assert estimate_bandwidth(apply_passband(waveform, (0, cutoff))) == pytest.approx(
        cutoff, abs=250
    )


@given(st.integers(0, 99), st.integers(800, 40000), st.sampled_from([4000, 8000]))
def test_add_random_noise_is_deterministic_and_respects_snr_range_and_bandwidth(
    seed, sample_count, cutoff
):
    white = np.random.default_rng(seed).normal(size=sample_count).astype(np.float32)
    waveform = apply_passband(white, (0, cutoff))
    noisy = add_random_noise(waveform)
    assert (noisy == add_random_noise(waveform.copy())).all()
    snr_db = 20 * np.log10(waveform.std() / (noisy - waveform).std())
    assert SNR_RANGE_DB[0] - 1 < snr_db < SNR_RANGE_DB[1] + 1
    assert estimate_bandwidth(noisy) == pytest.approx(cutoff, abs=250)


@pytest.mark.parametrize("sample_rate", [6000, 8000, 11025])
def test_evaluate_does_not_exploit_class_dependent_bandwidth(clips, tmp_path, sample_rate):
    confounded = resample_clips(clips, clips.emotion == "sad", tmp_path, sample_rate)
    predictions = evaluate(confounded, SYSTEM, device=torch.device("cpu"))
    assert compute_scores(predictions).at["UA", "value"] < 0.7


@pytest.mark.parametrize("order", [4, 8])
def test_equalise_bandwidth_detects_butterworth_telephone_filter(clips, tmp_path, order):
    filtered = clips.copy()
    sections = scipy.signal.butter(order, [300, 3400], "band", fs=16000, output="sos")
    for index, path in clips.path[clips.emotion == "sad"].items():
        filtered.loc[index, "path"] = str(tmp_path / f"{index}.wav")
        soundfile.write(
            filtered.path[index], scipy.signal.sosfilt(sections, read_recording(path)), 16000
        )
    low, high = equalise_bandwidth(filtered)[1]
    assert low == 300
    assert 2900 <= high <= 3400


def test_equalise_bandwidth_ignores_class_independent_bandwidth(clips, tmp_path):
    mixed = resample_clips(clips, clips.groupby("emotion").cumcount() % 2 == 0, tmp_path)
    equalised, passband = equalise_bandwidth(mixed)
    assert equalised.path.equals(mixed.path)
    assert passband == FULL_BAND


def test_loaded_model_applies_training_passband(clips, tmp_path):
    training = resample_clips(clips, clips.emotion == "sad", tmp_path)
    model = Recogniser(SYSTEM).fit(training.path, training.emotion, speakers=training.speaker)
    model.save(tmp_path / "model")
    loaded, is_sad = Recogniser.load(tmp_path / "model"), clips.emotion == "sad"
    assert loaded.model.passband == pytest.approx((0, 3550), abs=100)
    wideband, narrowband = (loaded.predict_proba(table.path[is_sad]) for table in (clips, training))
    assert np.abs(wideband - narrowband).mean() < 0.05
