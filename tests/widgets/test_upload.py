"""The kernel side of an upload. test_browser.py covers the front end."""

import hashlib
import io
import tempfile

import numpy as np
import pytest
import soundfile

from sercore.errors import AudioError
from sercore.widgets import UploadBox, upload
from tests.recordings import FakeRecogniser

SAMPLES = np.random.default_rng(0).integers(-9999, 9999, 40_000, dtype="int16")
NAME = "<b>$\\x$.wav"


@pytest.fixture
def wav():
    soundfile.write(buffer := io.BytesIO(), SAMPLES, 16000, format="WAV")
    return buffer.getvalue()


@pytest.fixture
def box(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return UploadBox(FakeRecogniser())


def send_chunk(box, content, start=0, stop=None, upload_id="first"):
    """Send `content[start:stop]`, and return the error in the reply, or None."""
    replies = []
    box.button.send = replies.append
    box.button.receive_chunk(
        content[start:stop], upload_id=upload_id, name=NAME, offset=start, size=len(content)
    )
    (reply,) = replies
    assert reply["upload_id"] == upload_id
    return reply.get("error")


def test_upload_concatenates_chunks_and_clears_the_previous_result(box, wav, tmp_path):
    for _ in range(2):
        assert send_chunk(box, wav, 0, 1000) is None
        assert (box.labels, box.output.children) == (None, ())
        assert send_chunk(box, wav, 1000) is None
        assert box.labels.sha256.tolist() == [hashlib.sha256(wav).hexdigest()]
    player, image, table = box.output.children
    np.testing.assert_array_equal(soundfile.read(io.BytesIO(player.value))[0] * 2**15, SAMPLES)
    assert bytes(image.value[1:4]) == b"PNG"
    assert "<td>sad</td>" in table.value
    assert not any(tmp_path.iterdir())


def test_replaced_upload_does_not_corrupt_the_next(box, wav, tmp_path):
    send_chunk(box, bytes(len(wav)), 0, 1000)
    send_chunk(box, wav, 0, 1000, "second")
    assert "replaced" in send_chunk(box, bytes(len(wav)), 1000)
    assert send_chunk(box, wav, 1000, None, "second") is None
    assert box.labels.sha256.tolist() == [hashlib.sha256(wav).hexdigest()]
    assert not any(tmp_path.iterdir())


def test_upload_reports_errors_and_recovers(box, wav, monkeypatch, tmp_path):
    def raise_memory_error(*arguments, **options):
        raise MemoryError("no memory")

    assert send_chunk(box, b"") == f"Cannot use {NAME}: it is empty."
    send_chunk(box, wav, 0, 1000)
    assert "lost data" in send_chunk(box, wav, 2000)
    with monkeypatch.context() as patch:
        patch.setattr(FakeRecogniser, "label", raise_memory_error)
        assert send_chunk(box, wav) == f"Cannot use {NAME}: MemoryError: no memory"
    assert box.labels is None
    assert not any(tmp_path.iterdir())
    assert send_chunk(box, wav) is None
    assert box.labels.predicted.tolist() == ["sad"]


def test_warning_escapes_the_file_name(box, wav, monkeypatch):
    def label_with_warning(self, path, on_error, label=FakeRecogniser.label):
        on_error(AudioError(path, "it is silent"))
        return label(self, path, on_error)

    monkeypatch.setattr(FakeRecogniser, "label", label_with_warning)
    send_chunk(box, wav)
    assert box.output.children[0].value == "Cannot use &lt;b&gt;$\\x$.wav: it is silent."


def test_long_recording_is_played_in_parts(box, wav, monkeypatch):
    monkeypatch.setattr(upload, "PLAYER_SECONDS", 1)
    send_chunk(box, wav)
    menu, player, *_ = box.output.children
    parts = []
    for _, start_seconds in menu.options:
        menu.value = start_seconds
        parts.append(soundfile.read(io.BytesIO(player.value), dtype="int16")[0])
    assert list(map(len, parts)) == [16000, 16000, 8000]
    np.testing.assert_array_equal(np.concatenate(parts), SAMPLES)
