"""Each optimised layer and network must agree with the plain computation."""

import copy

import pytest
import torch
from torch import nn

from sercore.models.backbones import BACKBONES, load_pretrained
from sercore.models.convolutions import Im2colConv2d, WinogradConv2d
from sercore.models.emoception import Emoception
from sercore.models.member import split_backbone
from sercore.models.optimisation import copy_for_inference, copy_for_training
from sercore.utils import devices

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _use_seeded_float32(monkeypatch):
    monkeypatch.setattr(devices, "get_compute_dtype", lambda device: torch.float32)
    with devices.seed_rng(0, CPU):
        yield


def assert_relatively_close(actual, expected, tolerance=1e-4):
    assert actual.shape == expected.shape
    assert (actual - expected).norm() <= tolerance * expected.norm()


def assert_same_gradients(actual_network, expected_network, inputs, tolerance=1e-4):
    """Compare the outputs, and the gradients of `inputs` and of each named parameter."""
    names = [name for name, _ in expected_network.named_parameters()]
    results = []
    for network in (actual_network, expected_network):
        outputs = network(inputs.requires_grad_())
        variables = [inputs, *map(network.get_parameter, names)]
        weights = torch.linspace(-1, 1, outputs.numel()).view(outputs.shape)
        results.append([outputs, *torch.autograd.grad(outputs, variables, weights)])
    for actual, expected in zip(*results, strict=True):
        assert_relatively_close(actual, expected, tolerance)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("size", [(8, 12), (9, 11), (2, 5)])
@pytest.mark.parametrize("kernel_size", [(3, 3), (1, 3), (3, 1), (1, 7), (7, 1)])
def test_winograd_matches_direct_convolution(kernel_size, size, bias):
    padding = kernel_size[0] // 2, kernel_size[1] // 2
    convolution = nn.Conv2d(5, 6, kernel_size, padding=padding, bias=bias)
    assert_same_gradients(WinogradConv2d(convolution), convolution, torch.randn(2, 5, *size))


@pytest.mark.parametrize("padding", [0, 1, "valid"])
def test_im2col_matches_direct_convolution(padding):
    convolution = nn.Conv2d(128, 128, 3, stride=2, padding=padding)
    network = nn.Sequential(convolution)
    assert_same_gradients(copy_for_training(network, CPU), network, torch.randn(2, 128, 7, 10))


def test_training_copy_of_emoception_matches_outputs_gradients_and_state():
    network = Emoception(num_classes=3, bands=32, width=0.375)
    network.dropout.p = 0
    for module in network.modules():  # At a ReLU's kink, rounding would change the gradient.
        for name, child in module.named_children():
            if isinstance(child, nn.ReLU):
                setattr(module, name, nn.Tanh())
    replica = copy_for_training(network, CPU)
    assert {WinogradConv2d, Im2colConv2d} <= set(map(type, replica.modules()))
    assert_same_gradients(replica, network, torch.randn(4, 32, 40), tolerance=1e-2)
    torch.testing.assert_close(replica.state_dict(), network.state_dict(), atol=1e-4, rtol=1e-4)


def test_training_copy_of_densenet_transition_matches_gradients():
    _, layers = split_backbone("densenet121", "middle")
    replica = copy_for_training(layers.train(), CPU)
    assert replica.state_dict().keys() == layers.state_dict().keys()
    assert_same_gradients(replica, layers, torch.randn(2, 512, 5, 7))


def test_inference_copy_of_emoception_matches_outputs_in_any_batch():
    network, inputs = Emoception(num_classes=3, bands=32, width=0.5), torch.randn(3, 32, 40)
    with torch.no_grad():
        torch.optim.swa_utils.update_bn([inputs], network)
        state, replica = copy.deepcopy(network.state_dict()), copy_for_inference(network, CPU)
        assert WinogradConv2d in set(map(type, replica.modules()))
        assert_relatively_close(replica(inputs), network.eval()(inputs))
        assert_relatively_close(replica(inputs[1:2]), network(inputs)[1:2])
    torch.testing.assert_close(network.state_dict(), state, atol=0, rtol=0)


@pytest.mark.parametrize(
    "name", ["resnet18", "resnet50", "densenet121", "mobilenet_v2", "inception_v3"]
)
@torch.no_grad()
def test_inference_copy_of_backbone_matches_outputs(name):
    network = nn.Sequential(*BACKBONES[name].layers(load_pretrained(name))).eval()
    replica, images = copy_for_inference(network, CPU), torch.randn(1, 3, 80, 96)
    assert_relatively_close(replica(images), network(images), tolerance=1e-3)
    assert len(replica.state_dict()) < len(network.state_dict())


def test_batch_norm_is_not_folded_in_a_module_with_its_own_forward():
    class PreActivation(nn.Sequential):
        def forward(self, inputs):
            return self[0](self[1](inputs))

    network = PreActivation(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2))
    inputs = torch.randn(4, 2, 3, 3) + 5
    network(inputs)
    assert_relatively_close(copy_for_inference(network, CPU)(inputs), network.eval()(inputs))
