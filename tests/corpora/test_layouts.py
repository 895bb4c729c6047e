"""The readers of published layouts, tested on miniature corpora."""

import shutil

import audformat
import pandas as pd
import pytest
import soundfile
from click.testing import CliRunner

from sercore import SercoreError, fleiss_kappa, load_corpus
from sercore.cli import main
from sercore.corpora import find_corpus, read_corpus
from sercore.corpora.splits import assign_folds
from sercore.methods.paper_sets import select_paper_clips
from sercore.tables import select_emotion_columns
from tests import miniatures
from tests.corpora.test_loading import write_audio_files


def get_votes(clips, clip):
    counts = select_emotion_columns(clips.set_index("clip"), "votes").loc[clip]
    return counts[counts > 0].to_dict()


@pytest.mark.parametrize("name", miniatures.FACTORIES)
def test_layout_is_detected_at_any_depth_and_lists_every_file(tmp_path, synthetic, name):
    root = miniatures.FACTORIES[name](tmp_path / "downloads", synthetic)
    assert find_corpus(root).source.name == name
    validation = read_corpus(find_corpus(root))
    assert (len(validation.clips), validation.clips.speaker.nunique()) == (48, 6)
    files = sorted(str(path) for path in root.rglob("[!.]*.wav"))
    assert sorted([*validation.clips.path, *validation.skipped.path]) == files
    assert not validation.skipped.is_broken.any()
    assert validation.clips["clip"].map(lambda clip: (root / f"{clip}.wav").exists()).all()
    pd.testing.assert_frame_equal(load_corpus(tmp_path), validation.clips)


def test_iemocap_reads_metadata_and_fractional_votes(tmp_path, synthetic):
    clips = load_corpus(miniatures.make_iemocap(tmp_path, synthetic))
    name = "Session1/sentences/wav/Ses01F_script01_1b/Ses01F_script01_1b_M003"
    clip = clips.set_index("clip").loc[name]
    assert (clip.speaker, clip.sex, clip.emotion, clip.text) == ("Ses01M", "male", "angry", "Oh.")
    assert (clip.fold, clip.improvised, clip.clarity) == (1, False, 2.5 / 3)
    assert get_votes(clips, name) == {"angry": 2.5, "frustrated": 0.5}
    assert get_votes(clips, name.replace("M003", "M000")) == {"neutral": 2.5, "frustrated": 0.5}
    assert clips.emotion.isna().sum() == 1
    counts = select_emotion_columns(clips, "votes")
    assert (counts.sum(axis=1) == 3).all()
    assert 0.5 < fleiss_kappa(counts) < 1
    clips.to_csv(tmp_path / "saved.csv")
    assert select_emotion_columns(load_corpus(tmp_path / "saved.csv"), "votes").equals(counts)


def test_iemocap_rater_has_one_vote_after_merging_happy_and_excited(tmp_path, synthetic):
    root = miniatures.make_iemocap(tmp_path, synthetic)
    for path in root.rglob("EmoEvaluation/S*.txt"):
        path.write_text(path.read_text().replace("Frustration; Happiness", "Excited; Happiness"))
    clips = select_paper_clips(load_corpus(root), corpus="iemocap", paper="mcil")
    happy = clips[clips.emotion == "happy"]
    assert (set(happy.votes_happy), set(happy.clarity)) == ({3}, {1})


def test_rare_classes_are_excluded_but_listed_by_inspect(tmp_path, synthetic, capsys):
    root = miniatures.make_iemocap(tmp_path, synthetic)
    path = root / "Session1/dialog/EmoEvaluation/Ses01F_impro01.txt"
    path.write_text(path.read_text().replace("\tneu\t", "\tdis\t"))
    validation = read_corpus(find_corpus(root))
    assert set(validation.clips.emotion.dropna()) == set(miniatures.EMOTIONS)
    assert validation.skipped.reason.str.contains("disgusted, is too rare").sum() == 2
    assert not validation.skipped.is_broken.any()
    assert capsys.readouterr().err.count("class 'disgusted' (2 clips") == 1
    assert "disgusted: 2" in CliRunner().invoke(main, ["inspect", str(root)]).stdout


