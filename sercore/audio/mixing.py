"""Downmixing, resampling and mixing of audio in blocks, in constant memory."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest

import numpy as np
import soxr
from numpy.typing import NDArray

type Waveform = NDArray[np.float32]
type Frames = NDArray[np.float32]
"""Samples of shape `(frame_count, channel_count)`."""

BLOCK_FRAMES = 1 << 19

_POLARITY_WINDOW_SECONDS = 2
_CORRELATION_STRIDE = 7
# Speech at two spaced microphones reaches a correlation of about -0.7 without cancelling.
_INVERT_BELOW, _RESTORE_ABOVE = -0.8, 0.1


def downmix_channels(blocks: Iterable[Frames], sample_rate: int) -> Iterator[Waveform]:
    """Average the channels, negating any that is in opposite phase to an earlier one.

    The first channel is never negated, so the output keeps its polarity throughout.

    Examples
    --------
    >>> next(downmix_channels([np.float32([[1, -1]] * 8 + [[-2, 2]] * 8)], 8000))[7:9]
    array([ 1., -2.], dtype=float32)
    """
    signs = None
    for block in blocks:
        if block.shape[1] == 1:
            yield block[:, 0]
            continue
        window_count = max(1, len(block) // (_POLARITY_WINDOW_SECONDS * sample_rate))
        for window in np.array_split(block, window_count):
            with np.errstate(all="ignore"):  # A silent channel's correlation is NaN.
                if signs is None or len(window) >= sample_rate:
                    signs = _estimate_signs(window, signs)
                mono = _average_channels(window * signs if signs.min() < 0 else window)
            yield mono


def _average_channels(frames: Frames) -> Waveform:
    if frames.shape[1] != 2:
        return frames.mean(axis=1)
    # Bit-identical to mean(), whose sum starts at +0.0, and several times as fast.
    return (0 + frames[:, 0] + frames[:, 1]) / np.float32(2)


def _estimate_signs(window: Frames, previous_signs: Waveform | None) -> Waveform:
    """Return 1 or -1 per channel. An uncorrelated channel keeps its previous sign."""
    signs = np.ones(window.shape[1], np.float32) if previous_signs is None else previous_signs
    if len(window) <= _CORRELATION_STRIDE:
        return signs
    channels = np.ascontiguousarray(window[::_CORRELATION_STRIDE].T)
    correlations = np.nan_to_num(np.atleast_2d(np.corrcoef(channels)))
    for channel in range(1, len(signs)):
        reference = np.abs(correlations[channel, :channel]).argmax()
        correlation = correlations[channel, reference] * signs[reference]
        if not _INVERT_BELOW <= correlation <= _RESTORE_ABOVE:
            signs[channel] = np.sign(correlation)
    return signs


def resample_blocks(
    blocks: Iterable[Waveform], input_rate: int, output_rate: int
) -> Iterator[Waveform]:
    """Resample consecutive blocks as one signal. An output block may be empty."""
    if input_rate == output_rate:
        yield from blocks
        return
    stream = soxr.ResampleStream(input_rate, output_rate, 1)
    yield from map(stream.resample_chunk, blocks)
    yield stream.resample_chunk(np.empty(0, np.float32), last=True)


def mix_tracks(tracks: Sequence[Iterator[Waveform]], sample_rate: int) -> Iterator[Waveform]:
    """Downmix mono tracks that share a start time and a rate, to the length of the longest."""

    def stack_tracks() -> Iterator[Frames]:
        for blocks in zip_longest(*map(rechunk_blocks, tracks), fillvalue=np.empty(0, np.float32)):
            length = max(map(len, blocks))
            yield np.column_stack([np.pad(block, (0, length - len(block))) for block in blocks])

    return tracks[0] if len(tracks) == 1 else downmix_channels(stack_tracks(), sample_rate)


def rechunk_blocks(blocks: Iterable[Frames], size: int = BLOCK_FRAMES) -> Iterator[Frames]:
    """Yield the same frames in blocks of `size`. The last block may be shorter.

    Examples
    --------
    >>> [len(block) for block in rechunk_blocks([np.zeros(1), np.zeros(8), np.zeros(1)], 4)]
    [4, 4, 2]
    """
    pending: list[Frames] = []
    pending_count = 0
    for block in blocks:
        while pending_count + len(block) >= size:
            head, block = np.split(block, [size - pending_count])
            yield np.concatenate([*pending, head]) if pending_count else head
            pending, pending_count = [], 0
        pending.append(block)
        pending_count += len(block)
    if pending_count:
        yield np.concatenate(pending) if len(pending) > 1 else pending[0]
