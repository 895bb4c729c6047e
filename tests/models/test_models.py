import importlib
from functools import partial

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from sercore import SercoreError, losses
from sercore.errors import UnavailableError
from sercore.methods import mcil
from sercore.models import baselines, inception
from sercore.models.backbones import BACKBONES, DEPTHS, load_pretrained, resolve_committee
from sercore.models.emoception import MIN_INPUT_SIZE, Emoception
from sercore.models.member import FineTuneClassifier, ResidualAdapter, split_backbone
from sercore.models.weights import HubWeights
from sercore.utils.object_hashing import hash_object

CPU = torch.device("cpu")
HUB_BACKBONES = [name for name, entry in BACKBONES.items() if isinstance(entry.weights, HubWeights)]


@pytest.fixture(autouse=True)
def _disable_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize(
    ("bands", "sizes"),
    [(128, [(32, 64), (15, 31), (7, 15)]), (40, [(10, 64), (4, 31), (1, 15)])],
)
def test_emoception_block_shapes_match_paper(bands, sizes):
    activations, shapes = torch.zeros(1, 1, bands, 256), []
    for block in Emoception(num_classes=4, bands=bands).eval().body:
        activations = block(activations)
        shapes.append(tuple(activations.shape[1:]))
    expected = zip([384, 1024, 1536], sizes, strict=True)
    assert shapes == [(channels, *size) for channels, size in expected for _ in range(2)]


