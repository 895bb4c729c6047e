"""The views, tested with simulated front-end events."""

import inspect
import io
import json
import os
import re
import shutil
from xml.etree import ElementTree

import ipywidgets
import nbformat
import numpy as np
import pandas as pd
import pytest
import soundfile
from PIL import Image

from benchmarks.synthetic_run import write_run
from sercore import Recogniser, SercoreError, joint_sigma, load_corpus, widgets
from sercore.cli.notebooks import find_notebook
from sercore.corpora.corrections import apply_corrections, record_correction
from sercore.metrics import compute_confusion_matrix
from sercore.results.run import Run
from sercore.tables import read_stored, select_emotion_columns
from sercore.widgets import maps
from sercore.widgets.html_panel import HtmlPanel
from sercore.widgets.player import get_player

HTML_CLIP_ID = "=<img src=x onerror=alert(1)>$x^$"


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    write_run(path := tmp_path_factory.mktemp("run"), clip_count=90, first_clip_id=HTML_CLIP_ID)
    return path


@pytest.fixture
def selection(run_directory):
    return widgets.Selection(run_directory, model="mcil-member0")


@pytest.fixture
def explorer(selection, tmp_path):
    return widgets.Explorer(selection, tmp_path / "corrections.csv")


def read_predictions(run_directory, name="member0-after"):
    return read_stored(run_directory / f"figures/results/synthetic/mcil-{name}.csv")


def write_published_run(directory, corpus, predictions):
    """Write predictions without a clip table, as the workbook ships them."""
    record = {"format": 1, "inputs": {"corpus": corpus}, "label": corpus, "results": ["best"]}
    for name, text in {
        "records/06.json": json.dumps(record),
        f"results/{corpus}/best.csv": predictions.to_csv(index=False),
    }.items():
        (path := directory / "figures" / name).parent.mkdir(parents=True)
        path.write_text(text)


def collect_html(widget):
    content = widget.content if isinstance(widget, HtmlPanel) else ""
    return content + "".join(map(collect_html, getattr(widget, "children", [])))


def press_keys(queue, *keys):
    for key in keys:
        queue.table.handle_event("keydown", key)


def test_views_have_live_and_static_outputs_and_override_no_widget_method(
    explorer, synthetic, monkeypatch
):
    monkeypatch.delenv("SERCORE_HEADLESS", raising=False)
    subviews = explorer.confusion, explorer.maps, explorer.inspector, explorer.queue
    unlinked_views = widgets.CurvesView(), widgets.FeaturesView(synthetic)
    for view in [explorer.maps, *unlinked_views]:
        assert {"application/vnd.jupyter.widget-view+json", "image/png"} <= set(
            view._repr_mimebundle_()
        )
    for view in [explorer, *subviews, *unlinked_views]:
        names = {name for name in [*vars(type(view)), *vars(view)] if not name.startswith("__")}
        assert not [name for name in names if inspect.isfunction(vars(ipywidgets.Widget).get(name))]


def test_confusion_cell_counts_and_selects_its_clips(run_directory, selection, explorer):
    table, emotions = read_predictions(run_directory), selection.result.emotions
    assert (
        explorer.confusion.heatmap.values.to_numpy() == compute_confusion_matrix(table).to_numpy()
    ).all()
    for cell, (true, predicted) in enumerate(pd.MultiIndex.from_product([emotions, emotions])):
        explorer.confusion.matrix.handle_event("click", cell)
        expected = table["clip"][(table.emotion == true) & (table.predicted == predicted)]
        assert sorted(selection.frame["clip"]) == sorted(expected)
        assert list(explorer.queue.page["clip"]) == list(selection.frame["clip"][:8])
    explorer.confusion.matrix.handle_event("click", cell)  # As in a double click.
    assert sorted(selection.frame["clip"]) == sorted(expected)


def test_filters_apply_to_the_matrix_and_the_selection(selection, explorer):
    all_rows = selection.frame
    explorer.controls.filters["sex"].value = "female"
    explorer.controls.filters["fold"].value = 2
    explorer.controls.clarity.value = (0.25, 0.9)
    expected = all_rows.query("sex == 'female' and fold == 2 and 0.25 <= clarity <= 0.9")
    assert list(selection.frame["clip"]) == list(expected["clip"]) != []
    assert explorer.confusion.heatmap.values.sum(axis=None) == len(expected)
    assert explorer.maps.fold.value == 2
    selection.filter(sex=None, fold=None, clarity=None, speaker="03")
    assert explorer.controls.filters["speaker"].value == "03"
    assert explorer.controls.filters["sex"].label == "all"
    assert set(selection.frame.speaker) == {"03"}
    assert explorer.maps.fold.value == selection.frame.fold[0]


