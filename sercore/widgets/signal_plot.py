"""A waveform and feature images on a shared time axis, rendered as SVG or with matplotlib."""

import base64
import io
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import FigureBase
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray
from PIL import Image

from sercore.audio import Waveform
from sercore.audio.features import FeatureSettings
from sercore.plots.signals import compute_band_frequencies, compute_envelope, get_colour_scale

# In SVG user units.
_LEFT_MARGIN, _WIDTH = 44, 586
_TEXT_HEIGHT, _WAVEFORM_HEIGHT, _IMAGE_HEIGHT = 20, 50, 110


@dataclass(frozen=True)
class SignalPlot:
    """A waveform above images of its features.

    Attributes
    ----------
    waveform : (n_samples,)
        At `settings.sample_rate`.
    settings
        Its `frames` and `hop` determine the length of the time axis.
    images
        By title: an RGB array `(n_bands, n_frames, 3)`, lowest band first, and its settings.
    start_seconds
        The offset of `waveform` in its file.
    """

    waveform: Waveform
    settings: FeatureSettings
    images: dict[str, tuple[NDArray[np.uint8], FeatureSettings]]
    start_seconds: float = 0

    def compute_svg_layout(self) -> dict[str, Any]:
        """Return the `envelope`, `images`, `labels` and `height` for the `signal` macro."""
        times, minima, maxima = self._compute_envelope()
        x = _LEFT_MARGIN + times / self._duration * _WIDTH
        peak = max(maxima.max(), -minima.min()) or 1
        y = _WAVEFORM_HEIGHT / 2 * (1 - np.r_[maxima, minima[::-1]] / peak)
        vertices = np.column_stack([np.r_[x, x[::-1]], y]).tolist()
        envelope = " ".join(f"{x:.1f},{y:.1f}" for x, y in vertices)
        images, bottom = [], _WAVEFORM_HEIGHT
        labels: list[tuple[float, float, str, str]] = []
        for title, (rgb, settings) in self.images.items():
            top = bottom + _TEXT_HEIGHT
            bottom = top + _IMAGE_HEIGHT
            images.append((_LEFT_MARGIN, top, _WIDTH, _IMAGE_HEIGHT, _encode_png(rgb[::-1])))
            labels.append((_LEFT_MARGIN, top - 5, "start", title))
            labels += [
                (_LEFT_MARGIN - 4, bottom + 4 - (row + 0.5) / len(rgb) * _IMAGE_HEIGHT, "end", text)
                for row, text in _compute_y_ticks(settings).items()
            ]
        for time in MaxNLocator(6, steps=[1, 2, 5]).tick_values(*self._time_range):
            if 0 <= (fraction := (time - self.start_seconds) / self._duration) < 0.98:
                tick_x = _LEFT_MARGIN + fraction * _WIDTH
                labels.append((tick_x, bottom + 15, "middle", f"{time:g} s"))
        height = bottom + _TEXT_HEIGHT
        return {"envelope": envelope, "images": images, "labels": labels, "height": height}

    def draw(self, figure: FigureBase) -> None:
        """Draw the plot on an empty figure."""
        ratios = [1] + [2] * len(self.images)
        waveform_ax, *axes = figure.subplots(len(ratios), sharex=True, height_ratios=ratios)
        times, minima, maxima = self._compute_envelope()
        waveform_ax.fill_between(self.start_seconds + times, minima, maxima, color="0.2", lw=0.4)
        waveform_ax.set(xlim=self._time_range, ylabel="amplitude")
        for ax, (title, (rgb, settings)) in zip(axes, self.images.items(), strict=True):
            extent, ticks = (*self._time_range, -0.5, len(rgb) - 0.5), _compute_y_ticks(settings)
            ax.imshow(rgb, origin="lower", aspect="auto", extent=extent)
            ax.set_yticks(list(ticks), ticks.values())
            ax.set_title(title, loc="left", weight="normal")
            ax.grid(visible=False)
        axes[-1].set_xlabel("time (s)")

    @property
    def _duration(self) -> float:
        return self.settings.frames * self.settings.hop / self.settings.sample_rate

    @property
    def _time_range(self) -> tuple[float, float]:
        return self.start_seconds, self.start_seconds + self._duration

    def _compute_envelope(self) -> tuple[NDArray[np.float64], Waveform, Waveform]:
        samples = self.waveform[: self.settings.frames * self.settings.hop]
        return compute_envelope(samples, sample_rate=self.settings.sample_rate, block_count=500)


def apply_colormap(features: NDArray[np.float32], settings: FeatureSettings) -> NDArray[np.uint8]:
    """Convert features to RGB, with the colour scale of `plots.plot_features`."""
    colormap, vmin, vmax = get_colour_scale(features, settings)
    normalised = (features - vmin) / (vmax - vmin or 1)
    return matplotlib.colormaps[colormap](normalised, bytes=True)[..., :3]


def overlay_saliency(
    features: NDArray[np.float32], saliency: NDArray[np.floating]
) -> NDArray[np.uint8]:
    """Return greyscale features as RGB, tinted red for positive and blue for negative saliency."""
    image = Image.fromarray(np.ascontiguousarray(saliency, np.float32))
    band_count, frame_count = features.shape
    resized = np.asarray(image.resize((frame_count, band_count), Image.Resampling.BILINEAR))
    tint = matplotlib.colormaps["RdBu_r"](0.5 + 0.4 * resized / (np.abs(resized).max() or 1))
    brightness = 1 - 0.55 * ((features - features.min()) / (np.ptp(features) or 1)) ** 2
    return (255 * tint[..., :3] * brightness[..., np.newaxis]).astype(np.uint8)


def _encode_png(rgb: NDArray[np.uint8]) -> str:
    """Encode an image as base64 PNG, downsampled to at most twice the display width."""
    size = min(rgb.shape[1], 2 * _WIDTH), len(rgb)
    image = Image.fromarray(rgb).resize(size, Image.Resampling.BOX)
    image.save(png := io.BytesIO(), "png", compress_level=1)
    return base64.b64encode(png.getvalue()).decode()


def _compute_y_ticks(settings: FeatureSettings) -> dict[float, str]:
    """Return tick labels by fractional row index."""
    if settings.coefficients:
        return {row: f"c{row}" for row in range(0, settings.coefficients, 10)}
    centres_khz = compute_band_frequencies(settings) / 1000
    return {
        float(np.interp(khz, centres_khz, np.arange(settings.bands))): f"{khz} kHz"
        for khz in (1, 2, 4, 8)
        if khz < centres_khz[-1]
    }
