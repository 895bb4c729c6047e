"""Re-encoded copies of a recording are detected, and never cross a partition boundary."""

import av
import numpy as np
import pandas as pd
import pytest
import soundfile
import soxr
from hypothesis import given
from hypothesis import strategies as st

from sercore import load_corpus
from sercore.audio import load_audio, read_audio
from sercore.corpora.duplicates import cluster_fingerprints, compute_acoustic_fingerprint
from sercore.corpora.inspection import summarise_corpus
from sercore.corpora.splits import assign_random_groups, make_speaker_folds, make_test_fold
from sercore.corpora.validation import assign_recording_ids, validate_clips

SAMPLE_RATE = 16000
CODECS = {"mp3": "libmp3lame", "opus": "libopus", "m4a": "aac"}


def encode_audio(waveform, path):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(CODECS[path.suffix[1:]], SAMPLE_RATE, layout="mono")
        stream.cctx.bit_rate = 32000
        frame = av.AudioFrame.from_ndarray(waveform[None], format="flt", layout="mono")
        frame.sample_rate = SAMPLE_RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])


@pytest.fixture(scope="module")
def validation(synthetic, tmp_path_factory):
    """Clips 0 to 59 are distinct. Clips 60 to 63 are copies of 0 to 3, under other speakers."""
    directory = tmp_path_factory.mktemp("copies")
    originals = synthetic[["path", "speaker", "emotion"]][::8].reset_index(drop=True)
    waveforms = [load_audio(path, sample_rate=SAMPLE_RATE) for path in originals.path[:4]]
    paths = [directory / f"copy.{suffix}" for suffix in [*CODECS, "wav"]]
    for waveform, path in zip(waveforms[:3], paths[:3], strict=True):
        encode_audio(waveform, path)
    narrowband = soxr.resample(np.pad(0.3 * waveforms[3], (1105, 9000)), SAMPLE_RATE, 8000)
    soundfile.write(paths[3], narrowband, 8000, subtype="ULAW")
    copies = originals[:4].assign(path=[*map(str, paths)], speaker=[*"abcd"])
    rows = pd.concat([originals, copies], ignore_index=True)
    return validate_clips(rows.assign(clip=rows.index.astype(str)))


def test_summary_lists_reencoded_copies_as_duplicates(validation):
    assert validation.clips.audio.is_unique
    assert summarise_corpus(validation)["duplicates"] == [
        [str(index), str(index + 60)] for index in range(4)
    ]


@pytest.mark.parametrize("share_speakers", [False, True])
def test_folds_keep_copies_in_one_partition(validation, share_speakers):
    clips = assign_random_groups(validation.clips) if share_speakers else validation.clips
    fixed_fold = make_test_fold(clips, clips.index.to_series() >= 60)
    assert list(fixed_fold.training.index) == list(range(4, 60))
    for fold in make_speaker_folds(clips):
        partitions = [
            set(partition.index % 60) for partition in (fold.training, fold.validation, fold.test)
        ]
        assert sum(map(len, partitions)) == len(set().union(*partitions))


def test_assign_recording_ids_recomputes_fingerprints(validation):
    clips = assign_recording_ids(validation.clips.drop(columns="recording_id"))
    assert clips.equals(validation.clips)


def test_recording_id_column_is_absent_without_reencoded_copies(synthetic, require_corpus):
    for clips in (synthetic, load_corpus(require_corpus("ravdess"))):
        assert {"recording_id", "acoustic_fingerprint"}.isdisjoint(clips.columns)


@given(
    index=st.integers(0, 479),
    gain=st.floats(1e-3, 1e3),
    padding=st.tuples(st.integers(0, 20000), st.integers(0, 20000)),
    target_rate=st.sampled_from([8000, 22050, 48000]),
)
def test_fingerprint_is_invariant_to_gain_padding_and_sample_rate(
    synthetic, index, gain, padding, target_rate
):
    original, unrelated = (read_audio(synthetic.path.iloc[row]) for row in (index, index - 1))
    copy = soxr.resample(np.pad(gain * original[0], padding), original[1], target_rate)
    clusters = cluster_fingerprints(
        [
            compute_acoustic_fingerprint(waveform, sample_rate=sample_rate)
            for waveform, sample_rate in (original, (copy, target_rate), unrelated)
        ]
    )
    assert clusters[0] == clusters[1] != clusters[2]


def test_clustering_matches_noisy_copies_among_5000_fingerprints():
    rng = np.random.default_rng(0)
    bits = rng.random((5000, 1024)) < 0.5
    bits[-100:] = bits[:100] ^ (rng.random((100, 1024)) < 0.15)
    rows = np.packbits(np.hstack([bits, rng.random((5000, 128)) < 1 / 3]), axis=1)
    clusters = cluster_fingerprints([row.tobytes().hex() for row in rows])
    assert (clusters[:100] == clusters[-100:]).all()
    assert len(set(clusters)) == 4900


def test_tones_of_equal_duration_are_not_duplicates(tmp_path):
    paths = [str(tmp_path / f"{index}.wav") for index in range(8)]
    for index, path in enumerate(paths):
        phase = 2 * np.pi * (200 + 20 * index) * np.arange(SAMPLE_RATE // 2) / SAMPLE_RATE
        soundfile.write(path, 0.3 * np.sin(phase), SAMPLE_RATE)
    rows = pd.DataFrame({"clip": paths, "path": paths, "speaker": "a", "emotion": "sad"})
    assert validate_clips(rows).duplicates == []