def test_difference_cell_selects_the_symmetric_difference(run_directory, selection, explorer):
    after, before = (
        read_predictions(run_directory),
        read_predictions(run_directory, "member0-before"),
    )
    explorer.confusion.reference.label = "mcil-member0 before"
    explorer.confusion.measure.value = "recall"
    change = compute_confusion_matrix(after, normalize=True) - compute_confusion_matrix(
        before, normalize=True
    )
    np.testing.assert_allclose(explorer.confusion.heatmap.values, 100 * change, atol=1e-9)
    explorer.confusion.matrix.handle_event("click", 0)
    has_changed = (after.predicted == "neutral") != (before.predicted == "neutral")
    assert set(selection.frame["clip"]) == set(
        after["clip"][has_changed & (after.emotion == "neutral")]
    )


def test_lasso_highlights_both_maps_and_persists_across_results(selection, explorer):
    before, after = (
        re.findall(r'key="(\d+)"', svg) for svg in collect_html(explorer.maps).split("<svg")[1:3]
    )
    assert before == after != []
    explorer.maps.scatter.handle_event("lasso", rows := [int(key) for key in before[:3]])
    assert sorted(explorer.maps.scatter.unselected_keys + rows) == sorted(map(int, before))
    clips = set(selection.frame["clip"])
    explorer.controls.selectors["model"].value = "mcil-member1"
    explorer.controls.selectors["stage"].value = "before"
    assert str(selection.result) == "mcil-member1 before"
    assert set(selection.frame["clip"]) == clips
    for variable in explorer.maps.colour.options:
        explorer.maps.colour.value = variable
        assert collect_html(explorer.maps).count("data-key") == 2 * len(before)


def test_map_reads_embeddings_that_were_saved_in_fortran_order(selection, tmp_path):
    predictions, embeddings = selection.result.predictions[:3], np.arange(6).reshape(2, 3).T
    run = Run("trial", corpus="synthetic", profile="smoke", out=tmp_path)
    run.save_predictions(predictions, "best", embeddings=embeddings)
    assert (widgets.Selection(tmp_path).result.get_array("embeddings") == embeddings).all()


def test_audio_is_sent_only_on_playback(selection, explorer):
    explorer.confusion.matrix.handle_event("click", 0)
    player = get_player(selection)
    silence, sample_rate = soundfile.read(io.BytesIO(player.track["audio"]))
    assert not silence.any()
    assert len(silence) / sample_rate == pytest.approx(selection.frame.duration[0], abs=0.01)
    press_keys(explorer.queue, "ArrowDown")
    played, _ = soundfile.read(io.BytesIO(player.track["audio"]))
    np.testing.assert_allclose(played, soundfile.read(selection.frame.path[1])[0], atol=1e-4)
    explorer.confusion.matrix.handle_event("click", 6)
    assert player.track["is_placeholder"]


def test_queue_pages_through_all_selected_clips(selection, tmp_path):
    queue = widgets.ReviewQueue(selection, tmp_path / "corrections.csv")
    listed_clips = [*queue.page["clip"]]
    while not queue.next_page_button.disabled:
        queue.next_page_button.click()
        listed_clips += [*queue.page["clip"]]
    assert listed_clips == [*selection.frame["clip"]]
    press_keys(queue, "ArrowRight", "ArrowLeft")
    assert [*queue.page["clip"]] == listed_clips[80:88]
    queue.page_number.value = 2
    press_keys(queue, "ArrowUp")
    assert (queue.page_number.value, selection.current_index) == (1, 7)
    queue.page_number.value = 12
    selection.select(listed_clips[:3])
    assert [*queue.page["clip"]] == listed_clips[:3]


