import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from benchmarks.noise import make_noise, simulate_whisper
from sercore.audio import silero, vad
from sercore.audio.augmentation import mix_at_snr
from sercore.audio.files import list_audio_files, read_recording
from tests.sounds import KINDS, SAMPLE_RATE, make_sound


def compute_reference_probabilities(waveform):
    """Run the stored layers as convolutions and an LSTM cell, one frame at a time."""
    weights, cell, state, outputs = silero.load_weights(), torch.nn.LSTMCell(128, 128), None, []
    cell.load_state_dict({name: weights[f"lstm_cell.{name}"] for name in cell.state_dict()})

    def convolve(name, inputs, stride, padding):
        parameters = weights[f"{name}.weight"], weights.get(f"{name}.bias")
        return functional.conv1d(inputs, *parameters, stride, padding)

    samples = functional.pad(torch.from_numpy(waveform), (64, -len(waveform) % 512))
    for frame in samples.unfold(0, 576, 512):
        spectrum = convolve("stft_conv", functional.pad(frame[None], (0, 64), "reflect"), 128, 0)
        features = torch.hypot(*spectrum.chunk(2))
        for index, stride in enumerate([1, 2, 2, 1], start=1):
            features = convolve(f"conv{index}", features, stride, 1).relu()
        state = cell(features[:, 0], state)
        outputs.append(convolve("final_conv", state[0].relu()[:, None], 1, 0).sigmoid().item())
    return outputs


@pytest.mark.parametrize(("gain", "offset"), [(1, 0), (0.01, 0.001)])
def test_probabilities_match_frame_by_frame_reference(synthetic, gain, offset):
    waveform = read_recording(synthetic.path[0])
    expected = compute_reference_probabilities((waveform - waveform.mean()) / np.ptp(waveform))
    actual = vad.compute_speech_probabilities(gain * waveform + offset)
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@given(
    st.sampled_from(KINDS),
    st.integers(160, 10 * SAMPLE_RATE),
    st.sampled_from([0, 1e-4, 0.01, 0.9]),
    st.sampled_from([0, 100, 9000]),
    st.integers(0, 99),
)
def test_non_speech_sounds_are_rejected(kind, sample_count, gain, padding, seed):
    sound = np.pad(gain * make_sound(kind, sample_count, np.random.default_rng(seed)), padding)
    assert vad.extract_speech(sound) is None
    assert vad.find_utterances(sound) == []


@pytest.mark.parametrize("name", ["ravdess", "emodb", "crema-d", "nemo"])
def test_miss_rate_on_real_speech_is_at_most_one_percent(require_corpus, name):
    rng = np.random.default_rng(0)
    waveforms = [
        read_recording(path)
        for path in rng.choice(list_audio_files(require_corpus(name)), 100, False)
    ]
    noisy = [mix_at_snr(clean, make_sound("pink", len(clean), rng), 10) for clean in waveforms]
    assert np.mean([vad.extract_speech(clip) is None for clip in waveforms + noisy]) <= 0.01


def test_vad_accepts_whispers_and_rejects_music(require_corpus):
    rng = np.random.default_rng(0)
    waveforms = map(
        read_recording, rng.choice(list_audio_files(require_corpus("crema-d")), 50, False)
    )
    assert sum(vad.extract_speech(simulate_whisper(clip, rng)) is None for clip in waveforms) <= 1
    melodies = [make_noise("music", 4 * SAMPLE_RATE, None, rng) for _ in range(20)]
    assert all(vad.extract_speech(melody) is None for melody in melodies)


def test_single_word_is_detected(require_corpus):
    utterances = [
        vad.extract_speech(read_recording(path))
        for path in list_audio_files(require_corpus("emodb"))[::15]
    ]
    excerpts = [np.pad(utterance[: SAMPLE_RATE * 2 // 5], SAMPLE_RATE) for utterance in utterances]
    assert all(vad.extract_speech(excerpt) is not None for excerpt in excerpts)


def test_extract_speech_removes_noisy_pauses(synthetic):
    speech, pause = read_recording(synthetic.path[7]), np.zeros(2 * SAMPLE_RATE, np.float32)
    clean = np.concatenate([pause, speech, pause, speech, pause])
    noisy = mix_at_snr(clean, make_sound("pink", len(clean), np.random.default_rng(0)), 20)
    assert len(vad.extract_speech(noisy)) == pytest.approx(2 * len(speech), rel=0.3)


@pytest.mark.parametrize("noise_level", [0, 1e-4])
def test_find_utterances_splits_at_pauses(require_corpus, noise_level):
    paths = list_audio_files(require_corpus("emodb"))[::40]
    waveforms = [np.pad(read_recording(path), SAMPLE_RATE // 2) for path in paths]
    edges = np.cumsum([0, *map(len, waveforms)]) / SAMPLE_RATE
    recording = np.concatenate(waveforms)
    recording += np.random.default_rng(0).normal(0, noise_level, len(recording))
    starts, stops = np.array(vad.find_utterances(recording)).T / SAMPLE_RATE
    np.testing.assert_allclose(starts, edges[:-1] + 0.5, atol=0.25)
    np.testing.assert_allclose(stops, edges[1:] - 0.5, atol=0.25)


def test_quiet_utterance_is_detected_after_loud_utterance(require_corpus):
    speech = read_recording(list_audio_files(require_corpus("emodb"))[0])
    recording = np.concatenate([speech, np.zeros(20 * SAMPLE_RATE, np.float32), speech / 1000])
    (first_length,), (second_length,) = np.diff(vad.find_utterances(recording))
    assert second_length == pytest.approx(first_length, rel=0.15)


def test_continuous_speech_is_split_into_contiguous_segments(require_corpus):
    recording = np.concatenate(
        [read_recording(path) for path in list_audio_files(require_corpus("emodb"))[:15]]
    )
    segments = np.array(vad.find_utterances(recording))
    assert np.diff(segments).sum() > 0.98 * len(recording)
    assert (segments[1:, 0] == segments[:-1, 1]).all()
    assert SAMPLE_RATE <= np.diff(segments).min() <= np.diff(segments).max() <= 8 * SAMPLE_RATE
