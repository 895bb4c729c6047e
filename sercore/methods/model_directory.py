"""A trained model, and its on-disk format: a directory of JSON and safetensors."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch
from numpy.typing import NDArray
from torch import Tensor

from sercore.audio import SAMPLE_RATE
from sercore.audio.bandwidth import FULL_BAND, Passband
from sercore.encoders.base import MAX_WINDOW_SECONDS, PARTS
from sercore.encoders.head import MOMENTS_SUFFIX, LinearHead
from sercore.errors import SercoreError
from sercore.methods.model_card import render_card
from sercore.utils.paths import require_empty_directory, write_atomically

FORMAT = 4
SYSTEM_FORMAT = 3
"""Format 4 only adds to a probe, so any other system is written for older readers too."""
PRETRAINED = "pretrained"
PRETRAINED_DIRECTORY = Path(__file__).parents[1] / PRETRAINED
PREPROCESSING = {"sample_rate": SAMPLE_RATE, "channels": "mean"}
"""The preprocessing of detected speech that the weights assume. Stored, and compared on load."""
PROBE_PREPROCESSING = PREPROCESSING | {
    "trim_below_db": 35,
    "level": "zero mean, unit variance",
    "window_seconds": MAX_WINDOW_SECONDS,
    "pooling": "mean and deviation of each layer's hidden and inner activations",
}

BANDS = ("wide", "telephone")

type Label = str | int | float | bool


@dataclass(frozen=True)
class SystemState:
    """What restores a fitted `System`, given the code that constructs it."""

    name: str | None
    """Its name in the registry. None if it was constructed directly."""
    class_name: str
    settings: dict[str, Any]
    """The values of its `Settings`, never the name of a profile."""
    values: dict[str, Any]
    tensors: Mapping[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class TrainedModel:
    """A linear probe (`encoders` and `heads`), or the state of any other system."""

    emotions: list[str]
    passband: Passband
    """The frequency range of the training clips in Hz, to which every input is filtered."""
    card: dict[str, Any]
    """The system's name, its training data and its metrics on held-out clips."""
    encoders: list[str] = field(default_factory=list)
    """Names for `find_checkpoint`, with revision and layers."""
    heads: dict[str, LinearHead] = field(default_factory=dict)
    """A calibrated head for each of `BANDS`."""
    neutral_logits: dict[str, list[float]] = field(default_factory=dict)
    """For each of `BANDS`, the mean logits of held-out neutral clips. Enrolment requires them."""
    system: SystemState | None = None
    temperature: float = 1.0
    """Divides the log probabilities of `system`."""
    trained_with_vad: bool = True
    """False if its training clips were at most trimmed by level, as in format 1."""
    labels: dict[str, Label] | None = None
    """The label that `Recogniser.fit` was given for each class, including excluded rare ones."""


def save_model(model: TrainedModel, directory: Path) -> None:
    """Write `model.json`, the weights as safetensors, and the model card, `README.md`."""
    require_empty_directory(directory)
    description: dict[str, Any]
    if system := model.system:
        description = {
            "format": SYSTEM_FORMAT,
            "preprocessing": PREPROCESSING,
            "system": {name: value for name, value in vars(system).items() if name != "tensors"},
            "temperature": model.temperature,
        }
        copies = {name: tensor.contiguous().clone() for name, tensor in system.tensors.items()}
        file_name, content = "weights.safetensors", safetensors.torch.save(copies)
    elif model.heads:
        description = {
            "format": FORMAT,
            "preprocessing": PROBE_PREPROCESSING,
            "encoders": model.encoders,
            "neutral_logits": model.neutral_logits,
        }
        tensors = {
            f"{band}.{key}": values
            for band, head in model.heads.items()
            for key, values in head.to_tensors().items()
        }
        file_name, content = "head.safetensors", safetensors.numpy.save(tensors)
    else:
        raise SercoreError("The model cannot be saved: its system does not implement get_state.")
    description |= {
        "emotions": model.emotions,
        "labels": model.labels,
        "passband_hz": model.passband,
        "trained_with_vad": model.trained_with_vad,
        "card": model.card,
    }
    with write_atomically(directory.absolute()) as staging:
        staging.mkdir()
        (staging / "model.json").write_text(json.dumps(description, indent=2) + "\n")
        (staging / file_name).write_bytes(content)
        (staging / "README.md").write_text(render_card(description), encoding="utf-8")


