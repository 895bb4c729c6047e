import io
import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from click.testing import CliRunner

from sercore import Recogniser, SercoreError, load_corpus
from sercore.audio import telephone
from sercore.audio.augmentation import mix_at_snr
from sercore.audio.files import list_audio_files, read_recording
from sercore.cli import main
from sercore.corpora.splits import make_speaker_folds
from sercore.encoders import encoding
from sercore.encoders.whisper import Whisper
from sercore.evaluation import evaluate
from sercore.inference import inputs, predictor
from sercore.metrics import compute_scores, compute_unweighted_accuracy
from sercore.tables import read_stored, select_emotion_columns
from tests.recordings import AUDIO_FORMATS, write_audio
from tests.sounds import KINDS, make_sound

SYSTEM = "whisper-tiny:2,whisper-tiny:1"
FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"


@pytest.fixture(scope="module")
def clips(synthetic):
    return synthetic.query("clarity > 0.75 and speaker < '07'").reset_index(drop=True)


@pytest.fixture(scope="module")
def fold(clips):
    return make_speaker_folds(clips)[0]


@pytest.fixture(scope="module")
def model(clips, fold):
    training = clips.drop(fold.test.index)
    return Recogniser(SYSTEM, device="cpu").fit(
        training.path, training.emotion, speakers=training.speaker
    )


@pytest.fixture
def model_directory(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save("model")
    return tmp_path / "model"


def run_cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def test_predictions_match_cross_validation(model, clips, fold):
    evaluated = evaluate(clips, SYSTEM, device=torch.device("cpu"), folds=[fold])
    actual = model.predict_proba(fold.test.path)
    np.testing.assert_allclose(
        actual, select_emotion_columns(evaluated, "p")[model.classes_], atol=0.02
    )
    assert np.mean(model.predict(fold.test.path) == fold.test.emotion) > 0.6


def test_relocated_model_predicts_identically_in_new_process(model, model_directory, fold):
    moved = model_directory.rename(model_directory.with_name("ein Modell ü"))
    command = [Path(sys.executable).with_name("sercore"), "predict", moved, "--device", "cpu"]
    table = pd.read_csv(io.BytesIO(subprocess.check_output([*command, *fold.test.path])))
    assert list(table)[:3] == ["path", "predicted", "p_neutral"]
    np.testing.assert_allclose(
        select_emotion_columns(table, "p")[model.classes_],
        model.predict_proba(fold.test.path),
        atol=1e-5,
    )
    assert (table.ambiguous == (select_emotion_columns(table, "p").max(axis=1) < 2 / 3)).all()
    files = sorted(path.name for path in moved.iterdir())
    assert files == ["README.md", "head.safetensors", "model.json"]
    assert "openai/whisper-tiny@169d4a43" in (moved / "README.md").read_text()


@pytest.mark.parametrize("form", AUDIO_FORMATS, ids=str)
def test_predictions_are_robust_to_rate_channels_format_and_gain(model, fold, tmp_path, form):
    paths = fold.test.path[::4]
    converted = [
        write_audio(tmp_path / f"{index} {form[0]}", read_recording(path), *form[1:])
        for index, path in enumerate(paths)
    ]
    clean, actual = model.predict_proba(paths), model.predict_proba(converted)
    assert (actual.argmax(axis=1) == clean.argmax(axis=1))[clean.max(axis=1) > 2 / 3].all()
    assert np.abs(actual - clean).max(axis=1).mean() < 0.1


def test_narrowband_speech_uses_telephone_head(model, fold, tmp_path):
    converted = [
        write_audio(tmp_path / f"{index}.wav", read_recording(path), 8000, 1, "PCM_16")
        for index, path in enumerate(fold.test.path)
    ]
    assert all(telephone.is_narrowband(read_recording(path)) for path in converted)
    mixed = model.predict([*converted, *fold.test.path]).reshape(2, -1)
    assert np.mean(mixed[0] == mixed[1]) >= 0.8
    assert (mixed[1] == model.predict(fold.test.path)).all()


def test_timeline_covers_long_recording(model, require_corpus, tmp_path):
    paths = list_audio_files(require_corpus("emodb"))[:20]
    pieces = [np.pad(read_recording(path), 8000) for path in paths]
    soundfile.write(path := tmp_path / "long.wav", np.concatenate(pieces), 16000)
    labels = model.label(path)
    assert labels.start.tolist() == [0, *labels.end[:-1]]
    assert labels.end.iloc[-1] == sum(map(len, pieces)) / 16000
    assert (labels.predicted[::2] == "no speech").all()
    assert np.mean(labels.predicted[1::2] == model.predict(paths)) >= 0.9
    assert model.predict_proba(path).shape == (1, 5)


def test_predict_command_labels_valid_files_and_reports_errors(model_directory, clips):
    Path("=audio").mkdir()
    Path("empty").mkdir()
    shutil.copy(clips.path[0], "=audio/speech, café.WAV")
    soundfile.write("=audio/silence.wav", np.zeros(16000), 16000)
    soundfile.write("=audio/tick.wav", np.ones(160) / 2, 16000)
    Path("=audio/memo.m4a").write_text("not audio")
    Path("=audio/notes.txt").touch()
    result = run_cli("predict", model_directory, "=audio", "absent.wav", "empty")
    table = pd.read_csv(io.StringIO(result.stdout))
    assert table.predicted.tolist() == ["no speech", clips.emotion[0], "no speech"]
    assert table.path[1] == "./=audio/speech, café.WAV"
    assert select_emotion_columns(table, "p").isna().all(axis=1).tolist() == [True, False, True]
    assert result.exit_code == 3
    messages = ["memo.m4a", "absent.wav", "empty holds no", "silence.wav: it is silent", "at 10 ms"]
    assert all(message in result.stderr for message in messages)
    assert "Skipped 1 file" in result.stderr


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"format": 5}, "upgrade sercore"),
        ({"passband_hz": [4000, 300]}, "passband_hz"),
        ({"emotions": ["sad"]}, "do not fit"),
        ({"preprocessing": {}}, "has been edited"),
        ({"encoders": ["whisper-tiny:3", "whisper-tiny:1"]}, "do not fit its encoder"),
    ],
)
def test_inconsistent_model_description_raises(model_directory, clips, overrides, message):
    description = json.loads((model_directory / "model.json").read_text())
    (model_directory / "model.json").write_text(json.dumps(description | overrides))
    with pytest.raises(SercoreError, match=message):
        Recogniser.load(model_directory).predict(clips.path[0])


