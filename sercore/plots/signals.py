"""Plots of a clip's waveform and features."""

__lazy_modules__ = ["librosa.display"]

import librosa
import numpy as np
from librosa.display import specshow
from matplotlib.axes import Axes
from matplotlib.ticker import AutoLocator, MaxNLocator
from numpy.typing import NDArray

from sercore.audio import Waveform
from sercore.audio.features import FeatureSettings


def plot_waveform(samples: Waveform, *, sample_rate: int, ax: Axes, title: str = "") -> None:
    """Plot amplitude against time."""
    envelope = compute_envelope(samples, sample_rate=sample_rate, block_count=1000)
    ax.fill_between(*envelope, color="C0", linewidth=0.5)
    ax.set(xlabel="time (s)", ylabel="amplitude", title=title, xlim=(0, len(samples) / sample_rate))


def plot_features(
    features: NDArray[np.float32],
    settings: FeatureSettings,
    *,
    ax: Axes,
    title: str = "",
    colour_bar: bool = True,
) -> None:
    """Plot a log-mel spectrogram or MFCCs, `(n_bands, n_frames)`, computed with `settings`."""
    colormap, vmin, vmax = get_colour_scale(features, settings)
    is_mfcc = bool(settings.coefficients)
    mesh = specshow(
        features, sr=settings.sample_rate, hop_length=settings.hop, x_axis="s",
        y_axis=None if is_mfcc else "mel",
        y_coords=None if is_mfcc else compute_band_frequencies(settings),
        cmap=colormap, vmin=vmin, vmax=vmax, ax=ax,
    )  # fmt: skip
    ax.xaxis.set_major_locator(AutoLocator())
    if is_mfcc:
        ax.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    ax.set(xlabel="time (s)", ylabel="coefficient" if is_mfcc else "frequency (Hz)", title=title)
    ax.grid(visible=False)
    if colour_bar:
        ax.figure.colorbar(mesh, ax=ax, label="dB", pad=0.01)


def get_colour_scale(
    features: NDArray[np.float32], settings: FeatureSettings
) -> tuple[str, float, float]:
    """Return the colormap name, `vmin` and `vmax` for a clip's features."""
    if not settings.coefficients:
        return "magma", float(features.min()), float(features.max())
    # Coefficient 0 is the frame's log energy, which would dominate the range.
    limit = float(np.percentile(np.abs(features[1:]), 99.5))
    return "vlag", -limit, limit


def compute_band_frequencies(settings: FeatureSettings) -> NDArray[np.floating]:
    """Return the centre frequency of each mel band, in Hz."""
    return librosa.mel_frequencies(settings.bands + 2, fmax=settings.sample_rate / 2)[1:-1]


def compute_envelope(
    samples: Waveform, *, sample_rate: int, block_count: int
) -> tuple[NDArray[np.float64], Waveform, Waveform]:
    """Return the start time (s), minimum and maximum of about `block_count` blocks of `samples`.

    It does not copy `samples`, which may be hours long.
    """
    starts = np.arange(0, len(samples), max(1, len(samples) // block_count))
    minima, maxima = np.minimum.reduceat(samples, starts), np.maximum.reduceat(samples, starts)
    return starts / sample_rate, minima, maxima
