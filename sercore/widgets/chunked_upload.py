"""A file input and a recorder that upload in chunks, since Jupyter drops messages over 10 MiB."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anywidget
import traitlets

from sercore.errors import SercoreError


@dataclass(frozen=True)
class _Upload:
    upload_id: str
    directory: TemporaryDirectory[str] = field(default_factory=TemporaryDirectory)

    @property
    def path(self) -> Path:
        return Path(self.directory.name, "upload")


class ChunkedUpload(anywidget.AnyWidget):
    """Receives one file at a time. The browser sends a chunk once the last is acknowledged.

    `on_start` is called when an upload begins, and `on_complete` with a temporary path and the
    file's name when it ends. An exception from either is shown beside the input.
    """

    _esm = Path(__file__).with_suffix(".js")
    _css = Path(__file__).with_suffix(".css")

    accept = traitlets.Unicode().tag(sync=True)
    """The extensions that the file dialog offers, joined by commas."""

    def __init__(
        self,
        *,
        accept: str,
        on_start: Callable[[], object],
        on_complete: Callable[[Path, str], object],
    ) -> None:
        super().__init__(accept=accept)
        self._on_start, self._on_complete = on_start, on_complete
        self._upload: _Upload | None = None
        self.on_msg(lambda _, message, buffers: self.receive_chunk(buffers[0], **message))

    def receive_chunk(
        self, chunk: bytes | memoryview, *, upload_id: str, name: str, offset: int, size: int
    ) -> None:
        """Store the bytes at `offset` of a file of `size` bytes, and acknowledge them."""
        reply: dict[str, Any] = {"upload_id": upload_id}
        try:
            if offset == 0:
                self._discard_upload()
                self._on_start()
                self._upload = _Upload(upload_id)
            if self._upload is None or self._upload.upload_id != upload_id:
                self.send(reply | {"error": f"The upload of {name} was replaced by another."})
                return
            with self._upload.path.open("ab") as file:
                if file.tell() != offset:
                    raise SercoreError(f"The upload of {name} lost data. Choose the file again.")
                file.write(chunk)
            if offset + len(chunk) >= size:
                self._on_complete(self._upload.path, name)
                self._discard_upload()
        except Exception as error:  # Raised here, it would reach only Jupyter's log.
            message = str(error)
            if not isinstance(error, SercoreError):
                message = f"Cannot use {name}: {type(error).__name__}: {error}"
            if self._upload:
                message = message.replace(str(self._upload.path), name)
            reply["error"] = message
            self._discard_upload()
        self.send(reply)

    def _discard_upload(self) -> None:
        if self._upload:
            self._upload.directory.cleanup()
        self._upload = None
