"""The linear classification head that is applied to pooled encoder embeddings."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any, Self

import numpy as np
import scipy.special
import torch
from numpy.typing import NDArray

from sercore.encoders.base import PARTS
from sercore.encoders.encoding import Embedding
from sercore.errors import SercoreError

MOMENTS_SUFFIX = ".moments"
_BATCH_SIZE = 64


@dataclass(frozen=True)
class LinearHead:
    """An affine map from the embeddings of one or more encoders to class logits."""

    weights: list[dict[str, NDArray[np.float32]]]
    """Per encoder and part, an array of shape ``(n_layers, n_features, n_classes)``."""
    bias: NDArray[np.float64]
    """Shape ``(n_classes,)``."""
    moments: list[dict[str, NDArray[np.float32]]] | None = None
    """Per encoder and part, the training mean and a scale, of shape ``(2, n_layers, n_features)``.

    The norm of a clip's embeddings, standardised by them, is its distance for `scale_by_distance`.
    """

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, NDArray[Any]]) -> Self:
        """Build a head from the output of `to_tensors`. A missing tensor raises `KeyError`."""
        indices = range(len({key.partition(".")[0] for key in tensors} - {"bias"}))

        def read_parts(suffix: str) -> list[dict[str, NDArray[Any]]]:
            return [
                {part: tensors[f"{index}.{part}{suffix}"] for part in PARTS} for index in indices
            ]

        has_moments = any(key.endswith(MOMENTS_SUFFIX) for key in tensors)
        moments = read_parts(MOMENTS_SUFFIX) if has_moments else None
        return cls(read_parts(""), tensors["bias"], moments)

    def to_tensors(self) -> dict[str, NDArray[Any]]:
        """Return the parameters, keyed by ``"{encoder index}.{part}[.moments]"`` and ``"bias"``."""
        tensors: dict[str, NDArray[Any]] = {
            f"{index}.{part}{suffix}": values
            for suffix, encoders in (("", self.weights), (MOMENTS_SUFFIX, self.moments or []))
            for index, parts in enumerate(encoders)
            for part, values in parts.items()
        }
        return tensors | {"bias": self.bias}

    def compute_probabilities(
        self, embeddings: Iterable[Iterable[Embedding]]
    ) -> NDArray[np.float64]:
        """Return class probabilities of shape ``(n_clips, n_classes)``.

        Parameters
        ----------
        embeddings
            Per encoder, in the order of `weights`, the embeddings of at least one clip.
        """
        outputs = [
            torch.cat([self._apply_encoder(index, batch) for batch in batched(clips, _BATCH_SIZE)])
            for index, clips in zip(range(len(self.weights)), embeddings, strict=True)
        ]
        total = torch.stack(outputs).sum(dim=0).numpy()
        return scale_by_distance(total[:, :-1] + self.bias, np.sqrt(total[:, -1]))

    def _apply_encoder(self, index: int, clips: Sequence[Embedding]) -> torch.Tensor:
        """Return an encoder's terms of the logits, and in a last column of the squared distance."""
        outputs = torch.zeros(len(clips), len(self.bias) + 1, dtype=torch.float64)
        for part, weights in self.weights[index].items():
            features = torch.from_numpy(np.stack([clip[part] for clip in clips])).double()
            if features.shape[1:] != weights.shape[:-1]:
                raise SercoreError(
                    f"The model's weights do not fit its encoder: the {part!r} embeddings have "
                    f"shape {tuple(features.shape[1:])}, expected {weights.shape[:-1]}."
                )
            outputs[:, :-1] += features.flatten(1) @ torch.tensor(weights).flatten(0, 1).double()
            if self.moments:
                mean, scale = torch.tensor(self.moments[index][part])
                outputs[:, -1] += features.sub_(mean).div_(scale).square_().sum(dim=(1, 2))
        return outputs


def scale_by_distance(
    logits: NDArray[np.floating], distances: NDArray[np.floating]
) -> NDArray[np.float64]:
    """Return probabilities, with each clip's distance as its temperature where that is over 1.

    A linear model's logits grow with the distance from its training data, but its accuracy does
    not. The predicted class is unchanged.

    Examples
    --------
    >>> scale_by_distance(np.log([[0.9, 0.1]] * 2), np.array([0.5, 2])).round(2).tolist()
    [[0.9, 0.1], [0.75, 0.25]]
    """
    return scipy.special.softmax(logits / np.maximum(distances, 1)[:, np.newaxis], axis=1)
