"""End-to-end test of the widgets in JupyterLab, with headless Chromium."""

import io
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import nbformat
import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect, sync_playwright

from benchmarks.synthetic_run import write_run
from sercore import joint_sigma
from sercore.corpora.corrections import read_corrections
from sercore.tables import read_stored
from sercore.utils.cache import hash_file

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
HTML_CLIP_ID = "<img src=x onerror=alert(1)>"
FULL_NOTEBOOK_VIEWPORT = {"width": 1280, "height": 3000}
LAPTOP_VIEWPORT = {"width": 1280, "height": 720}
CELLS = [
    "from sercore import widgets\nwidgets.Explorer(widgets.Selection('run'))",
    "widgets.CurvesView()",
    f"import sys\nsys.path.append({str(Path(__file__).parents[2])!r})\n"
    "from tests.recordings import FakeRecogniser\nwidgets.UploadBox(FakeRecogniser())",
]

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")


@pytest.fixture
def lab_url(tmp_path):
    """Start JupyterLab on loopback, with its configuration in `tmp_path`, and yield its URL."""
    runtime = tmp_path / "runtime"
    variables = {f"JUPYTER_{kind}_DIR": runtime for kind in ("RUNTIME", "CONFIG", "DATA")}
    options = [
        "--no-browser", "--allow-root", "--ip=127.0.0.1", "--LabApp.news_url=",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly", "--MappingKernelManager.transport_encryption=auto",
    ]  # fmt: skip
    command = [Path(sys.executable).with_name("jupyter-lab"), *options]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | variables) as server:
        try:
            while not (
                info_paths := [path for path in runtime.glob("jpserver-*.json") if path.read_text()]
            ):
                assert server.poll() is None
                time.sleep(0.2)
            server_info = json.loads(info_paths[0].read_text())
            yield f"{server_info['url']}lab/tree/views.ipynb?token={server_info['token']}"
        finally:
            server.terminate()


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        microphone = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=microphone)
        yield browser.new_page(viewport=FULL_NOTEBOOK_VIEWPORT)
        browser.close()


def check_uploads(page, directory):
    """Record, and upload a small file, 20 MB that are not audio, and 20 MB of audio twice."""
    samples = np.random.default_rng(0).uniform(-0.5, 0.5, (5_120_000, 2))
    soundfile.write(small := directory / "small.wav", samples[:16000], 16000)
    soundfile.write(large := directory / "large.wav", samples, 16000)
    assert large.stat().st_size > 20e6
    (invalid := directory / f"{HTML_CLIP_ID}.wav").write_bytes(bytes(20_000_000))
    box = page.locator(".widget-vbox:has(> .sercore-upload)")
    status = box.get_by_role("status")
    shows_only_progress = """box => box.querySelector("progress").checkVisibility()
        && !box.querySelector("table")?.checkVisibility()"""

    def upload_file(path):
        with page.expect_file_chooser() as chooser:
            box.get_by_role("button", name="Upload audio").click()
        chooser.value.set_files(path)

    box.get_by_role("button", name="Record").click()
    expect(status).to_have_text("Recording…")
    page.wait_for_timeout(600)
    box.get_by_role("button", name="Stop").click()
    expect(status).to_have_text("the recording")
    page.wait_for_function(
        "box => box.querySelector('audio')?.duration > 0.2", arg=box.element_handle()
    )
    upload_file(small)
    expect(box.get_by_role("cell", name=hash_file(small))).to_be_visible()
    upload_file(invalid)
    expect(status).to_contain_text(f"Cannot use {invalid.name}: it is not audio")
    expect(box.locator("table")).to_have_count(0)
    for _ in range(2):
        upload_file(large)
        page.wait_for_function(shows_only_progress, arg=box.element_handle())
        expect(box.get_by_role("cell", name=hash_file(large))).to_be_visible()
    expect(box.locator("audio")).to_have_js_property("duration", 300)
    box.get_by_label("play from").select_option(label="0:05:00")
    expect(box.locator("audio")).to_have_js_property("duration", 20)


