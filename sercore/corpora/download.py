"""Corpus downloads, with retries, checksum verification and atomic extraction."""

__lazy_modules__ = ["pooch", "requests", "requests.adapters", "urllib3.util"]

import logging
import time
import zipfile
from importlib.metadata import version
from pathlib import Path

import pooch
import requests
from requests.adapters import HTTPAdapter
from tqdm import tqdm
from urllib3.util import Retry

from sercore.corpora.source import Archive, Source
from sercore.errors import UnavailableError
from sercore.utils.paths import write_atomically

logger = logging.getLogger(__name__)

_CONNECT_SECONDS, _READ_SECONDS = 3, 20
_RETRY_COUNT, _BACKOFF_SECONDS, _MAX_RETRY_AFTER_SECONDS = 4, 2.0, 120


def download_archive(source: Source, archive: Archive, directory: Path) -> None:
    """Download `archive` and extract it to `directory`, which must be absent or empty."""
    logger.warning("Downloading %s. %s.", source.title, source.credit)
    try:
        with write_atomically(directory) as temporary_directory:
            path = pooch.retrieve(
                archive.url,
                archive.checksum,
                "download.zip",
                temporary_directory.parent,
                downloader=_fetch_url,
            )
            with zipfile.ZipFile(path) as zip_file:
                zip_file.extractall(temporary_directory)
    except (OSError, ValueError) as error:
        # pooch reports a checksum mismatch as a ValueError, and requests' errors are OSErrors.
        cause = "checksum mismatch" if type(error) is ValueError else _describe_error(error)
        raise UnavailableError(
            f"{source.title} is not in {directory} and could not be downloaded ({cause}). "
            f"Extract {archive.url} there, or set SERCORE_DATA to the directory that contains "
            f"{source.name}/."
        ) from error


def _fetch_url(url: str, path: str, _pooch: object) -> None:
    """Write `url` to `path`, retrying HTTP 429 and 5xx, timeouts and interrupted transfers."""
    retry = Retry(
        total=_RETRY_COUNT,
        connect=1,  # The first retry has no backoff, so an offline machine fails fast.
        other=0,
        status_forcelist=[429, *range(500, 600)],
        backoff_factor=_BACKOFF_SECONDS,
        retry_after_max=_MAX_RETRY_AFTER_SECONDS,
        raise_on_status=False,
    )
    with requests.Session() as session:
        session.headers["User-Agent"] = f"sercore/{version('sercore')} (corpus download)"
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(max_retries=retry))
        # `Retry` covers a request up to its headers. This loop covers the streamed body.
        for attempt in range(_RETRY_COUNT + 1):
            response = session.get(url, stream=True, timeout=(_CONNECT_SECONDS, _READ_SECONDS))
            response.raise_for_status()
            try:
                return _write_body(response, Path(path))
            except requests.RequestException:
                if attempt == _RETRY_COUNT:
                    raise
                time.sleep(_BACKOFF_SECONDS * 2**attempt)


def _write_body(response: requests.Response, path: Path) -> None:
    size = int(response.headers.get("Content-Length", 0))
    with response, path.open("wb") as file, tqdm(total=size, unit="B", unit_scale=True) as bar:
        for chunk in response.iter_content(1 << 16):
            bar.update(file.write(chunk))


def _describe_error(error: Exception) -> str:
    if (response := getattr(error, "response", None)) is not None:
        return f"HTTP {response.status_code}"
    return getattr(error, "strerror", None) or type(error).__name__