def test_evaluate_and_train_commands_read_manifest_and_never_overwrite(model_directory, clips):
    rows = clips[["path", "emotion", "speaker"]].replace({"01": "=1+1", "02": "NA"})
    soundfile.write("silent.wav", np.zeros(16000), 16000)
    rows.loc[len(rows)] = ["silent.wav", "sad", "NA"]
    rows.loc[0, "emotion"] = ""
    rows.to_csv("corpus.csv", index=False)

    result = run_cli("evaluate", "corpus.csv", "--system", SYSTEM, "--out", "scores")
    assert "silent.wav: it is silent" in result.stderr
    predictions = read_stored(Path("scores/predictions.csv"))
    assert len(predictions) == len(clips) - 1
    assert {"=1+1", "NA", "03"} < set(predictions.speaker)
    assert ",=1+1" not in Path("scores/predictions.csv").read_text()
    measured = json.loads(Path("scores/metrics.json").read_text())
    assert measured["UA"] == pytest.approx(compute_scores(predictions).loc["UA"].to_dict())
    assert run_cli("evaluate", "corpus.csv", "--system", SYSTEM, "--out", "scores").exit_code == 3
    mismatched = run_cli("evaluate", "corpus.csv", "--system", "whisper-tiny:1", "--out", "scores")
    assert "holds results of other clips or another system" in mismatched.stderr

    assert "already exists" in run_cli("train", "corpus.csv", "--out", model_directory).stderr
    Path("new").mkdir()
    assert run_cli("train", "corpus.csv", "--system", SYSTEM, "--out", "new").exit_code == 3
    assert Recogniser.load("new").model.card["measured"]["clips"] == len(clips) - 1


