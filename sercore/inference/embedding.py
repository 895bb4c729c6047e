"""Fixed-length speech embeddings for a user's own classifier."""

import numpy as np
from numpy.typing import NDArray

from sercore.encoders.base import PARTS
from sercore.encoders.embeddings import embed_with_encoders
from sercore.encoders.presets import resolve_preset
from sercore.errors import SercoreError
from sercore.inference.inputs import AudioInputs, parse_audio, provide_paths
from sercore.utils.devices import select_device


def embed(
    audio: AudioInputs,
    system: str = "fast",
    *,
    sample_rate: int | None = None,
    device: str = "auto",
) -> NDArray[np.float32]:
    """Return the frozen encoder embeddings that the linear probe classifies. They are cached.

    Parameters
    ----------
    audio
        One recording or several: paths, pairs ``(samples, sample_rate)``, or arrays.
    system
        ``"fast"``, ``"accurate"``, or comma-separated encoders (Hub repositories or directories).
    sample_rate
        The rate in Hz of the arrays that are not in a pair.
    device
        ``"auto"``, ``"cpu"``, ``"cuda"`` or ``"mps"``.

    Returns
    -------
    numpy.ndarray
        Float32, of shape ``(n_clips, n_features)``: the mean and standard deviation over the
        detected speech of each layer's hidden states, then of its feed-forward activations, for
        each encoder. A clip without detected speech is embedded whole. Features are not
        standardised.

    Examples
    --------
    >>> from sercore import load_corpus
    >>> embed(load_corpus("synthetic").path[:3], system="whisper-tiny:1").shape
    (3, 3840)
    """
    preset = resolve_preset(system)
    if preset.is_adapted:
        raise SercoreError(f"system must name encoders, not an adapted system, got {system!r}.")
    with provide_paths(parse_audio(audio, sample_rate)) as paths:
        embeddings = embed_with_encoders(paths, preset.encoders, device=select_device(device))
    layers = [layer for encoded in embeddings for part in PARTS for layer in encoded.parts[part]]
    return np.concatenate(layers, axis=1, dtype=np.float32)
