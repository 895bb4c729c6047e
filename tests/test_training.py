import dataclasses
from functools import partial

import numpy as np
import pytest
import torch

from sercore import SercoreError, losses, training
from sercore.methods.mcil import Member
from sercore.metrics import compute_unweighted_accuracy
from sercore.models.member import FineTuneClassifier, PoolOverTime
from sercore.training import Dataset, TrainingConfig
from sercore.utils.object_hashing import hash_object

CPU = torch.device("cpu")
CONFIG = TrainingConfig(
    optimiser="adam", learning_rate=0.05, final_learning_rate=0.01, epochs=6, batch_size=8
)
TARGETS = np.arange(57) % 3
NOISE = np.random.default_rng(0).normal(0, 0.6, (57, 3))
INPUTS = (np.eye(3)[TARGETS] + NOISE).astype(np.float32).reshape(57, 1, 1, 1, 3)
VALIDATION_ROWS = np.arange(33, 57)


def fit_classifier(inputs=INPUTS, targets=TARGETS, seed=0, **overrides):
    network = FineTuneClassifier(
        torch.nn.Sequential(torch.nn.Flatten()), num_features=3, num_classes=3
    )
    datasets = (Dataset(inputs, rows, targets[rows]) for rows in (np.arange(33), VALIDATION_ROWS))
    config = dataclasses.replace(CONFIG, **overrides)
    return training.fit_network(
        network, *datasets, loss=losses.compute_cross_entropy, config=config, seed=seed, device=CPU
    )


def test_fit_network_hits_cache_only_for_identical_arguments(monkeypatch):
    first = fit_classifier()
    assert first.history.validation_ua.iloc[-1] > 0.6
    for overrides in ({"seed": 1}, {"batch_size": 4}, {"targets": TARGETS[::-1]}):
        assert not fit_classifier(**overrides).history.equals(first.history)
    assert not fit_classifier(inputs=INPUTS[::-1].copy()).history.equals(first.history)
    monkeypatch.setattr(training.fitting, "run_epochs", None)
    assert hash_object(fit_classifier().network) == hash_object(first.network)