def test_fit_rejects_invalid_arguments(clips):
    subset = clips[::7]
    for system, emotions, speakers, message in [
        ("fast", subset.emotion[1:], subset.speaker, "one emotion and one speaker"),
        ("fast", ["sad"] * len(subset), subset.speaker, "two emotions"),
        ("fast", subset.emotion, ["me"] * len(subset), "two speakers"),
        ("fast", subset.emotion, [None, *subset.speaker[1:]], "no speaker"),
        ("fast-adapted", subset.emotion, subset.speaker, "only be evaluated"),
        ("fastest", subset.emotion, subset.speaker, "Unknown system 'fastest'"),
    ]:
        with pytest.raises(SercoreError, match=message):
            Recogniser(system).fit(subset.path, emotions, speakers=speakers)
    with pytest.raises(SercoreError, match="Call fit first"):
        Recogniser().predict(subset.path)


def test_fit_normalises_labels_like_manifest(model, clips, fold):
    training = clips.drop(fold.test.index)
    spellings = [
        f" {name.title()}" if index % 2 else name for index, name in training.emotion.items()
    ]
    paths, speakers = [*training.path, *fold.test.path[:3]], [*training.speaker, 1, 1, 1]
    refitted = Recogniser(SYSTEM).fit(paths, [*spellings, "", None, np.nan], speakers=speakers)
    assert refitted.model.emotions == model.model.emotions
    assert refitted.model.card["training"] == model.model.card["training"]
    assert refitted.model.card["pool"]["clip_count"] == 3
    with pytest.raises(SercoreError, match="continuous"):
        Recogniser(SYSTEM).fit(clips.path, clips.clarity, speakers=clips.speaker)


def test_non_speech_sounds_are_labelled_no_speech(model, tmp_path):
    for kind in KINDS[1:]:
        sound = make_sound(kind, 48000, np.random.default_rng(0))
        soundfile.write(tmp_path / f"{kind}.wav", sound / 2, 16000)
    assert model.predict(sorted(tmp_path.iterdir())).tolist() == ["no speech"] * len(KINDS[1:])


def test_accuracy_is_robust_to_noise_on_real_speech(require_corpus, tmp_path):
    emodb = load_corpus(require_corpus("emodb")).query("emotion in ['angry', 'neutral', 'sad']")
    training, test = emodb[emodb.speaker < "11"], emodb[emodb.speaker >= "11"]
    model = Recogniser("whisper-tiny:1").fit(training.path, training.emotion, speakers=None)
    rng, paths = np.random.default_rng(0), [tmp_path / f"{index}.wav" for index in test.index]
    for source, target in zip(test.path, paths, strict=True):
        padded = np.pad(read_recording(source), 16000)
        noisy = mix_at_snr(padded, make_sound("pink", len(padded), rng), 10)
        soundfile.write(target, noisy, 16000, "FLOAT")
    clean, noisy = (
        compute_unweighted_accuracy(test.emotion, model.predict(files))
        for files in (test.path, paths)
    )
    assert clean > 0.85
    assert noisy > clean - 0.1


@pytest.mark.parametrize(("is_exact", "tolerance"), [(True, 0.001), (False, 0.12)])
def test_format_1_model_reproduces_released_predictions(
    is_exact, tolerance, synthetic, tmp_path, monkeypatch
):
    monkeypatch.setattr(encoding, "Whisper", partial(Whisper, is_exact=is_exact))
    expected = pd.read_csv(FIXTURES / "model-predictions.csv")
    paths = synthetic.set_index("clip").path[expected["clip"]]
    Recogniser.load(FIXTURES / "model").save(tmp_path / "resaved")
    for directory in (FIXTURES / "model", tmp_path / "resaved"):
        labels = Recogniser.load(directory).label(paths)
        errors = (
            (select_emotion_columns(labels, "p") - select_emotion_columns(expected, "p"))
            .abs()
            .dropna()
        )
        assert len(errors) >= len(expected) - 1  # The detector misses a few synthetic clips.
        assert errors.max(axis=None) < tolerance
        assert errors.mean(axis=None) < tolerance / 4


