"""Corpus resolution and loading, by name and by directory."""

import numpy as np
import pytest
import soundfile

from sercore import SercoreError, fleiss_kappa, load_corpus
from sercore.audio import read_audio
from sercore.tables import select_emotion_columns


def write_audio_files(directory, *names):
    """Write a distinct 0.1 s tone to each relative path in `names`, and return `directory`."""
    for index, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(directory / name, np.sin(np.arange(1600) / (index + 2)) / 2, 16000)
    return directory


def test_ravdess_has_published_counts_and_one_duplicate(require_corpus):
    require_corpus("ravdess")
    clips = load_corpus("ravdess")
    assert (len(clips), clips.speaker.nunique()) == (1440, 24)
    assert sorted(clips.emotion.value_counts()) == [96] + [192] * 7
    assert clips["clip"][clips.audio.duplicated(keep=False)].tolist() == [
        "Actor_07/03-01-03-01-02-01-07",
        "Actor_07/03-01-03-01-02-02-07",
    ]


def test_emodb_reads_metadata_and_clarity(require_corpus):
    clip = (
        load_corpus(require_corpus("emodb"))
        .set_index("clip")
        .filter(like="03a01Fa", axis=0)
        .iloc[0]
    )
    assert (clip.speaker, clip.emotion, clip.sex, clip.clarity) == ("03", "happy", "male", 0.9)


def test_ravdess_file_names_are_parsed_and_unmatched_audio_is_reported(tmp_path, capsys):
    write_audio_files(tmp_path, "Actor_12/03-01-06-02-02-01-12.WAV", "notes/hello.wav")
    (tmp_path / "Actor_12/._03-01-06-02-02-01-12.wav").write_text("macOS metadata")
    (clip,) = load_corpus(tmp_path).itertuples()
    assert clip.clip == "Actor_12/03-01-06-02-02-01-12"
    assert (clip.speaker, clip.emotion, clip.sex, clip.clarity) == ("12", "fearful", "female", 1)
    assert (clip.fold, clip.duration) == (2, 0.1)
    assert "hello.wav: its name does not match the layout of RAVDESS" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("erkennung.txt", "Satz\terkannt\n08a01Ab.wav\xa0\t85,00\xa0\n03a01Fa.wav\t100,00\n"),
        (
            "db.emotion.csv",
            "file,emotion,emotion.confidence\n"
            "wav/03a01Fa.wav,happiness,1.0\nwav/08a01Ab.wav,fear,0.85\n",
        ),
    ],
)
def test_emodb_reads_listening_test_of_both_releases(tmp_path, name, text):
    write_audio_files(tmp_path, "wav/03a01Fa.wav", "wav/08a01Ab.wav")
    assert "clarity" not in load_corpus(tmp_path)
    (tmp_path / name).write_text(text, encoding="latin-1")
    clips = load_corpus(tmp_path)
    assert clips.emotion.tolist() == ["happy", "fearful"]
    assert clips.clarity.tolist() == [1, 0.85]
    extended = load_corpus(write_audio_files(tmp_path, "wav/09a01Wa.wav", "laryngo/03a01Fa.wav"))
    assert extended["clip"].tolist() == ["wav/03a01Fa", "wav/08a01Ab", "wav/09a01Wa"]
    assert extended.clarity.isna().tolist() == [False, False, True]


def test_unrecognised_corpora_are_rejected(tmp_path):
    with pytest.raises(SercoreError, match="not a directory, a manifest"):
        load_corpus("ravdes")
    with pytest.raises(SercoreError, match="matches no supported corpus layout"):
        load_corpus(write_audio_files(tmp_path / "other", "hello.wav"))
    with pytest.raises(SercoreError, match="EmoDB and FAU-AIBO"):
        load_corpus(write_audio_files(tmp_path / "two", "a/03a01Fa.wav", "b/Ohm_01_001_00.wav"))
    with pytest.raises(SercoreError, match="lacks chunk_labels_5cl"):
        load_corpus(tmp_path / "two/b")


def test_corpus_extracted_twice_lists_each_clip_once(tmp_path, capsys):
    name = "Actor_01/03-01-01-01-01-01-01"
    assert load_corpus(write_audio_files(tmp_path, f"{name}.wav", f"again/{name}.wav"))[
        "clip"
    ].tolist() == [name]
    assert "it is the same clip as" in capsys.readouterr().err


def test_ravdess_song_is_loaded_by_directory_but_not_by_name(tmp_path, monkeypatch):
    write_audio_files(tmp_path / "ravdess", "03-01-06-01-01-01-12.wav", "03-02-06-01-01-01-12.wav")
    monkeypatch.setenv("SERCORE_DATA", str(tmp_path))
    assert load_corpus(tmp_path).song.tolist() == [False, True]
    assert load_corpus("ravdess")["clip"].tolist() == ["03-01-06-01-01-01-12"]
    with pytest.raises(SercoreError, match=r"not in .*iemocap\. Request it"):
        load_corpus("iemocap")


def test_synthetic_emotions_differ_and_agreement_rises_with_clarity(synthetic):
    level = synthetic.path.map(lambda path: read_audio(path)[0].std())
    means = synthetic.assign(level=level).groupby("emotion")[["level", "duration"]].mean()
    assert (means.level.idxmax(), means.level.idxmin()) == ("angry", "sad")
    assert means.duration.idxmax() == "sad"
    votes, is_clear = select_emotion_columns(synthetic, "votes"), synthetic.clarity > 0.5
    assert fleiss_kappa(votes[is_clear]) > fleiss_kappa(votes[~is_clear]) + 0.1