@pytest.mark.parametrize(
    ("name", "channels"),
    [
        ("InceptionA", 384), ("ReductionA", 384), ("InceptionB", 1024), ("ReductionB", 1024),
        ("InceptionC", 1536),
    ],
)  # fmt: skip
def test_inception_block_matches_timm(name, channels):
    torch.manual_seed(0)
    actual_block = getattr(inception, name)(channels, 1.0).eval()
    block = getattr(importlib.import_module("timm.models.inception_v4"), name)
    reference = block(conv_block=partial(timm.layers.ConvNormAct, padding=0)).eval()
    actual_block.load_state_dict(
        dict(zip(actual_block.state_dict(), reference.state_dict().values(), strict=True))
    )
    inputs = torch.randn(1, channels, 9, 9)
    torch.testing.assert_close(actual_block(inputs), reference(inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("width", [0.05, 0.125, 0.3])
def test_emoception_accepts_minimum_input_size_and_rejects_smaller(width):
    inputs = torch.zeros(2, MIN_INPUT_SIZE, MIN_INPUT_SIZE)
    for multitask, logit_count in [(False, 5), (True, 7)]:
        network = Emoception(num_classes=5, bands=MIN_INPUT_SIZE, multitask=multitask, width=width)
        assert network(inputs).shape == (2, logit_count)
    with pytest.raises(SercoreError, match="at least 25"):
        network(inputs[:, :, 1:])


def test_losses_match_closed_form():
    logits = torch.tensor([[0.5, 0.25, 0.25, 0.8, 0.2], [0.1, 0.6, 0.3, 0.3, 0.7]]).log()
    targets, soft_labels = torch.tensor([0, 2]), torch.tensor([[0.6, 0.4, 0], [0, 0, 1]])
    main = -np.log([0.5, 0.3]).mean()
    kl = (0.6 * np.log(0.6 / 0.5) + 0.4 * np.log(0.4 / 0.25) - np.log(0.3)) / 2
    assert losses.compute_cross_entropy(logits[:, :3], targets).item() == pytest.approx(main)
    assert losses.compute_kl_divergence(logits[:, :3], soft_labels).item() == pytest.approx(kl)
    multitask_loss = losses.MultiTaskLoss(neutral_index=0)(logits, targets).item()
    assert multitask_loss == pytest.approx(main - 0.5 * np.log([0.8, 0.7]).mean())


@pytest.mark.parametrize("name", HUB_BACKBONES)
def test_backbone_layers_match_timm_embeddings(name):
    weights = BACKBONES[name].weights
    reference = timm.create_model(f"hf-hub:{weights}", pretrained=True).eval()
    images = torch.randn(1, *reference.pretrained_cfg["input_size"], generator=torch.Generator())
    layers = torch.nn.Sequential(*BACKBONES[name].layers(load_pretrained(name))).eval()
    expected = reference.forward_head(reference.forward_features(images), pre_logits=True)
    torch.testing.assert_close(layers(images), expected, atol=2e-3, rtol=1e-3)
    assert BACKBONES[name].mean == tuple(reference.pretrained_cfg["mean"])
    assert BACKBONES[name].std == tuple(reference.pretrained_cfg["std"])


@pytest.mark.parametrize("name", BACKBONES)
def test_split_backbone_supports_every_depth(name, monkeypatch):
    if name not in HUB_BACKBONES:
        # Mock torchvision's download.
        weights = torchvision.models.get_model(name).state_dict()
        enum = torchvision.models.WeightsEnum
        monkeypatch.setattr(enum, "get_state_dict", lambda *_, **__: weights)
    spectrograms = -80 * torch.rand(2, 128, 144)
    for depth in DEPTHS:
        frozen, layers = split_backbone(name, depth)
        activations = frozen(spectrograms)
        num_features = layers(activations.permute(0, 3, 1, 2)).shape[1]
        network = FineTuneClassifier(layers, num_features=num_features, num_classes=3)
        assert network(activations).shape == (2, 3)
        assert bool(list(layers.parameters())) == (depth != "head")


@pytest.mark.parametrize("name", ["resnet18", "densenet121", "mobilenet_v2", "inception_v3"])
def test_timm_backbone_has_stable_hash_and_preserves_rng_state(name):
    state = torch.get_rng_state()
    first, second = (hash_object(split_backbone(name, "middle")) for _ in range(2))
    assert first == second
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("name", "embedding_size", "output_count"),
    [
        ("AttentionPooling", 80, 3), ("CapsuleGru", 384, 3), ("CentreLossNetwork", 64, 6),
        ("AttentiveLstm", 256, 3), ("Recurrent", 256, 3), ("CnnLstm", 256, 3),
        ("PhonemeCnn", 256, 3),
    ],
)  # fmt: skip
def test_baseline_shapes_match_docstring(name, embedding_size, output_count):
    network, inputs = getattr(baselines, name)(num_classes=3, bands=42), torch.rand(2, 42, 32)
    assert network.forward_features(inputs).shape == (2, embedding_size)
    assert network(inputs).shape == (2, output_count)


def test_frozen_features_include_time_reversed_copies():
    spectrograms = np.random.default_rng(0).uniform(-80, 0, (3, 64, 64)).astype(np.float32)
    member = mcil.precompute_frozen_features("resnet34", spectrograms, depth="middle", device=CPU)
    stored = np.concatenate(member.activations).reshape(2, 3, *member.activations[0].shape[1:])
    frozen, _ = split_backbone("resnet34", "middle")
    for index, inputs in enumerate([spectrograms, spectrograms[:, :, ::-1].copy()]):
        expected = frozen(torch.from_numpy(inputs)).numpy()
        assert np.linalg.norm(stored[index] - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize("depth", ["head", "adapter"])
def test_cached_frozen_features_load_no_backbone(depth, monkeypatch):
    spectrograms = np.random.default_rng(0).uniform(-80, 0, (2, 32, 32)).astype(np.float32)
    precompute = partial(mcil.precompute_frozen_features, "resnet18", depth=depth, device=CPU)
    cold, (_, expected_layers) = precompute(spectrograms), split_backbone("resnet18", depth)
    monkeypatch.setattr(mcil, "split_backbone", None)
    warm = precompute(spectrograms)
    assert warm.row_hashes == cold.row_hashes
    assert hash_object(warm.layers) == hash_object(expected_layers)


def test_adapter_equals_the_mean_over_time_of_its_convolutions():
    adapter, generator = ResidualAdapter(8), torch.Generator().manual_seed(0)
    torch.nn.init.normal_(adapter.up.weight, generator=generator)
    activations = torch.randn(2, 8, 3, 5, generator=generator)
    expected = (activations + adapter.up(adapter.down(activations).relu())).mean(3, keepdim=True)
    torch.testing.assert_close(adapter(activations), expected, atol=1e-4, rtol=1e-4)


def test_load_pretrained_raises_offline_without_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(UnavailableError, match="ImageNet weights of resnet34"):
        load_pretrained("resnet34")


@pytest.mark.parametrize("committee", ["hub-4", ["resnet34"], "vgg16,vgg16", ["vgg16", "vit"], 5])
def test_resolve_committee_rejects_invalid_values(committee):
    with pytest.raises(SercoreError):
        resolve_committee(committee)


@given(st.integers(0, 2**32 - 1), st.integers(2, 9))
def test_kl_divergence_is_minimal_at_label_and_equals_cross_entropy_for_one_hot(seed, num_classes):
    rng = np.random.default_rng(seed)
    logits = torch.tensor(rng.normal(0, 5, (4, num_classes)))
    soft_labels = torch.tensor(rng.multinomial(5, [1 / num_classes] * num_classes, 4) / 5)
    assert losses.compute_kl_divergence(logits, soft_labels) >= 0
    assert losses.compute_kl_divergence(
        (soft_labels + 1e-12).log(), soft_labels
    ).item() == pytest.approx(0, abs=1e-9)
    majority = soft_labels.argmax(dim=1)
    unanimous = losses.compute_kl_divergence(logits, torch.eye(num_classes).double()[majority])
    assert unanimous.item() == pytest.approx(losses.compute_cross_entropy(logits, majority).item())