def test_interrupted_predict_command_keeps_completed_rows(model_directory, clips, monkeypatch):
    def read_until_interrupt(path):
        if path == clips.path[20]:
            raise KeyboardInterrupt
        return read_recording(path)

    monkeypatch.setattr(inputs, "read_recording", read_until_interrupt)
    monkeypatch.setattr(predictor, "get_buffer_seconds", lambda device: 20)
    result = run_cli("predict", model_directory, *clips.path)
    assert pd.read_csv(io.StringIO(result.stdout)).path.tolist() == clips.path[:16].tolist()
    assert (result.exit_code, result.stderr) == (130, "Interrupted.\n")


def test_predict_command_exits_silently_on_broken_pipe(model_directory, clips):
    command = [Path(sys.executable).with_name("sercore"), "predict", model_directory, *clips.path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"path,predicted,")
        process.stdout.close()
        assert process.stderr.read() == b""


def test_recording_duplicated_across_speakers_is_used_once(clips, capsys):
    duplicated = pd.concat([clips, clips[:3].assign(speaker="06")])
    model = Recogniser(SYSTEM).fit(duplicated.path, duplicated.emotion, speakers=duplicated.speaker)
    assert model.model.card["measured"]["clips"] == len(clips)
    assert capsys.readouterr().err.count("another speaker has the same recording") == 3


def test_evaluate_command_requires_speakers_or_share_speakers(model_directory, clips):
    for clip in clips.itertuples():
        Path("corpus", clip.emotion).mkdir(parents=True, exist_ok=True)
        shutil.copy(clip.path, Path("corpus", clip.emotion, f"{clip.Index}.wav"))
    options = ["corpus", "--system", SYSTEM, "--out"]
    result = run_cli("evaluate", *options, "scores")
    assert result.exit_code == 1
    assert "speaker column" in result.stderr
    assert "--share-speakers" in result.stderr
    assert "SPEAKERS SHARED" in run_cli("evaluate", "--share-speakers", *options, "scores").stdout
    assert json.loads(Path("scores/metrics.json").read_text())["inputs"]["speakers_shared"]
    assert "SPEAKERS SHARED" in run_cli("train", *options, "new").stdout
    assert "Speaker-dependent evaluation" in Path("new/README.md").read_text()


def test_cross_corpus_evaluation_excludes_test_speakers_from_training(model_directory, clips):
    def evaluate_on(training, name):
        training.to_csv(f"{name}.csv", index=False)
        result = run_cli(
            "evaluate", f"{name}.csv", "--test", "b.csv", "--system", SYSTEM, "--out", name
        )
        assert result.exit_code == 0, result.stderr
        return read_stored(Path(name, "predictions.csv"))

    test = clips.query("speaker > '04' and emotion != 'sad'")
    test[::2].to_csv("b.csv", index=False)
    disjoint = evaluate_on(clips.query("speaker <= '04'"), "disjoint")
    assert len(disjoint) == len(test[::2])
    assert "p_sad" not in disjoint
    assert compute_scores(disjoint).at["UA", "value"] > 0.5
    pd.testing.assert_frame_equal(evaluate_on(clips, "overlapping"), disjoint, atol=1e-4)


def test_class_missing_from_training_fold_is_scored(clips):
    rare = clips[(clips.emotion != "sad") | (clips.speaker == "01")].reset_index(drop=True)
    predictions = evaluate(rare, SYSTEM, device=torch.device("cpu"))
    assert select_emotion_columns(predictions, "p").notna().all(axis=None)
    assert (predictions.query("emotion == 'sad'").predicted != "sad").all()