def test_aibo_reads_both_label_sets_and_transcripts(tmp_path, synthetic):
    clip = (
        load_corpus(miniatures.make_aibo(tmp_path, synthetic))
        .set_index("clip")
        .loc["wav/Ohm_02_002_01"]
    )
    assert (clip.speaker, clip.emotion, clip.clarity) == ("Ohm_02", "rest", 0.6)
    assert (clip.two_classes, clip.text) == ("negative", "geh zurück")
    assert clip.two_classes_clarity == 0.8


def test_mas_reads_speaker_and_emotion_from_path(tmp_path, synthetic):
    clips = load_corpus(miniatures.make_mas(tmp_path, synthetic)).set_index("clip")
    assert clips.loc["data/003/anger/utterance/2011", ["speaker", "emotion"]].tolist() == [
        "003",
        "angry",
    ]


def test_podcast_reads_consensus_and_votes(tmp_path, synthetic):
    clips = load_corpus(miniatures.make_podcast(tmp_path, synthetic))
    assert get_votes(clips, name := "Audios/MSP-PODCAST_0002_0011") == {"happy": 3, "other": 2}
    assert clips.set_index("clip").loc[name, ["speaker", "emotion", "clarity"]].tolist() == [
        "2",
        "happy",
        0.6,
    ]
    assert clips.emotion.isna().sum() == 1


def test_podcast_reads_misspelt_consensus_file_and_splits(tmp_path, synthetic):
    labels = miniatures.make_podcast(tmp_path, synthetic) / "Labels"
    path = (labels / "labels_consensus.csv").rename(labels / "labels_concensus.csv")
    text = path.read_text()
    for speaker, split in {4: "Validation", 5: "Test1", 6: "Test2"}.items():
        text = text.replace(f"{speaker},Male,Train", f"{speaker},Male,{split}")
    path.write_text(text)
    splits = load_corpus(labels.parent).groupby("speaker").split.first()
    assert splits.tolist() == ["train"] * 3 + ["dev", "test", "test"]
    path.write_text(text.replace("Train", "Spare", 1))
    with pytest.raises(SercoreError, match=r"Row 2 of .*concensus.csv: split is 'Spare'"):
        load_corpus(labels.parent)


def test_crema_d_known_silent_clip_is_not_marked_broken(tmp_path):
    write_audio_files(tmp_path, "AudioWAV/1076_MTI_ANG_XX.wav")
    for name in ("1076_MTI_SAD_XX", "1075_MTI_SAD_XX"):
        soundfile.write(tmp_path / f"AudioWAV/{name}.wav", [0.0] * 8000, 16000)
    skipped = read_corpus(find_corpus(tmp_path)).skipped.sort_values("path")
    assert skipped.is_broken.tolist() == [True, False]
    assert skipped.reason.str.contains("silent").all()


def test_crema_d_has_folds_of_emo_superb(tmp_path):
    actors = [1001, 1018, 1019, 1036, 1037, 1054, 1055, 1072, 1073, 1091]
    write_audio_files(tmp_path, *(f"AudioWAV/{actor}_MTI_ANG_XX.wav" for actor in actors))
    assert assign_folds(load_corpus(tmp_path)).tolist() == [1, 1, 2, 2, 3, 3, 4, 4, 5, 5]


def test_crema_d_uses_audio_only_votes(tmp_path, synthetic, require_corpus):
    (root := tmp_path / "CREMA-D").mkdir()
    for name in ("processedResults", "VideoDemographics.csv"):
        (root / name).symlink_to(require_corpus("crema-d").absolute() / name)
    (root / "AudioWAV").mkdir()
    for path, name in zip(synthetic.path, ["1001_IEO_HAP_LO", "1040_ITH_SAD_X"], strict=False):
        shutil.copy(path, root / f"AudioWAV/{name}.wav")
    clips = load_corpus(tmp_path)
    assert clips.loc[0, ["speaker", "emotion", "sex"]].tolist() == ["1001", "happy", "male"]
    assert get_votes(clips, "AudioWAV/1001_IEO_HAP_LO") == {"happy": 3, "neutral": 6}
    assert clips.clarity[0] == pytest.approx(1 / 3)
    assert get_votes(clips, "AudioWAV/1040_ITH_SAD_X")


