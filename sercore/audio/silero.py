"""Silero VAD's 16 kHz network (MIT licence).

The `silero-vad` package supplies only the weights: its loaders need TorchScript or onnxruntime,
and importing it limits torch to one thread.
"""

from functools import cache
from importlib.metadata import distribution

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from sercore.audio.loading import Waveform

DISTRIBUTION = "silero-vad"
FRAME_LENGTH = 512
"""Samples per speech probability: 32 ms."""

_WEIGHTS_PATH = "silero_vad/data/silero_vad_16k.safetensors"
_CONTEXT_LENGTH, _FFT_LENGTH = 64, 256


class SileroVad(nn.Module):
    """An STFT and four convolutions within each frame, then an LSTM across frames.

    Each convolution spans at most four time steps, so it is stored as the equivalent matrix,
    which runs several times faster.
    """

    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.dense_layers: list[tuple[Tensor, Tensor]] = []
        step_count = 4
        for name, stride in {"conv1": 1, "conv2": 2, "conv3": 2, "conv4": 1}.items():
            kernel = weights[f"{name}.weight"]
            impulses = torch.eye(kernel.shape[1] * step_count).unflatten(1, (-1, step_count))
            responses = functional.conv1d(impulses, kernel, stride=stride, padding=1)
            step_count = responses.shape[2]
            bias = weights[f"{name}.bias"].repeat_interleave(step_count)
            self.dense_layers.append((responses.flatten(1), bias))
        self.lstm = nn.LSTM(128, 128, device="meta")  # Leaves the global random state untouched.
        self.lstm.load_state_dict(
            {name: weights[f"lstm_cell.{name[:-3]}"] for name in self.lstm.state_dict()},
            assign=True,
        )
        self.output_weight = weights["final_conv.weight"].flatten()
        self.output_bias = weights["final_conv.bias"]

    def forward(self, samples: Tensor) -> Tensor:
        """Return the probability of speech in each frame of the one-dimensional `samples`."""
        padded = functional.pad(samples, (_CONTEXT_LENGTH, -len(samples) % FRAME_LENGTH))
        frames = padded.unfold(0, _CONTEXT_LENGTH + FRAME_LENGTH, FRAME_LENGTH)
        windows = functional.pad(frames, (0, 64), "reflect").unfold(1, _FFT_LENGTH, 128)
        spectra = torch.view_as_real(torch.fft.rfft(windows * torch.hann_window(_FFT_LENGTH)))
        features = torch.hypot(*spectra.unbind(3)).mT.flatten(1)
        for matrix, bias in self.dense_layers:
            features = torch.addmm(bias, features, matrix).relu_()
        outputs, _ = self.lstm(features)
        return (outputs.relu() @ self.output_weight + self.output_bias).sigmoid()


def load_weights() -> dict[str, Tensor]:
    """Return the tensors of Silero's 16 kHz model."""
    return safetensors.torch.load_file(str(distribution(DISTRIBUTION).locate_file(_WEIGHTS_PATH)))


@cache
def _load_network() -> SileroVad:
    return SileroVad(load_weights())


@torch.inference_mode()
def run_network(window: Waveform) -> NDArray[np.float32]:
    """Return the probability of speech in each frame of a zero-mean `window`, at any gain."""
    return _load_network()(torch.from_numpy(window / (np.ptp(window) or 1)).float()).numpy()
