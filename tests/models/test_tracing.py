"""The automatic split of timm models, on stand-in weights."""

import pytest
import timm
import torch
from torch import nn

from sercore import SercoreError
from sercore.models import backbones
from sercore.models.member import split_backbone
from sercore.models.optimisation import copy_for_inference
from sercore.models.weights import HubWeights


@pytest.fixture(autouse=True)
def _mock_download(monkeypatch):
    def create_state_dict(weights):
        torch.manual_seed(0)
        state = timm.create_model(weights.model_name).state_dict()
        # Zero-initialised residual branches would hide a wrong split.
        return {name: value + 0.1 if value.ndim == 1 else value for name, value in state.items()}

    monkeypatch.setattr(HubWeights, "fetch_state_dict", create_state_dict)
    monkeypatch.setattr(HubWeights, "resolve_revision", lambda weights: weights)
    monkeypatch.setattr(
        backbones, "_create_timm_backbone", backbones._create_timm_backbone.__wrapped__
    )


@pytest.mark.parametrize(
    "name", ["test_resnet", "test_efficientnet", "test_convnext", "regnety_002"]
)
def test_automatic_split_preserves_the_features(name):
    network, images = backbones.load_pretrained(name), torch.randn(2, 3, 96, 80)
    layers = nn.Sequential(*backbones.get_backbone(name).layers(network))
    expected = network.forward_features(images).mean(dim=(2, 3))
    actual = copy_for_inference(layers, torch.device("cpu"))(images)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("depth", backbones.DEPTHS)
def test_automatic_split_supports_every_depth(depth):
    frozen, layers = split_backbone("test_efficientnet", depth)
    assert layers(frozen(-80 * torch.rand(2, 128, 80)).permute(0, 3, 1, 2)).ndim == 2
    assert bool(list(layers.parameters())) == (depth != "head")


def test_automatic_split_of_resnet18_matches_the_manual_one():
    automatic, manual = map(backbones.get_backbone, ["resnet18.a1_in1k", "resnet18"])
    network = manual.weights.create_network()
    for depth in backbones.DEPTHS:
        actual, expected = (
            nn.Sequential(*backbone.layers(network)[: backbone.count_frozen_layers(depth)])
            for backbone in (automatic, manual)
        )
        assert set(actual.parameters()) == set(expected.parameters())


@pytest.mark.parametrize("name", ["test_vit"])
def test_architecture_without_feature_maps_is_rejected(name):
    with pytest.raises(SercoreError, match=f"Cannot split {name}"):
        backbones.get_backbone(name)
