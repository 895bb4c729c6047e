import librosa
import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from sercore import SercoreError, extract_features, load_corpus
from sercore.audio import features


def write_noise(path, seconds, rate=16000, channel_count=1, seed=0):
    samples = np.random.default_rng(seed).normal(
        0, 0.1, (max(1, int(seconds * rate)), channel_count)
    )
    soundfile.write(path, samples * np.linspace(0.01, 1, len(samples))[:, None], rate)
    return path


def compute_librosa_log_mel(path, rate=22050, window=2048, hop=512, ref=1.0):
    samples, _ = librosa.load(path, sr=rate)
    samples = librosa.util.fix_length(samples, size=6 * rate)
    power = librosa.feature.melspectrogram(y=samples, sr=rate, n_fft=window, hop_length=hop)
    return librosa.power_to_db(power[:, :256], ref=ref)


def assert_matches_librosa(paths):
    mfsc = np.array([compute_librosa_log_mel(path) for path in paths])
    expected = {
        "mfsc": mfsc,
        "mfcc": librosa.feature.mfcc(S=mfsc, n_mfcc=40),
        "spectrogram": np.array(
            [compute_librosa_log_mel(path, 16000, 1024, 256, np.max) for path in paths]
        ),
    }
    for kind, reference in expected.items():
        np.testing.assert_allclose(extract_features(paths, kind), reference, atol=0.01, rtol=0)


def test_features_match_librosa(tmp_path, synthetic):
    shapes = [(0.05, 8000, 1), (2, 48000, 2), (7, 22050, 1), (5.9, 44100, 1)]
    files = [write_noise(tmp_path / f"{index}.wav", *shape) for index, shape in enumerate(shapes)]
    assert_matches_librosa([*files, *synthetic.path[::60]])


@pytest.mark.parametrize("name", ["ravdess", "emodb"])
def test_features_match_librosa_on_real_speech(require_corpus, name):
    assert_matches_librosa(list(load_corpus(require_corpus(name)).path.sample(24, random_state=0)))


@given(st.lists(st.floats(0, 1.5), min_size=2, max_size=4), st.booleans())
def test_features_are_independent_of_batch(tmp_path_factory, durations, trim):
    directory = tmp_path_factory.mktemp("batch")
    paths = [
        write_noise(directory / f"{index}.wav", seconds, seed=index)
        for index, seconds in enumerate(durations)
    ]
    batched = extract_features(paths, frames=48, trim=trim)
    single = extract_features(paths[:1], frames=48, trim=trim)
    np.testing.assert_allclose(batched[0], single[0], atol=1e-3)


def test_cache_key_depends_on_content_and_settings_but_not_path(tmp_path, monkeypatch):
    path = write_noise(tmp_path / "a.wav", 1, seed=11)
    mutated = extract_features([path])
    expected = mutated.copy()
    mutated[:] = 0
    moved = path.rename(tmp_path / "b.wav")
    with monkeypatch.context() as patch:
        patch.setattr(features, "load_audio", None)
        assert np.array_equal(extract_features([moved]), expected)
    assert not np.array_equal(extract_features([moved], hop=256), expected)
    assert not np.array_equal(extract_features([write_noise(moved, 1, seed=12)]), expected)


def test_extract_features_handles_silence_and_empty_input(tmp_path):
    soundfile.write(tmp_path / "silent.wav", np.zeros(800), 16000)
    assert (extract_features([tmp_path / "silent.wav"], trim=True) == -100).all()
    assert extract_features([], "mfcc").shape == (0, 40, 256)


def test_invalid_file_error_names_file(tmp_path):
    (tmp_path / "text.wav").write_text("not audio")
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), 16000)
    soundfile.write(tmp_path / "nan.wav", np.full(99, np.nan), 16000, "FLOAT")
    valid = write_noise(tmp_path / "valid.wav", 1)
    for name in ("text.wav", "empty.wav", "nan.wav", "absent.wav"):
        with pytest.raises(SercoreError, match=name):
            extract_features([valid, tmp_path / name])


@pytest.mark.parametrize(
    "options", [{"kind": "mel"}, {"hop": 0}, {"hops": 1}, {"kind": "mfcc", "bands": 20}]
)
def test_invalid_settings_raise(options):
    with pytest.raises(SercoreError):
        extract_features([], **options)


def test_mfcc_is_derived_from_cached_mfsc_without_decoding(synthetic, monkeypatch):
    paths, settings = synthetic.path[:3], features.make_feature_settings("mfcc", frames=20)
    waveforms = [features.load_audio(path, sample_rate=settings.sample_rate) for path in paths]
    extract_features(paths, "mfsc", frames=20)
    features.extract_windows(paths, features.make_feature_settings("mfsc", frames=20))
    monkeypatch.delattr(features, "load_audio")
    cropped = extract_features(paths, "mfcc", frames=20)
    for index, windows in enumerate(features.extract_windows(paths, settings)):
        expected = features.compute_windows(waveforms[index], settings)
        np.testing.assert_allclose(windows, expected, atol=1e-3)
        expected = features.compute_features(waveforms[index], settings)
        np.testing.assert_allclose(cropped[index], expected, atol=1e-3)