def test_clicks_lassos_sliders_and_uploads_reach_the_kernel(tmp_path, lab_url, page):
    clips = write_run(tmp_path / "run", clip_count=90, first_clip_id=HTML_CLIP_ID).set_index("clip")
    table = read_stored(tmp_path / "run/figures/results/synthetic/mcil-member0-after.csv")
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, CELLS)])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, tmp_path / "views.ipynb")
    urls, dialogs = [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("dialog", dialogs.append)
    expect.set_options(timeout=60_000)

    page.goto(lab_url)
    expect(page.get_by_text("(ipykernel) | Idle")).to_be_visible()
    page.get_by_role("button", name="No", exact=True).click()  # The offer of Jupyter news.
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.locator('.lm-Menu [data-command="runmenu:run-all"]').click()
    expect(page.get_by_text(f"Joint σ {joint_sigma([0.8, 1, 1.2], 0.5):.2f}")).to_be_visible()
    page.get_by_label("sort by").select_option(label="clip id")
    clip_cells = page.locator(".queue tr[data-key] td:first-child")

    # A double click on a cell lists its clips, one of which has an HTML tag as its id.
    page.set_viewport_size(LAPTOP_VIEWPORT)
    page.get_by_label("model").evaluate("element => element.scrollIntoView()")
    true, predicted = table.set_index("clip").loc[HTML_CLIP_ID, ["emotion", "predicted"]]
    page.get_by_title(f"{true} as {predicted}").dblclick()
    cell = table[(table.emotion == true) & (table.predicted == predicted)]
    expect(page.get_by_text(f"{len(cell)} clips {true} as {predicted}")).to_be_visible()
    expect(clip_cells).to_have_text(sorted(cell["clip"])[:8])
    read_player_bytes = """async () => {
        const { src } = document.querySelector("audio");
        return [...new Uint8Array(await (await fetch(src)).arrayBuffer())];
    }"""

    def read_player_samples():
        return soundfile.read(io.BytesIO(bytes(page.evaluate(read_player_bytes))))[0]

    def check_playback(clip):
        expect(page.get_by_text(f"Label {clip} as:")).to_be_attached()
        page.wait_for_function("document.querySelector('audio').played.length")
        expected = soundfile.read(clips.path[clip])[0]
        np.testing.assert_allclose(read_player_samples(), expected, atol=1e-4)

    for selector in (".heatmap:has(button)", ".queue", "audio", ".label-buttons"):
        expect(page.locator(selector)).to_be_in_viewport(ratio=0.99)

    # The player's own button fetches the clip, and a digit then labels it.
    assert not read_player_samples().any()
    page.locator("audio").click(position={"x": 26, "y": 16})
    check_playback(clip := min(cell["clip"]))
    new_label = "happy" if true == "neutral" else "neutral"
    page.keyboard.press("2" if true == "neutral" else "1")
    expect(page.get_by_text(f"{tmp_path}/corrections/synthetic.csv (1 saved)")).to_be_visible()
    assert read_corrections(tmp_path / "corrections/synthetic.csv").emotion.to_dict() == {
        (clip, clips.audio[clip]): new_label
    }
    page.locator(".label-buttons").get_by_role("button", name=true).click()
    expect(page.get_by_text("(0 saved)")).to_be_visible()

    # A lasso around the six leftmost points of the first map lists their clips.
    page.set_viewport_size(FULL_NOTEBOOK_VIEWPORT)
    first_map = page.locator("svg.map").first
    points = first_map.locator("path").evaluate_all(
        "paths => paths.map(path => [Number(path.dataset.key), path.getScreenCTM().e])"
    )
    points.sort(key=lambda point: point[1])
    box, edge = first_map.bounding_box(), (points[5][1] + points[6][1]) / 2
    top, bottom = box["y"] + 2, box["y"] + box["height"] - 2
    page.mouse.move(box["x"] + 2, top)
    page.mouse.down()
    for corner in [(edge, top), (edge, bottom), (box["x"] + 2, bottom)]:
        page.mouse.move(*corner, steps=3)
    page.mouse.up()
    expected_clips = sorted(table["clip"][key] for key, _ in points[:6])
    expect(clip_cells).to_have_text(expected_clips)
    expect(page.locator("svg.map path:not(.unselected)")).to_have_count(12)

    # Clicking a point loads its clip into the player.
    point = first_map.locator("path").last
    clip = table["clip"][int(point.get_attribute("data-key"))]
    point.click()
    check_playback(clip)

    def locate_slider(name):
        return page.locator(".widget-slider", has_text=name).locator(".noUi-handle")

    initial_svg = first_map.inner_html()
    locate_slider("perplexity").press("Home")
    expect(page.get_by_text("perplexity 5:")).to_be_visible()
    assert first_map.inner_html() != initial_svg
    locate_slider("size").press("ArrowLeft")
    expect(
        page.get_by_text(f"Joint σ {joint_sigma([0.8, 1], 0.5):.2f}, with weights 0.71, 0.29.")
    ).to_be_visible()

    check_uploads(page, tmp_path)

    assert not dialogs
    hosts = {urlsplit(url.removeprefix("blob:")).hostname for url in urls}
    assert hosts - {None} == {"127.0.0.1"}