def load_model(directory: Path) -> TrainedModel:
    """Read and validate a model directory. No code in it is executed.

    `PRETRAINED` names the package's model, unless the working directory has a model of that name.
    """
    if directory == Path(PRETRAINED) and not (directory / "model.json").exists():
        directory = PRETRAINED_DIRECTORY
    try:
        description = json.loads((directory / "model.json").read_bytes())
        if description["format"] not in range(1, FORMAT + 1):
            raise ValueError(
                f"its format is {description['format']!r}, not 1 to {FORMAT}; upgrade sercore"
            )
        if description["format"] == 1:
            description |= {"passband_hz": FULL_BAND, "trained_with_vad": False}
        is_probe = "system" not in description
        if description["preprocessing"] != (PROBE_PREPROCESSING if is_probe else PREPROCESSING):
            raise ValueError("its preprocessing has been edited")
        low, high = map(int, description["passband_hz"])
        if not FULL_BAND[0] <= low < high <= FULL_BAND[1]:
            raise ValueError(f"its passband_hz, {low} to {high}, is not within {FULL_BAND}")
        emotions, labels = description["emotions"], description.get("labels")
        if labels is not None and not (isinstance(labels, dict) and set(emotions) <= set(labels)):
            raise ValueError("its labels do not cover its emotions")
        return TrainedModel(
            emotions=emotions,
            passband=(low, high),
            card=description["card"],
            trained_with_vad=description["trained_with_vad"],
            labels=labels,
            **(_read_probe if is_probe else _read_system)(description, directory),
        )
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise SercoreError(f"{directory} is not a readable sercore model: {cause}") from error


def _read_system(description: dict[str, Any], directory: Path) -> dict[str, Any]:
    tensors = safetensors.torch.load_file(directory / "weights.safetensors")
    if any(tensor.isnan().any() for tensor in tensors.values()):
        raise ValueError("its weights contain NaN")
    if not 0 < (temperature := description["temperature"]) < math.inf:
        raise ValueError(f"its temperature, {temperature}, is not a positive number")
    system = SystemState(**description["system"], tensors=tensors)
    return {"system": system, "temperature": temperature}


def _read_probe(description: dict[str, Any], directory: Path) -> dict[str, Any]:
    tensors = safetensors.numpy.load_file(directory / "head.safetensors")
    emotions, encoders = description["emotions"], description["encoders"]
    moments = {key: tensors[key] for key in tensors if key.endswith(MOMENTS_SUFFIX)}
    weights = [tensors[key] for key in tensors.keys() - moments]
    neutral_logits = dict(description.get("neutral_logits", {}))
    logits = [np.array(neutral_logits[band], float, ndmin=1) for band in BANDS if neutral_logits]
    if len(weights) != len(BANDS) * (1 + len(PARTS) * len(encoders)) or not all(
        values.shape[-1] == len(emotions) and np.isfinite(values).all()
        for values in [*weights, *logits]
    ):
        raise ValueError("its weights do not fit its emotions and encoders")
    for key, values in moments.items():
        shape = 2, *tensors[key.removesuffix(MOMENTS_SUFFIX)].shape[:-1]
        if values.shape != shape or not np.isfinite(values).all() or (values[1] <= 0).any():
            raise ValueError(f"its tensor {key} is not a mean and a scale of shape {shape}")
    heads = {band: _read_head(tensors, f"{band}.") for band in BANDS}
    return {"encoders": encoders, "heads": heads, "neutral_logits": neutral_logits}


def _read_head(tensors: dict[str, NDArray[Any]], prefix: str) -> LinearHead:
    return LinearHead.from_tensors(
        {key.removeprefix(prefix): tensors[key] for key in tensors if key.startswith(prefix)}
    )
