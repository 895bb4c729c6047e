"""Baseline networks and ablated Emoception compute what their papers describe."""

import numpy as np
import pytest
import torch
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from sercore import losses, training
from sercore.methods.training_configs import make_baseline_config
from sercore.models.baselines import CentreLossNetwork, LinearSvm
from sercore.models.emoception import BLOCKS, Emoception

CPU = torch.device("cpu")


def test_linear_svm_agrees_with_scikit_learn():
    rng, labels = np.random.default_rng(0), np.arange(900) % 3
    points = (rng.normal(size=(3, 16))[labels] / 2 + rng.normal(size=(900, 16))) * 9 + 40
    inputs, training_rows = points.astype(np.float32)[:, None], np.arange(600)
    dataset = training.Dataset(inputs, training_rows, labels[training_rows])
    config = make_baseline_config(epochs=30, batch_size=16, weight_decay=1e-3)
    torch.manual_seed(0)
    result = training.fit_network(
        LinearSvm(num_classes=3, bands=16), dataset, dataset, loss=losses.compute_squared_hinge,
        config=config, seed=0, device=CPU,
    )  # fmt: skip
    outputs = training.compute_outputs(result.network, inputs, np.arange(600, 900), device=CPU)
    svm = make_pipeline(StandardScaler(), LinearSVC()).fit(points[:600], labels[:600])
    assert np.mean(outputs.probabilities.argmax(axis=1) == svm.predict(points[600:])) > 0.93


def test_centre_loss_adds_the_distance_to_the_true_class_centre():
    network = CentreLossNetwork(num_classes=2, bands=8).eval()
    network.centres.data[1] = 3
    outputs, labels = network.forward_head(torch.ones(1, 64)), torch.tensor([1])
    cross_entropy = losses.compute_cross_entropy(outputs[:, :2], labels)
    assert (losses.compute_centre_loss(outputs, labels) - cross_entropy).item() == pytest.approx(4)


@pytest.mark.parametrize("block", [block.__name__ for block in BLOCKS])
def test_emoception_runs_with_an_ablated_block(block):
    network = Emoception(num_classes=3, bands=40, width=0.125, ablated_block=block).eval()
    assert network(torch.zeros(1, 40, 25)).shape == (1, 3)
    assert len(network.body) == len(BLOCKS) and block not in repr(network)
