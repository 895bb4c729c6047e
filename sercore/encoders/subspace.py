"""Nyström projection of high-dimensional embeddings onto the span of the training clips.

Ridge weights lie in that span (the representer theorem), so the projection is lossless for up to
`LANDMARK_COUNT` training clips. Beyond that, the span of a random sample of landmark clips keeps
the cost linear in the clip count. Embeddings are read from disk `CHUNK_SIZE` clips at a time.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.linalg
import torch
from numpy.typing import NDArray
from torch import Tensor

from sercore.encoders.embeddings import Embeddings
from sercore.encoders.head import LinearHead
from sercore.utils.cache import get_or_compute_array, make_cache_key

LANDMARK_COUNT = 2048
CHUNK_SIZE = 4096
IN_DISTRIBUTION_QUANTILE = 0.95
"""The fraction of the training clips whose distance is at most 1."""
_JITTER = 1e-3
"""Added to the kernel's diagonal, whose mean is 1. It is 1% of the probe's smallest penalty."""

type Rows = NDArray[np.int64]


@dataclass(frozen=True)
class CoordinateView:
    """A selection of rows of memory-mapped coordinates, which are read only when indexed."""

    coordinates: NDArray[np.float32]
    rows: Rows
    centring: tuple[NDArray[np.float32], Rows] | None = None
    """The group means ``(n_groups, n_components)`` to subtract, and each row's group index."""

    @property
    def shape(self) -> tuple[int, int]:
        """The number of selected rows, and of components."""
        return len(self.rows), self.coordinates.shape[1]

    def __getitem__(self, indices: Rows) -> NDArray[np.float32]:
        values = self.coordinates[self.rows[indices]]
        if self.centring:
            means, groups = self.centring
            values -= means[groups[indices]]
        return values

    def select(self, indices: Rows) -> "CoordinateView":
        """Return a view of the rows at `indices`, without reading them."""
        centring = (self.centring[0], self.centring[1][indices]) if self.centring else None
        return CoordinateView(self.coordinates, self.rows[indices], centring)

    def centre_groups(self, groups: Rows) -> "CoordinateView":
        """Return a view with each group's mean subtracted. `groups` numbers them from 0."""
        sizes = np.bincount(groups)
        means = np.zeros((len(sizes), self.shape[1]), np.float32)
        for group, size in enumerate(sizes):
            for indices in split_into_chunks(np.flatnonzero(groups == group)):
                means[group] += self[indices].sum(axis=0) / size
        return CoordinateView(self.coordinates, self.rows, (means, groups))


@dataclass(frozen=True)
class Subspace:
    """The span of the landmark clips' standardised embeddings."""

    embeddings: Sequence[Embeddings]
    training_rows: Rows
    landmarks: Rows
    factor: NDArray[np.float32]
    """The lower Cholesky factor ``(n_landmarks, n_landmarks)`` of the landmarks' kernel."""
    coordinates: NDArray[np.float32]
    """A memory map ``(n_clips, n_landmarks)``, for training and non-training clips."""
    norms: NDArray[np.float32]
    """The norm of each clip's standardised embeddings, before the projection."""

    @cached_property
    def radius(self) -> float:
        """The norm that has distance 1. A clip beyond it is treated as out-of-distribution."""
        return float(np.quantile(self.norms[self.training_rows], IN_DISTRIBUTION_QUANTILE)) or 1.0

    def make_head(
        self, coefficients: NDArray[np.floating], intercept: NDArray[np.floating]
    ) -> LinearHead:
        """Convert a linear model of the coordinates to the equivalent head on raw embeddings."""
        solution = scipy.linalg.solve_triangular(self.factor, coefficients, trans="T", lower=True)
        dual_weights = torch.from_numpy(solution).float() / len(self.embeddings)
        weights, moments, bias = [], [], np.zeros(coefficients.shape[1])
        unit_norm = self.radius * len(self.embeddings) ** 0.5
        for encoded in self.embeddings:
            parts: dict[str, list[Tensor]] = {part: [] for part in encoded.parts}
            statistics: dict[str, list[Tensor]] = {part: [] for part in encoded.parts}
            for block in _fit_blocks(encoded, self.training_rows):
                statistics[block.part].append(torch.stack([block.mean, block.scale * unit_norm]))
                features = block.standardise_rows(self.landmarks)
                matrix = features.T @ dual_weights / block.scale[:, None]
                parts[block.part].append(matrix)
                bias -= (block.mean.double() @ matrix.double()).numpy()
            weights.append({part: torch.stack(layers).numpy() for part, layers in parts.items()})
            moments.append({part: torch.stack(statistics[part], dim=1).numpy() for part in parts})
        return LinearHead(weights, bias + intercept, moments)


