"""Fill a Hub cache with random weights: `python -m benchmarks.random_weights DIRECTORY`.

They have the shapes of the pretrained weights that `make gpu` uses, and so the same speed.
"""

import sys
from pathlib import Path

import safetensors.torch
import torch
from transformers import WhisperConfig
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from sercore.encoders.checkpoints import PINNED_CHECKPOINTS, WEIGHTS_FILE
from sercore.models.backbones import BACKBONES, resolve_committee

WHISPER_SIZES = {"whisper-base": (512, 6, 80), "whisper-turbo": (1280, 32, 128)}
"""The width, the layer count and the mel band count."""


def write_snapshot(cache: Path, reference: str, tensors: dict[str, torch.Tensor]) -> Path:
    """Store `tensors` as the weights of `reference`, OWNER/MODEL@COMMIT; return their directory."""
    repository, commit = reference.split("@")
    directory = cache / f"models--{repository.replace('/', '--')}" / "snapshots" / commit
    directory.mkdir(parents=True)
    safetensors.torch.save_file(tensors, directory / WEIGHTS_FILE)
    return directory


def write_random_weights(cache: Path) -> None:
    torch.manual_seed(0)
    for name in resolve_committee("hub-3"):
        network = BACKBONES[name].weights.create_network()
        with torch.no_grad():  # Calibrates batch normalisation, or activations would overflow.
            torch.optim.swa_utils.update_bn([torch.randn(4, 3, 128, 128)], network)
        write_snapshot(cache, str(BACKBONES[name].weights), network.state_dict())
    for name, (width, layer_count, band_count) in WHISPER_SIZES.items():
        config = WhisperConfig(
            d_model=width, encoder_layers=layer_count, encoder_attention_heads=width // 64,
            encoder_ffn_dim=4 * width, num_mel_bins=band_count,
            decoder_layers=0, decoder_attention_heads=width // 64,
        )  # fmt: skip
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            weights = WhisperEncoder(config).half().state_dict(prefix="model.encoder.")
        config.save_pretrained(write_snapshot(cache, PINNED_CHECKPOINTS[name], weights))


if __name__ == "__main__":
    write_random_weights(Path(sys.argv[1]))