def test_fit_network_leaves_no_partial_entry_when_interrupted(monkeypatch):
    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("pandas.DataFrame.to_csv", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            fit_classifier(seed=77)
    assert len(fit_classifier(seed=77).history) == 6


def test_keep_best_restores_epoch_with_highest_validation_ua():
    result = fit_classifier(keep_best=True, learning_rate=0.01, final_learning_rate=30, epochs=10)
    scores = result.history.validation_ua
    assert scores.iloc[-1] < scores.max()
    predicted = training.compute_outputs(
        result.network, INPUTS, VALIDATION_ROWS, device=CPU
    ).probabilities
    score = compute_unweighted_accuracy(TARGETS[VALIDATION_ROWS], predicted.argmax(axis=1))
    assert score == pytest.approx(scores.max())


def test_fit_network_stops_early_within_tolerance():
    assert (
        len(fit_classifier(learning_rate=1e-9, final_learning_rate=1e-9, tolerance=1e-4).history)
        == 4
    )


def test_fit_network_raises_on_nan_loss():
    with pytest.raises(SercoreError, match="diverged"):
        fit_classifier(inputs=INPUTS * np.nan)


def test_fit_network_preserves_global_rng_state():
    network = fit_classifier().network
    dataset = Dataset(INPUTS, VALIDATION_ROWS, TARGETS[VALIDATION_ROWS])
    state = torch.get_rng_state()
    training.fit_network(
        network,
        dataset,
        dataset,
        loss=losses.compute_cross_entropy,
        config=CONFIG,
        seed=5,
        device=CPU,
    )
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("batch_size", [2, 16])  # Both leave a remainder of 1 from 33 clips.
def test_fit_network_never_makes_batch_of_one_clip(batch_size):
    assert np.isfinite(fit_classifier(batch_size=batch_size, epochs=1).history.loss).all()


def test_compute_outputs_hits_cache_only_for_identical_arguments(monkeypatch):
    def predict(network, inputs=INPUTS, **options):
        outputs = training.compute_outputs(network, inputs, VALIDATION_ROWS, device=CPU, **options)
        return outputs.probabilities

    network = fit_classifier().network
    expected = predict(network, use_cache=False)
    assert np.array_equal(predict(network), expected)
    assert not np.array_equal(predict(fit_classifier(seed=1).network), expected)
    assert not np.array_equal(predict(network, -INPUTS), expected)
    monkeypatch.setattr(training.outputs, "run_inference", None)
    assert np.array_equal(predict(network), expected)


def test_head_trained_on_pooled_inputs_matches_head_trained_on_activations():
    rng, rows = np.random.default_rng(0), np.arange(24)
    activations = [rng.normal(size=([1, 2, 10][row % 3], 2, 5, 3)).astype("f2") for row in rows]
    member = Member("head", torch.nn.Sequential(PoolOverTime()), 6, activations)
    assert [clip.shape for clip in member.inputs[1:3]] == [(1, 1, 1, 6), (10, 1, 1, 6)]
    network = FineTuneClassifier(member.layers, num_features=6, num_classes=2)
    options = {"loss": losses.compute_cross_entropy, "config": CONFIG, "seed": 0, "device": CPU}
    actual, expected = (
        training.fit_network(network, *[Dataset(inputs, rows, rows % 2)] * 2, **options).network
        for inputs in (member.inputs, activations)
    )
    np.testing.assert_allclose(
        member.compute_outputs(actual, rows, device=CPU).probabilities,
        training.compute_outputs(expected, activations, rows, device=CPU).probabilities,
        atol=0.01,  # For bfloat16.
    )


def test_head_dropout_zeroes_half_of_the_units_and_doubles_the_rest():
    dropout = FineTuneClassifier(torch.nn.Sequential(), num_features=9, num_classes=2).head[1]
    torch.manual_seed(0)
    outputs = dropout(torch.ones(4001, 16))
    assert outputs.unique().tolist() == [0, 2]
    torch.testing.assert_close(outputs.mean(dim=0), torch.ones(16), rtol=0, atol=0.06)
    torch.testing.assert_close(outputs.T.corrcoef(), torch.eye(16), rtol=0, atol=0.07)
    assert dropout.eval()(torch.ones(2, 9)).eq(1).all()


@pytest.mark.parametrize("optimiser", ["adamw", partial(torch.optim.SGD, momentum=0.9)])
def test_optimiser_learns_with_one_cycle_schedule(optimiser):
    history = fit_classifier(optimiser=optimiser, schedule="one-cycle", weight_decay=0.01).history
    assert history.validation_ua.iloc[-1] > 0.6


def test_one_cycle_schedule_matches_torch():
    optimiser = torch.optim.SGD([torch.zeros(1)])
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.1, 47, final_div_factor=40)
    expected = []
    for _ in range(47):
        expected += scheduler.get_last_lr()
        optimiser.step()
        scheduler.step()
    config = TrainingConfig(schedule="one-cycle", learning_rate=0.1)
    np.testing.assert_allclose(config.compute_learning_rates(47), expected)


def test_cache_key_covers_code_and_captured_values_of_config_callables(monkeypatch):
    def make_overrides(momentum, scale):
        return {
            "optimiser": lambda parameters, lr: torch.optim.SGD(parameters, lr, momentum),
            "augment": lambda windows, targets: (windows + scale * torch.randn(3), targets),
        }

    first = fit_classifier(**make_overrides(0.9, 0.1)).history
    for arguments in [(0.5, 0.1), (0.9, 0.5)]:
        assert not fit_classifier(**make_overrides(*arguments)).history.equals(first)
    monkeypatch.setattr(training.fitting, "run_epochs", None)
    assert fit_classifier(**make_overrides(0.9, 0.1)).history.equals(first)


def test_augment_gets_one_soft_label_per_window_and_replaces_targets():
    def rotate_classes(windows, targets):
        assert targets.shape == (len(windows), 3)
        return windows, targets.roll(1, dims=1)

    inputs = [np.repeat(clip, 1 + row % 2, axis=0) for row, clip in enumerate(INPUTS)]
    assert fit_classifier(inputs, augment=rotate_classes).history.validation_ua.iloc[-1] < 0.3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"optimiser": "sgd"}, "Unknown optimiser"),
        ({"optimiser": partial(torch.optim.SGD, lr=1)}, "set learning_rate"),
        ({"optimiser": lambda parameters, lr: None}, "must return a torch.optim.Optimizer"),
        ({"schedule": "linear"}, "Unknown schedule"),
        ({"augment": "mixup"}, "augment must be a function"),
        ({"augment": lambda windows, targets: windows}, "augment must return a pair"),
        ({"augment": lambda windows, targets: (windows[1:], targets)}, "augment must return"),
    ],
)
def test_invalid_config_is_rejected(overrides, message):
    with pytest.raises(SercoreError, match=message):
        fit_classifier(**overrides)