def test_queue_lists_corrections_and_ignores_the_existing_label(selection, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    selection.select(selection.frame.query("emotion == 'neutral'")["clip"])
    queue, clips = widgets.ReviewQueue(selection), selection.frame["clip"]
    assert f"{tmp_path / 'corrections/synthetic.csv'}" in collect_html(queue)
    press_keys(queue, "1", "9", "0")
    assert not queue.path.exists()
    press_keys(queue, "2", "ArrowDown", "2", "1", "ArrowRight", "3")
    queue.corrected_button.click()
    assert queue.page.set_index("clip").corrected.to_dict() == {clips[0]: "happy", clips[8]: "sad"}
    assert "(2 saved)" in collect_html(queue)


def test_existing_label_stays_saved_in_a_run_on_corrected_labels(selection, tmp_path):
    """The run's label came from the table, so deleting the row would restore the corpus's."""
    selection.select(selection.frame.query("emotion == 'neutral'")["clip"])
    selection.result.record["label"] += ", corrected labels"
    record_correction(path := tmp_path / "corrections.csv", selection.frame[:1], "neutral")
    press_keys(queue := widgets.ReviewQueue(selection, path), "2", "1", "ArrowDown", "1")
    assert [*queue.page.corrected[:2]] == ["neutral", ""]


def test_saved_figure_states_its_filters_and_selection(selection, explorer, tmp_path):
    selection.filter(sex="female", clarity=(0.25, 1))
    selection.select(selection.frame["clip"][:2], "misclassified")
    for view in (explorer.confusion, explorer.queue):
        view.save(path := tmp_path / "view.svg")
        svg = path.read_text(encoding="utf-8")
        assert "Filters: sex female, clarity 0.25–1" in svg
        assert ("Selection: clips misclassified" in svg) == (view is explorer.queue)


def test_map_colours_by_the_plurality_share_of_the_votes(selection):
    view = widgets.MapView(selection)
    view.colour.value = "listener agreement"
    legend = dict(re.findall(r'fill="(#\w+)"/></svg>([^<]+)<', view.scatter.content))
    votes = select_emotion_columns(selection.result.table, "votes")
    agreement = votes.max(axis=1) / votes.sum(axis=1)
    assert len(legend) > 1
    for key, colour in re.findall(r'data-key="(\d+)".*?fill="(#\w+)"', view.scatter.content):
        low, high = map(float, legend[colour].split("–"))
        assert low <= agreement[int(key)] < high or agreement[int(key)] == high == 1


@pytest.mark.parametrize(
    ("clip_count", "caption"),
    [(1556, "of 1,556 clips in fold 2"), (2001, "of a sample of 2,000 of the 2,001 clips")],
)
def test_map_shows_the_largest_cremad_fold_and_states_any_sampling(
    clip_count, caption, tmp_path, monkeypatch
):
    monkeypatch.setattr(maps, "compute_tsne", lambda x, perplexity: x[:, :2])
    clips = pd.DataFrame({"clip": range(clip_count + 600), "speaker": "a", "emotion": "sad"})
    table = clips.assign(fold=1 + (clips.index >= 600), predicted="sad", p_sad=0.9, p_angry=0.1)
    write_published_run(tmp_path, "corpus", table)
    view = widgets.MapView(widgets.Selection(tmp_path))
    view.fold.value = 2
    assert view.scatter.content.count("data-key") == min(clip_count, 2000)
    assert caption in view.caption.content


def test_queue_sorts_by_mislabelling_and_disagreement(run_directory, selection, explorer):
    members = [read_predictions(run_directory, f"member{number}-after") for number in range(3)]
    mean = sum(table.filter(regex="^p_") for table in members) / 3
    is_label = np.equal.outer(("p_" + members[0].emotion).to_numpy(), mean.columns.to_numpy())
    margin = mean.mask(is_label).max(axis=1) - mean.to_numpy()[is_label]
    assert explorer.queue.page["clip"].iloc[0] == members[0]["clip"][margin.idxmax()]
    explorer.queue.sort_key.value = "disagreement"
    votes = {table.set_index("clip").predicted[selection.frame["clip"][0]] for table in members}
    assert len(votes) == 3
    assert "listeners" in explorer.inspector.heatmap.values.index[-1]


def test_corrections_persist_and_apply_in_load_corpus(tmp_path, synthetic):
    run = Run("review", corpus="synthetic", profile="smoke", out=tmp_path)
    probabilities = pd.get_dummies(run.clips.emotion, prefix="p", dtype=float)
    table = (
        run.clips[["clip", "speaker", "emotion"]]
        .assign(fold=1, predicted="sad")
        .join(probabilities)
    )
    run.save_predictions(table, "best")
    path, selection = tmp_path / "corrections.csv", widgets.Selection(tmp_path)
    clip = selection.frame.iloc[0]
    new_label = next(name for name in selection.result.emotions if name != clip.emotion)
    widgets.ReviewQueue(selection, path).label_buttons.handle_event(
        "click", selection.result.emotions.index(new_label)
    )

    queue = widgets.ReviewQueue(widgets.Selection(tmp_path), path)
    assert queue.page.corrected.iloc[0] == new_label
    corrected = load_corpus("synthetic", corrections=path)
    changed = corrected[corrected.emotion != synthetic.emotion]
    assert changed[["clip", "emotion"]].to_numpy().tolist() == [[clip["clip"], new_label]]
    assert load_corpus("synthetic").equals(synthetic)
    queue.label_buttons.handle_event("click", -1)
    assert load_corpus("synthetic", corrections=path).equals(synthetic)


def test_correction_preserves_existing_rows_and_columns(tmp_path):
    path = tmp_path / "corrections.csv"
    path.write_text("Clip;Emotion;note\n01;Anger;shouted\n", encoding="utf-8-sig")
    clips = pd.DataFrame(
        {"clip": [HTML_CLIP_ID, "01", "take 1 "], "audio": [*"abc"], "emotion": "calm"}
    )
    for row in (0, 2, 2):
        record_correction(path, clips[row : row + 1], "sad")
    assert apply_corrections(clips, path).emotion.tolist() == ["sad", "angry", "sad"]
    record_correction(path, clips[1:2], "happy")
    assert apply_corrections(clips, path).emotion.tolist() == ["sad", "happy", "sad"]
    assert "shouted" in path.read_text()
    assert f"\n'{HTML_CLIP_ID}" in path.read_text()
    with pytest.raises(SercoreError, match="that this corpus lacks"):
        load_corpus("synthetic", corrections=path)


def test_correction_matches_by_audio_hash_when_clip_ids_collide(tmp_path):
    first, second = (
        pd.DataFrame({"clip": ["001", "002"], "audio": [*hashes], "emotion": "calm"})
        for hashes in ("ab", "cd")
    )
    record_correction(path := tmp_path / "labels.csv", first[:1], "sad")
    record_correction(path, second[1:], "angry")
    assert apply_corrections(first, path).emotion.tolist() == ["sad", "calm"]
    assert apply_corrections(second, path).emotion.tolist() == ["calm", "angry"]


def test_select_all_clears_a_cell_of_the_difference(selection, explorer):
    explorer.confusion.matrix.handle_event("click", 0)
    explorer.confusion.reference.label = "mcil-member0 before"
    explorer.confusion.matrix.handle_event("click", 0)
    assert "not both" in selection.description
    explorer.controls.reset_button.click()
    assert len(selection.rows) == 90


def test_invalid_corrections_table_is_not_overwritten(explorer):
    explorer.queue.path.write_text("a,b\n1,2\n")
    explorer.queue.label_buttons.handle_event("click", 0)
    assert "Not saved" in collect_html(explorer.queue)
    assert explorer.queue.path.read_text() == "a,b\n1,2\n"


def test_clip_id_is_escaped_in_html_and_svg(selection, explorer, tmp_path):
    selection.filter(fold=int(selection.frame.set_index("clip").fold[HTML_CLIP_ID]))
    selection.select([HTML_CLIP_ID])
    for view in (explorer.maps, explorer.inspector, explorer.queue):
        assert "&lt;img src=x" in collect_html(view)
        assert "<img" not in collect_html(view)
    explorer.save(tmp_path / "all.svg")
    assert ElementTree.parse(tmp_path / "all.svg").getroot().tag.endswith("svg")


def test_empty_selection_renders_a_placeholder(selection, explorer, tmp_path):
    selection.filter(clarity=(0, 0))
    explorer.confusion.measure.value = "recall"
    explorer.inspector.explain_button.click()
    press_keys(explorer.queue, *explorer.queue.table.shortcut_keys)
    assert selection.frame.empty
    assert "No clip is selected" in collect_html(explorer.inspector)
    assert "nan" not in collect_html(explorer.confusion)
    explorer.save(tmp_path / "empty.png")
    assert Image.open(tmp_path / "empty.png").width > 1000


@pytest.mark.parametrize("clip_count", [1, 2, 12])
def test_map_clamps_perplexity_for_few_points(tmp_path, clip_count):
    write_run(tmp_path, clip_count=clip_count, member_count=1)
    view = widgets.MapView(widgets.Selection(tmp_path))
    assert "data-key" in collect_html(view)
    assert "perplexity 1:" in collect_html(view)
    assert "nan" not in collect_html(view)


def test_inspector_reports_missing_or_modified_audio_and_accepts_new_paths(run_directory, tmp_path):
    clips = read_stored(next(run_directory.glob("clips/synthetic/*.csv")))
    for paths, message in [
        ("gone.wav", "was not found"),
        (clips.path[::-1].array, "changed"),
    ]:
        selection = widgets.Selection(run_directory, clips=clips.assign(path=paths, audio="new"))
        inspector = widgets.Inspector(selection)
        selection.play_current_row()
        assert message in collect_html(inspector)
        assert message in get_player(selection).track["error"]
        assert "listeners" in collect_html(inspector)
        assert not get_player(selection).track["audio"]
    moved = [shutil.copy(path, tmp_path / f"{index}.wav") for index, path in enumerate(clips.path)]
    selection = widgets.Selection(run_directory, clips=clips.assign(path=moved))
    selection.play_current_row()
    assert get_player(selection).track["audio"].startswith(b"RIFF")


@pytest.mark.parametrize(
    ("corpus", "instruction"),
    [
        ("ravdess", "Either downloads RAVDESS"),
        ("crema-d", "Clone https://github.com/CheyneyComputerScience/CREMA-D"),
        ("calls", "<its directory or manifest>"),
    ],
)
def test_player_says_how_to_get_missing_audio(
    corpus, instruction, run_directory, tmp_path, monkeypatch
):
    monkeypatch.setenv("SERCORE_DATA", str(tmp_path / "data"))
    write_published_run(tmp_path, corpus, read_predictions(run_directory))
    assert instruction in get_player(widgets.Selection(tmp_path)).track["error"]


def test_explain_button_shows_the_occlusion_map(tmp_path):
    clips = write_run(tmp_path, clip_count=30, member_count=1)
    Recogniser("whisper-tiny:1").fit(clips.path, clips.emotion, speakers=clips.speaker).save(
        tmp_path / "model"
    )
    inspector = widgets.Inspector(widgets.Selection(tmp_path))
    inspector.explain_button.click()
    assert "Saved model&#39;s saliency" in collect_html(inspector.signal_panel)


def test_selection_opens_the_newest_run_wherever_it_was_written(tmp_path, monkeypatch):
    (tmp_path / "notebooks").mkdir()
    monkeypatch.chdir(tmp_path / "notebooks")
    directories = [tmp_path / name for name in ("notebooks/runs/a", "runs/b", "elsewhere/c")]
    for index, directory in enumerate(directories):
        write_run(directory, clip_count=2, member_count=1)
        for path in directory.glob("figures/results/*/*.csv"):
            os.utime(path, (index, index))
        assert [run.directory for run in widgets.Selection().runs] == directories[index::-1]
    shutil.rmtree(directories[2])
    assert widgets.Selection().result.run.directory == directories[1]


def test_rerunning_the_explorer_cell_gives_the_same_selection(run_directory):
    notebook = nbformat.read(find_notebook("07"), as_version=4)
    (source,) = [cell.source for cell in notebook.cells if "widgets.Explorer(" in cell.source]
    variables = {"widgets": widgets, "directories": [run_directory], "clips": None}
    exec(source, variables := variables | {"corrections": None})
    expected = variables["selection"].frame
    variables["selection"].filter(sex="female")
    variables["explorer"].confusion.matrix.handle_event("click", 1)
    exec(source, variables)
    pd.testing.assert_frame_equal(variables["selection"].frame, expected)


def test_selection_rejects_a_directory_without_results(tmp_path):
    with pytest.raises(SercoreError, match="No run has stored results"):
        widgets.Selection(tmp_path)


def test_feature_sliders_update_the_images(synthetic):
    view = widgets.FeaturesView(synthetic, row=-1)
    for name, value in {"window": 128, "hop": 64, "bands": 16}.items():
        view.sliders[name].value = value
    (mfsc, _), (mfcc, _) = view.plot.images.values()
    assert mfsc.shape == mfcc.shape == (16, 1 + len(view.plot.waveform) // 64, 3)
    assert synthetic["clip"].iloc[-1] in collect_html(view)


def test_curve_sliders_update_the_joint_sigma():
    view = widgets.CurvesView()
    initial_png = view.image.value
    view.committee_size.value, view.correlation.value, view.members[0][0].value = 2, 0.25, 2
    assert f"Joint σ {joint_sigma([2, 1], 0.25):.2f}" in collect_html(view)
    assert view.image.value != initial_png
