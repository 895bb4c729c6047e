"""Two-dimensional t-SNE projections of embeddings."""

__lazy_modules__ = ["sklearn.decomposition", "sklearn.manifold"]

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

from sercore.utils.cache import get_or_compute_array, make_cache_key

_MAX_PCA_COMPONENTS = 50


def compute_tsne(
    embeddings: NDArray[Any], *, perplexity: float = 20, seed: int = 0
) -> NDArray[np.float32]:
    """Project `(n_clips, n_features)` to `(n_clips, 2)` with PCA and t-SNE, and cache the result.

    Examples
    --------
    >>> compute_tsne(np.eye(5), perplexity=30).shape
    (5, 2)
    """
    clip_count = len(embeddings)
    perplexity = clamp_perplexity(perplexity, clip_count)
    if clip_count < 3 or (embeddings == embeddings[0]).all():
        # t-SNE is undefined here, so return distinct points on the diagonal.
        return np.arange(clip_count, dtype=np.float32)[:, None].repeat(2, axis=1)

    def project_embeddings() -> Iterator[NDArray[np.float32]]:
        pca = PCA(min(_MAX_PCA_COMPONENTS, *embeddings.shape), random_state=seed)
        reduced = pca.fit_transform(embeddings.astype(np.float32))
        yield TSNE(perplexity=perplexity, random_state=seed).fit_transform(reduced)

    key = make_cache_key("maps", compute_tsne, embeddings, float(perplexity), seed)
    return get_or_compute_array(key, clip_count, project_embeddings)


def clamp_perplexity(perplexity: float, clip_count: int) -> float:
    """Limit `perplexity` to a third of `clip_count`, as `compute_tsne` does."""
    return max(1, min(perplexity, (clip_count - 1) // 3))