def test_crema_d_lists_every_clip_with_votes(require_corpus):
    require_corpus("crema-d")
    rows = find_corpus("crema-d").read_rows().query("skipped != 'it is a lossy copy'")
    assert (len(rows), rows.speaker.nunique(), rows.emotion.nunique()) == (7442, 91, 6)
    assert (rows.text.count(), rows.text.nunique()) == (7442, 12)
    assert select_emotion_columns(rows, "votes").sum(axis=1).min() >= 4


@pytest.fixture
def database(tmp_path, synthetic):
    (tmp_path / "db/audio").mkdir(parents=True)
    for index in range(2):
        shutil.copy(synthetic.path[index], tmp_path / f"db/audio/{index}.wav")
    db = audformat.Database("mine", license="CC0-1.0")
    db.schemes["emotion"] = audformat.Scheme(labels=["anger", "sadness"])
    db.schemes["speaker"] = audformat.Scheme(str)
    db["files"] = audformat.Table(audformat.filewise_index(["audio/0.wav", "audio/1.wav"]))
    db["files"]["speaker"] = audformat.Column(scheme_id="speaker")
    db["files"]["speaker"].set(["01", "02"])

    def add_table(table, index, **columns):
        db[table] = audformat.Table(index)
        for name, values in columns.items():
            db[table][name] = audformat.Column(scheme_id="emotion")
            db[table][name].set(values)

    return db, add_table


@pytest.mark.parametrize("storage", ["csv", "parquet"])
def test_audformat_reads_segments_and_raters(tmp_path, database, storage):
    db, add_table = database
    files = ["audio/0.wav", "audio/0.wav", "audio/1.wav"]
    index = audformat.segmented_index(files, ["0s", "0.5s", "0s"], ["0.5s", pd.NaT, pd.NaT])
    add_table("ratings", index, a=["anger", "sadness", "anger"], b=["anger", "sadness", "sadness"])
    db.save(tmp_path / "db", storage_format=storage)
    (tmp_path / "db/db.files.pkl").write_bytes(b"never read")
    clips = load_corpus(tmp_path)
    assert clips["clip"].tolist() == ["audio/0@0.000-0.500", "audio/0@0.500-end", "audio/1"]
    assert clips.speaker.tolist() == ["01", "01", "02"]
    assert clips.emotion.fillna("tie").tolist() == ["angry", "sad", "tie"]
    assert (clips.votes_angry.tolist(), clips.duration[0]) == ([2, 0, 1], 0.5)


def test_audformat_conflicting_tables_require_explicit_table(tmp_path, database):
    db, add_table = database
    add_table("perceived", db["files"].index, emotion=["anger", "sadness"])
    add_table("intended", db["files"].index, emotion=["sadness", "sadness"])
    db.save(tmp_path / "db")
    with pytest.raises(SercoreError, match=r"intended, perceived .* disagree"):
        load_corpus(tmp_path / "db")
    assert load_corpus(tmp_path / "db/db.perceived.parquet").emotion.tolist() == ["angry", "sad"]


def test_audformat_splits_are_read_unless_they_overlap(tmp_path, database):
    db, add_table = database

    def add_split(name, split_type, file):
        add_table(name, audformat.filewise_index([file]), emotion=["anger"])
        db.splits[name] = audformat.Split(split_type)
        db[name].split_id = name
        db.save(tmp_path / "db")

    add_split("first", "train", "audio/0.wav")
    add_split("second", "dev", "audio/1.wav")
    assert load_corpus(tmp_path / "db").split.tolist() == ["train", "dev"]
    add_split("third", "test", "audio/0.wav")
    assert "split" not in load_corpus(tmp_path / "db")


def test_joined_corpora_have_common_classes_and_distinct_speakers(tmp_path, synthetic):
    clips = load_corpus(
        [miniatures.make_mas(tmp_path, synthetic), miniatures.make_podcast(tmp_path, synthetic)]
    )
    assert set(clips.emotion.dropna()) == {"neutral", "happy", "sad", "angry"}
    assert clips.speaker.nunique() == 12
    assert clips["clip"].is_unique
    assert clips.corpus.unique().tolist() == ["MAS", "MSP-Podcast"]


def test_manifest_of_published_corpus_joins_with_same_speaker_ids(tmp_path, synthetic):
    load_corpus(root := miniatures.make_aibo(tmp_path, synthetic))[::2].to_csv(
        tmp_path / "part.csv"
    )
    assert load_corpus([root, tmp_path / "part.csv"]).speaker.nunique() == 6
