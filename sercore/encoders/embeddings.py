"""Pooled encoder embeddings of audio files, cached by content in shards of several clips."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.metadata import version
from itertools import batched, chain, product
from operator import methodcaller
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from numpy.typing import NDArray

from sercore import audio
from sercore.audio import silero, telephone, vad
from sercore.audio.augmentation import add_random_noise
from sercore.encoders import base, encoding
from sercore.encoders.batching import map_in_threads
from sercore.encoders.checkpoints import Checkpoint, find_checkpoint
from sercore.encoders.linear import get_weight_dtype
from sercore.errors import SercoreError
from sercore.utils import devices
from sercore.utils.cache import get_or_create_entry, has_valid_checksum, hash_values, make_cache_key
from sercore.utils.paths import get_cache_directory
from sercore.utils.progress import track_progress

_SHARD_SIZE = 64
"""Embeddings per cache entry. An interrupted run loses at most this many."""

type _Parts = dict[str, NDArray[np.float16]]
type _Requests = dict[str | Path, list[str]]
"""For each file, the ids of its embeddings: its content's hash, with or without `_NOISY_SUFFIX`."""

_NOISY_SUFFIX, _FILES_PER_BATCH = "-noisy", 32


@dataclass(frozen=True)
class Embeddings:
    """The pooled embeddings of a sequence of clips from a single encoder."""

    checkpoint: Checkpoint
    clip_count: int
    load_parts: Callable[[], _Parts]
    key: str
    """Identifies the audio, checkpoint and code, for the cache keys of derived data."""

    @cached_property
    def parts(self) -> _Parts:
        """For each of `PARTS`, a memory map of shape ``(n_layers, n_clips, n_features)``.

        They are gathered on first use, so not at all if the derived data is cached.
        """
        return self.load_parts()

    def select_layer(self, layer: int) -> "Embeddings":
        """Return the embeddings of a single `layer`, which is one of `checkpoint.layers`."""
        index = self.checkpoint.layers.index(layer)
        return replace(
            self,
            load_parts=lambda: {part: self.parts[part][index : index + 1] for part in self.parts},
            key=f"{self.key}:{layer}",
        )


def embed_files(
    paths: Iterable[str | Path],
    encoder: str,
    *,
    device: torch.device,
    is_narrowband: bool = False,
    noisy_paths: Iterable[str | Path] = (),
) -> Embeddings:
    """Embed the detected speech of audio files. Only uncached clips are computed.

    Parameters
    ----------
    encoder
        A name for `find_checkpoint`.
    is_narrowband
        Resample every clip through 8 kHz first.
    noisy_paths
        Files to embed after `add_random_noise`. Their rows follow those of `paths`.

    Examples
    --------
    >>> from sercore import load_corpus
    >>> paths = load_corpus("synthetic").path[:3]
    >>> embed_files(paths, "whisper-tiny", device=torch.device("cpu")).parts["hidden"].shape
    (4, 3, 768)
    """
    rows = [(path, "") for path in paths] + [(path, _NOISY_SUFFIX) for path in noisy_paths]
    checkpoint = find_checkpoint(encoder)
    if not rows:
        raise SercoreError("There are no clips to embed: paths and noisy_paths are empty.")
    dtypes = devices.get_compute_dtype(device), get_weight_dtype(device)
    settings = str(checkpoint), device.type, dtypes, is_narrowband
    key = make_cache_key("embeddings", embed_files, settings, version(silero.DISTRIBUTION))
    files = list(dict.fromkeys(path for path, _ in rows))
    file_hashes = dict(zip(files, audio.hash_files(files), strict=True))
    ids = [file_hashes[path] + suffix for path, suffix in rows]
    shards = _find_shards(get_cache_directory() / key, ids)
    missing: _Requests = {}
    for clip_id, (path, _) in dict(zip(ids, rows, strict=True)).items():
        if clip_id not in shards:
            missing.setdefault(path, []).append(clip_id)
    if missing:
        shards |= _write_shards(key, _embed_requests(missing, checkpoint, device, is_narrowband))
    stacked_key = make_cache_key("embeddings", embed_files, key, ids)
    return Embeddings(checkpoint, len(ids), partial(_stack_shards, ids, shards), stacked_key)