def fit_subspace(
    embeddings: Sequence[Embeddings], training_rows: Rows, pool_rows: Rows | None = None
) -> Subspace:
    """Fit the standardisation and the projection on the `training_rows`, and project every row.

    Every encoder contributes equally to the linear kernel, as do its layers and parts. The result
    is cached. Unlabelled `pool_rows` supply landmarks, but do not affect the standardisation.
    """
    landmarks, clip_count = _select_landmarks(training_rows, pool_rows), embeddings[0].clip_count

    def compute_factor_and_coordinates() -> Iterator[NDArray[np.float32]]:
        blocks = [block for encoded in embeddings for block in _fit_blocks(encoded, training_rows)]

        def compute_kernel(rows: Rows) -> NDArray[np.float32]:
            """Return the kernel with the landmarks and, in a last column, with the clip itself."""
            kernel = np.zeros((len(rows), len(landmarks) + 1), np.float32)
            for block in blocks:
                landmark_features = block.standardise_rows(landmarks).numpy()
                # NumPy computes only a triangle of an array's product with its own transpose.
                clip_features = (
                    landmark_features if rows is landmarks else block.standardise_rows(rows).numpy()
                )
                kernel[:, :-1] += clip_features @ landmark_features.T
                kernel[:, -1] += np.vecdot(clip_features, clip_features)
            kernel /= len(embeddings)
            return kernel

        landmark_kernel = compute_kernel(landmarks)
        factor = factorise_regularised(landmark_kernel[:, :-1].astype(float), _JITTER)
        factor = factor.astype(np.float32)
        yield np.pad(factor, [(0, 0), (0, 1)])
        for rows in split_into_chunks(np.arange(clip_count)):
            kernel = np.empty((len(rows), len(landmarks) + 1), np.float32)
            is_landmark = np.isin(rows, landmarks)
            kernel[is_landmark] = landmark_kernel[np.isin(landmarks, rows)]
            kernel[~is_landmark] = compute_kernel(rows[~is_landmark])
            kernel[:, :-1] = scipy.linalg.solve_triangular(factor, kernel[:, :-1].T, lower=True).T
            kernel[:, -1] **= 0.5
            yield kernel

    keys = [encoded.key for encoded in embeddings]
    key = make_cache_key("products", fit_subspace, keys, training_rows, landmarks)
    stacked = get_or_compute_array(key, len(landmarks) + clip_count, compute_factor_and_coordinates)
    factor, coordinates = np.split(stacked[:, :-1], [len(landmarks)])
    norms = stacked[len(landmarks) :, -1]
    return Subspace(embeddings, training_rows, landmarks, factor, coordinates, norms)


def factorise_regularised[T: np.floating](
    matrix: NDArray[T], diagonal: float | NDArray[np.floating]
) -> NDArray[T]:
    """Return the lower Cholesky factor of the symmetric `matrix` plus a `diagonal`."""
    regularised = matrix.copy()
    regularised[np.diag_indices(len(matrix))] += diagonal
    return scipy.linalg.cholesky(regularised.T, lower=True, overwrite_a=True, check_finite=False)


def split_into_chunks(rows: Rows) -> list[Rows]:
    """Split `rows` into chunks of at most `CHUNK_SIZE`."""
    return np.split(rows, range(CHUNK_SIZE, len(rows), CHUNK_SIZE))


def _select_landmarks(training_rows: Rows, pool_rows: Rows | None = None) -> Rows:
    """Sample the training rows. The pool gets the remaining landmarks, and at least a quarter."""
    rng = np.random.default_rng(0)
    training = rng.permutation(training_rows)
    pool = rng.permutation(np.setdiff1d(training[:0] if pool_rows is None else pool_rows, training))
    pool = pool[: max(LANDMARK_COUNT - len(training), LANDMARK_COUNT // 4)]
    return np.union1d(training[: LANDMARK_COUNT - len(pool)], pool)


@dataclass(frozen=True)
class _FeatureBlock:
    """The features of a single part of a layer, with their training mean and scale."""

    part: str
    values: Tensor
    mean: Tensor
    scale: Tensor

    def standardise_rows(self, rows: Rows) -> Tensor:
        return _read_rows(self.values, rows).sub_(self.mean).div_(self.scale)


def _fit_blocks(embeddings: Embeddings, training_rows: Rows) -> Iterator[_FeatureBlock]:
    block_count = sum(map(len, embeddings.parts.values()))
    chunks = split_into_chunks(training_rows)
    for part, layers in embeddings.parts.items():
        for values in map(torch.from_numpy, layers):
            mean, squared_error = torch.zeros(2, values.shape[1])
            for rows in chunks:
                mean += _read_rows(values, rows).sum(dim=0)
            mean /= len(training_rows)
            for rows in chunks:
                squared_error += _read_rows(values, rows).sub_(mean).square_().sum(dim=0)
            std = (squared_error / len(training_rows)).sqrt()
            # The floor prevents near-constant features from dominating after division.
            scale = std + 0.1 * std.median() + 1e-6
            scale *= ((std / scale).square().sum().clamp(min=1) * block_count).sqrt()
            yield _FeatureBlock(part, values, mean, scale)


def _read_rows(values: Tensor, rows: Rows) -> Tensor:
    return values.index_select(0, torch.tensor(rows)).float()
