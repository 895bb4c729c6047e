"""Unlabelled pools: segmentation, exclusion of copies, and their rows in every kind of split."""

import shutil

import numpy as np
import pandas as pd
import pytest
import soundfile

from sercore import SercoreError, load_corpus
from sercore.audio.files import read_recording
from sercore.corpora.pool import append_pool, drop_pool_rows, mark_pool_rows, read_pool
from sercore.corpora.splits import assign_random_groups, make_speaker_folds, split_by_clarity


@pytest.fixture(scope="module")
def clips(synthetic):
    return synthetic.query("speaker <= '05'").groupby(["speaker", "emotion"]).head(2)


@pytest.fixture(scope="module")
def pool_paths(synthetic):
    return synthetic.query("speaker >= '09' and clarity > 0.9").path.tolist()[:8]


def write_long_recording(path, sources):
    pieces = [np.pad(read_recording(source), 16000) for source in sources]
    soundfile.write(path, np.concatenate(pieces), 16000)
    return path


@pytest.mark.parametrize(
    "transform",
    [
        lambda clips: clips,
        assign_random_groups,
        lambda clips: clips.assign(fold=clips.speaker.astype(int) % 3),
        lambda clips: clips.assign(fold=clips.speaker.astype(int) % 2),
        lambda clips: clips.assign(split=clips.speaker.map({"01": "test", "02": "dev"})),
        lambda clips: clips.assign(split=clips.speaker.map({"01": "test"})),
    ],
    ids=["speakers", "random", "three folds", "two folds", "test and dev", "test"],
)
def test_every_fold_trains_on_the_pool_and_is_otherwise_unchanged(clips, pool_paths, transform):
    clips = transform(clips).reset_index(drop=True)
    joined = append_pool(clips, read_pool(pool_paths).clips)
    assert drop_pool_rows(joined)["clip"].tolist() == clips["clip"].tolist()
    for fold, expected in zip(make_speaker_folds(joined), make_speaker_folds(clips), strict=True):
        assert mark_pool_rows(fold.training).sum() == len(pool_paths)
        assert mark_pool_rows(split_by_clarity(fold).d2.assign(emotion=None)).sum() == 8
        assert drop_pool_rows(fold.training).index.equals(expected.training.index)
        assert fold.validation.index.equals(expected.validation.index)
        assert fold.test.index.equals(expected.test.index)


def test_long_recording_is_segmented_and_unusable_files_are_counted(pool_paths, tmp_path, capsys):
    write_long_recording(tmp_path / "long.wav", pool_paths)
    soundfile.write(tmp_path / "silence.wav", np.zeros(16000), 16000)
    soundfile.write(tmp_path / "hiss.wav", np.random.default_rng(0).normal(0, 0.1, 16000), 16000)
    (tmp_path / "broken.wav").write_text("not audio")
    pool = read_pool(tmp_path)
    assert len(pool.clips) == len(pool_paths)
    assert pool.clips.duration.max() < 8
    assert pool.skipped.is_broken.tolist() == [True, False, False]
    assert "Skipped 2 unlabelled file(s) without speech" in capsys.readouterr().err
    for source in (tmp_path / "absent", tmp_path / "hiss.wav", []):
        with pytest.raises(SercoreError, match="unlabelled"):
            read_pool(source)


def test_copies_are_excluded_in_any_encoding(clips, pool_paths, tmp_path):
    labelled_path = clips.path[clips.clarity.idxmax()]
    soundfile.write(tmp_path / "labelled.flac", read_recording(labelled_path) / 2, 16000)
    shutil.copy(pool_paths[0], tmp_path / "duplicate.wav")
    joined = append_pool(clips, read_pool([*pool_paths, tmp_path]).clips)
    assert joined.path[mark_pool_rows(joined)].tolist() == pool_paths
    with pytest.raises(SercoreError, match="is a copy"):
        append_pool(clips, read_pool(labelled_path).clips)


def test_utterances_that_overlap_a_labelled_segment_are_excluded(pool_paths, tmp_path):
    pool = read_pool(write_long_recording(tmp_path / "long.wav", pool_paths)).clips
    segments = {"start": [0, pool.end[1]], "end": pool.end[1:3].tolist(), "emotion": ["sad", "joy"]}
    pd.DataFrame({"path": "long.wav", **segments}).to_csv(tmp_path / "corpus.csv", index=False)
    joined = append_pool(load_corpus(tmp_path / "corpus.csv"), pool)
    assert joined["clip"][2:].tolist() == pool["clip"][3:].tolist()