def embed_with_encoders(
    paths: Iterable[str],
    encoders: Sequence[str],
    *,
    device: torch.device,
    is_narrowband: bool = False,
    noisy_paths: Iterable[str] = (),
) -> list[Embeddings]:
    """Call `embed_files` per encoder, after resolving all names so that a bad one fails early."""
    names = [str(find_checkpoint(name)) for name in encoders]
    paths, noisy_paths = list(paths), list(noisy_paths)
    return [
        embed_files(
            paths, name, device=device, is_narrowband=is_narrowband, noisy_paths=noisy_paths
        )
        for name in names
    ]


def _embed_requests(
    requests: _Requests, checkpoint: Checkpoint, device: torch.device, is_narrowband: bool
) -> Iterator[tuple[str, encoding.Embedding]]:
    """Return each id with its embedding. A file is decoded once for its clean and noisy copy."""

    def load_speech(path: str | Path) -> list[audio.Waveform]:
        clean, copies = audio.load_audio(path, sample_rate=audio.SAMPLE_RATE), []
        for clip_id in requests[path]:
            waveform = add_random_noise(clean) if clip_id.endswith(_NOISY_SUFFIX) else clean
            waveform = telephone.simulate_telephone(waveform) if is_narrowband else waveform
            copies.append(vad.trim_to_speech(waveform))
        return copies

    waveforms = (
        waveform
        for paths in batched(requests, _FILES_PER_BATCH)
        for copies in map_in_threads(load_speech, paths, torch.device("cpu"))
        for waveform in copies
    )
    embeddings = encoding.encode_waveforms(
        encoding.load_encoder(checkpoint, device), waveforms, device=device
    )
    ids = [*chain.from_iterable(requests.values())]
    return zip(track_progress(ids, checkpoint.name), embeddings, strict=True)


def _write_shards(
    key: str, embeddings: Iterable[tuple[str, encoding.Embedding]]
) -> dict[str, Path]:
    """Cache `embeddings` as tensors named ``"{id}.{part}"``, and return each id's shard."""
    shards: dict[str, Path] = {}
    for batch in map(dict, batched(embeddings, _SHARD_SIZE)):
        content = safetensors.numpy.save(
            {f"{clip_id}.{part}": batch[clip_id][part] for clip_id in batch for part in base.PARTS}
        )
        name = f"{key}/{hash_values(*batch)}.safetensors"
        shard = get_or_create_entry(name, methodcaller("write_bytes", content))
        shards |= dict.fromkeys(batch, shard)
    return shards


def _find_shards(directory: Path, ids: Iterable[str]) -> dict[str, Path]:
    """Return an uncorrupted shard for each of `ids` that is cached in `directory`."""
    shards, remaining = dict[str, Path](), set(ids)
    for shard in sorted(directory.glob("*.safetensors")):
        with (
            suppress(FileNotFoundError, safetensors.SafetensorError),
            safetensors.safe_open(shard, "numpy") as file,
        ):
            matches = remaining & {name.partition(".")[0] for name in file.keys()}  # noqa: SIM118
            if matches and has_valid_checksum(shard):
                shards |= dict.fromkeys(matches, shard)
                remaining -= matches
    return shards


def _stack_shards(ids: list[str], shards: dict[str, Path]) -> _Parts:
    """Gather the embeddings of `ids` into memory-mapped temporary files.

    The files are filled with `write`, so that a full disk raises `OSError` and not SIGBUS.
    """
    rows_by_shard: dict[Path, list[int]] = {}
    for row, clip_id in enumerate(ids):
        rows_by_shard.setdefault(shards[clip_id], []).append(row)
    with ExitStack() as stack:
        files = {
            part: stack.enter_context(tempfile.TemporaryFile(dir=shards[ids[0]].parent))
            for part in base.PARTS
        }
        shapes = {}
        for shard, rows in rows_by_shard.items():
            tensors = safetensors.numpy.load_file(shard)
            for row, part in product(rows, base.PARTS):
                layers = tensors[f"{ids[row]}.{part}"]
                shapes[part] = len(layers), len(ids), layers.shape[1]
                for layer_index, layer in enumerate(layers):
                    files[part].seek((layer_index * len(ids) + row) * layer.nbytes)
                    files[part].write(layer.data)
        return {part: np.memmap(files[part], np.float16, shape=shapes[part]) for part in files}
