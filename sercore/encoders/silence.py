"""Attention to Whisper's padding, through clustered keys and values of silence."""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

_CLUSTER_COUNT, _ITERATION_COUNT = 128, 5
_QUERY_COUNT, _MIN_RELATIVE_WEIGHT = 300, 0.1
_SINK_RATIO = 20


class SilenceCache(NamedTuple):
    """One layer's keys and values for 30 seconds of silence, averaged in clusters per head.

    Attending to `n` equal keys is the same as attending to one with ``log(n)`` added to its logit.
    """

    keys: Tensor
    """Shape ``(n_heads, n_clusters, head_dim)``, as for `values`."""
    values: Tensor
    assignments: Tensor
    """The cluster of each position, of shape ``(n_heads, n_positions)``."""

    @classmethod
    def from_positions(
        cls, queries: Tensor, keys: Tensor, values: Tensor, *, is_exact: bool = False
    ) -> Self:
        """Cluster ``(n_heads, n_positions, head_dim)`` tensors, or if `is_exact` keep them all."""
        if is_exact:
            return cls(keys, values, torch.arange(keys.shape[1]).expand(len(keys), -1))
        assignments = _cluster_keys(queries[:, :_QUERY_COUNT].float(), keys.float())
        weights = torch.ones_like(assignments, dtype=torch.float32)
        mean_keys, mean_values = (
            _average_clusters(vectors.float(), assignments, weights).to(vectors)
            for vectors in (keys, values)
        )
        return cls(mean_keys, mean_values, assignments)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        """Return attention over each clip's frames and the silence at all later positions.

        Parameters
        ----------
        query, key, value
            Shape ``(n_clips, n_heads, n_frames, head_dim)``.
        mask
            Shape ``(n_clips, n_frames)``, and False after a clip's last frame.
        """
        clip_count, head_count, frame_count, _ = query.shape
        is_frame = mask[:, None].float().expand(-1, head_count, -1)
        is_silence = 1 - functional.pad(is_frame, (0, self.assignments.shape[1] - frame_count))
        counts = is_frame.new_zeros(clip_count, *self.keys.shape[:2])
        counts.scatter_add_(2, self.assignments.expand_as(is_silence), is_silence)
        return functional.scaled_dot_product_attention(
            query,
            torch.cat([key, self.keys.expand(clip_count, -1, -1, -1)], dim=2),
            torch.cat([value, self.values.expand(clip_count, -1, -1, -1)], dim=2),
            torch.cat([is_frame, counts], dim=2).log_()[:, :, None].to(query.dtype),
        )


def find_sink_forming_layers(hidden_states: list[Tensor]) -> range:
    """Return the layers whose silence must not be clustered, given each one's output for silence.

    Over several layers, Whisper selects a few padded positions as attention sinks, and gives them
    massive activations. With clustered keys in those layers, a speech frame is sometimes selected.
    """
    for layer, states in enumerate(hidden_states):
        peaks = states.abs().amax(dim=-1)
        if peaks.max() > _SINK_RATIO * peaks.median():
            return range(layer // 2, layer + 1)
    return range(0)


def _cluster_keys(queries: Tensor, keys: Tensor) -> Tensor:
    """Return each key's cluster, by weighted k-means.

    The distance between keys is that between their logits for `queries`, and a key's weight is the
    attention that it receives from them.
    """
    weights = (queries @ keys.mT / keys.shape[2] ** 0.5).softmax(dim=2).mean(dim=1)
    weights += _MIN_RELATIVE_WEIGHT / keys.shape[1]
    points = keys @ torch.linalg.qr(queries.cpu(), mode="r").R.mT.to(keys)
    quantiles = (weights.cumsum(dim=1) - weights / 2) / weights.sum(dim=1, keepdim=True)
    assignments = (quantiles * _CLUSTER_COUNT).long()
    for _ in range(_ITERATION_COUNT):
        centroids = _average_clusters(points, assignments, weights)
        assignments = torch.cdist(points, centroids).argmin(dim=2)
    return assignments


def _average_clusters(vectors: Tensor, assignments: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted means ``(n_heads, n_clusters, n_dims)``. An empty cluster's is zero."""
    members = weights.new_zeros(*weights.shape, _CLUSTER_COUNT)
    members = members.scatter_(2, assignments[..., None], weights[..., None]).mT
    return members @ vectors / members.sum(dim=2, keepdim=True).clamp(min=1e-12)
