"""Sources of ImageNet weights, each with the library that defines their architecture."""

__lazy_modules__ = ["huggingface_hub", "safetensors.torch", "timm", "torchvision"]

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import huggingface_hub
import safetensors.torch
import timm
import torchvision

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True)
class HubWeights:
    """A timm model on the Hugging Face hub, pinned to the commit `revision`."""

    model_name: str
    revision: str

    def __str__(self) -> str:
        return f"timm/{self.model_name}@{self.revision}"

    def create_network(self) -> "nn.Module":
        """Build the architecture without pretrained weights."""
        return timm.create_model(self.model_name)

    def fetch_state_dict(self) -> dict[str, "Tensor"]:
        """Download the safetensors file. timm's `pretrained=True` can fall back to a pickle."""
        return safetensors.torch.load_file(self._download())

    def resolve_revision(self) -> "HubWeights":
        """Download the weights, and return them pinned to the commit that `revision` names."""
        return HubWeights(self.model_name, Path(self._download()).parent.name)

    def _download(self) -> str:
        return huggingface_hub.hf_hub_download(
            f"timm/{self.model_name}", "model.safetensors", revision=self.revision
        )


@dataclass(frozen=True)
class TorchvisionWeights:
    """A torchvision model, and the qualified name of a member of its weights enum."""

    model_name: str
    weights_name: str

    def __str__(self) -> str:
        return f"torchvision/{self.weights_name}"

    def create_network(self) -> "nn.Module":
        """Build the architecture without pretrained weights."""
        return torchvision.models.get_model(self.model_name)

    def fetch_state_dict(self) -> dict[str, "Tensor"]:
        """Download the checkpoint, and verify it against the hash in its file name."""
        weights = torchvision.models.get_weight(self.weights_name)
        return weights.get_state_dict(check_hash=True, weights_only=True)
