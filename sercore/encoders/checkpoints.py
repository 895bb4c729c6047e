"""Resolve an encoder's name to local checkpoint files at a fixed revision."""

__lazy_modules__ = ["huggingface_hub"]

import json
import re
import shlex
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub

from sercore.errors import SercoreError, UnavailableError, require_choice
from sercore.utils.cache import hash_file, hash_values

WEIGHTS_FILE, SHARD_INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
MODEL_TYPES = ("whisper", "wav2vec2", "wavlm", "hubert")

PINNED_CHECKPOINTS = {
    "whisper-tiny": "openai/whisper-tiny@169d4a4341b33bc18d8881c4b69c2e104e1cc0af",
    "whisper-base": "openai/whisper-base@e37978b90ca9030d5170a5c07aadb050351a65bb",
    "whisper-small": "openai/whisper-small@973afd24965f72e36ca33b3055d56a652f456b4d",
    "whisper-medium": "openai/whisper-medium@abdf7c39ab9d0397620ccaea8974cc764cd0953e",
    "whisper-turbo": "openai/whisper-large-v3-turbo@41f01f3fe87f28c78e2fbf8b568835947dd65ed9",
    "wav2vec2-base": "facebook/wav2vec2-base-960h@22aad52d435eb6dbaf354bdad9b0da84ce7d6156",
}
"""Short names for encoders at fixed revisions."""

_CONVERSION_SCRIPT = (
    "import sys, transformers; "
    "transformers.AutoModel.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])"
)


@dataclass(frozen=True)
class Checkpoint:
    """The local files of a pretrained encoder, and the range of layers to use."""

    source: str
    """The Hugging Face Hub repository, or the path of a local directory."""
    revision: str
    """The Hub commit, or the SHA-256 of a local directory's weights."""
    layers: range
    """The 1-based indices of the pooled layers. Later layers are not computed."""
    directory: Path
    config: dict[str, Any]

    @property
    def depth(self) -> int:
        """The number of layers in the full encoder."""
        return _get_layer_count(self.config)

    @property
    def name(self) -> str:
        """A short name for figures."""
        return f"{Path(self.source).name}:{self._layer_range}"

    def __str__(self) -> str:
        return f"{self.source}@{self.revision}:{self._layer_range}"

    @property
    def _layer_range(self) -> str:
        return f"{self.layers[0]}-{self.layers[-1]}".removeprefix("1-")


def find_checkpoint(name: str) -> Checkpoint:
    """Resolve `name` to a checkpoint, downloading it if necessary.

    Parameters
    ----------
    name
        ``SOURCE[@REVISION][:LAYERS]``. ``SOURCE`` is a key of `PINNED_CHECKPOINTS`, a Hugging Face
        Hub repository or a directory. ``LAYERS`` is the last layer, or a range such as ``12-22``.

    Examples
    --------
    >>> print(find_checkpoint("whisper-tiny:2"))
    openai/whisper-tiny@169d4a4341b33bc18d8881c4b69c2e104e1cc0af:2
    """
    match = re.fullmatch(r"(.*?)(?::(?:(\d+)-)?(\d+))?", name, re.DOTALL)
    assert match
    reference, requested_revision = PINNED_CHECKPOINTS.get(match[1], match[1]), ""
    source = reference
    if "@" in reference and not Path(reference).expanduser().is_dir():
        source, _, requested_revision = reference.rpartition("@")
    if source and (directory := Path(source).expanduser().absolute()).is_dir():
        source, revision = str(directory), _hash_weights(directory)
        if requested_revision not in ("", revision):
            raise SercoreError(
                f"The weights in {directory} do not match revision {requested_revision}."
            )
    else:
        directory = _download(source, requested_revision or None)
        revision = directory.name
    config = _read_config(directory)
    layer_count = _get_layer_count(config)
    first, last = int(match[2] or 1), int(match[3] or layer_count)
    if not 1 <= first <= last <= layer_count:
        raise SercoreError(
            f"{source} has layers 1 to {layer_count}, but {first} to {last} were requested."
        )
    return Checkpoint(source, revision, range(first, last + 1), directory, config)


def _get_layer_count(config: dict[str, Any]) -> int:
    return config.get("encoder_layers") or config["num_hidden_layers"]


def find_weight_files(directory: Path) -> list[Path]:
    """Return a checkpoint's single safetensors file, or else all of its shards."""
    if (directory / WEIGHTS_FILE).is_file():
        return [directory / WEIGHTS_FILE]
    if not (directory / SHARD_INDEX_FILE).is_file():
        raise _make_missing_weights_error(str(directory))
    shards = [directory / name for name in _read_shard_names(directory / SHARD_INDEX_FILE)]
    for shard in shards:
        if not shard.is_file():
            raise SercoreError(f"{directory} lacks {shard.name}, which {SHARD_INDEX_FILE} lists.")
    return shards


def _read_shard_names(index_path: Path) -> list[str]:
    try:
        names = sorted(set(json.loads(index_path.read_bytes())["weight_map"].values()))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise SercoreError(f"Cannot read the weight_map in {index_path}: {error!r}") from error
    # transformers would unpickle a shard that has another extension.
    if not names or not all(re.fullmatch(r"[\w.-]+\.safetensors", str(name)) for name in names):
        raise SercoreError(
            f"{index_path} must list .safetensors files in its own directory, not {names}."
        )
    return names


def _make_missing_weights_error(source: str) -> SercoreError:
    return SercoreError(
        f"{source} has neither {WEIGHTS_FILE} nor {SHARD_INDEX_FILE}. "
        "Pickled weights (.bin) are not loaded, since they can execute code. If you trust them, "
        "convert them with this command, and pass ./converted as the encoder:\n"
        f'python -c "{_CONVERSION_SCRIPT}" {shlex.quote(source)} converted'
    )


def _hash_weights(directory: Path) -> str:
    """Return the SHA-256 of a single weights file, or a hash of all the shards' hashes."""
    hashes = [hash_file(path) for path in find_weight_files(directory)]
    return hashes[0] if len(hashes) == 1 else hash_values(hashes)


def _download(repository: str, revision: str | None) -> Path:
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repository):
        raise SercoreError(
            f"Encoder {repository!r} is not a directory, a Hub repository (owner/model), "
            f"or one of: {', '.join(PINNED_CHECKPOINTS)}."
        )
    try:
        config = huggingface_hub.hf_hub_download(repository, "config.json", revision=revision)
        directory = Path(config).parent
        _read_config(directory)
        _download_weights(repository, directory.name)
    except OSError as error:
        raise UnavailableError(f"Could not fetch the encoder {repository}: {error}") from error
    return directory


def _download_weights(repository: str, commit: str) -> None:
    download = partial(huggingface_hub.hf_hub_download, repository, revision=commit)
    try:
        download(WEIGHTS_FILE)
    except huggingface_hub.errors.EntryNotFoundError as error:  # Offline too: shards may be cached.
        try:
            index_path = Path(download(SHARD_INDEX_FILE))
        except huggingface_hub.errors.RemoteEntryNotFoundError:
            if not isinstance(error, huggingface_hub.errors.RemoteEntryNotFoundError):
                raise error from None
            raise _make_missing_weights_error(repository) from None
        for name in _read_shard_names(index_path):
            download(name)


def _read_config(directory: Path) -> dict[str, Any]:
    try:
        config = json.loads((directory / "config.json").read_bytes())
    except (OSError, ValueError) as error:
        raise SercoreError(f"Cannot read the config.json in {directory}: {error}") from error
    require_choice("encoder model_type", config.get("model_type"), MODEL_TYPES)
    return config
