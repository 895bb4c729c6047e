"""A user's own loss, module, features, pseudo-label rule and committee member."""

import copy
import dataclasses
import logging

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from sercore import SercoreError, losses, training
from sercore.config import resolve_settings
from sercore.corpora.splits import subsample_clips
from sercore.evaluation import cross_validate
from sercore.methods import pseudo_labels
from sercore.methods.committee_system import McilSystem
from sercore.methods.emoception import EmoceptionSystem
from sercore.methods.encoder_committee import EncoderCommitteeSystem
from sercore.methods.experiment import Experiment
from sercore.methods.network_system import NetworkSystem
from sercore.methods.registry import SYSTEMS
from sercore.metrics import compute_scores
from sercore.tables import encode_votes, select_emotion_columns
from sercore.training import TrainingConfig

SETTINGS = resolve_settings(
    "quick", mcil_folds=1, emoception_folds=1, spectrogram_frames=32, bands=40, hop=1024, frames=25,
    committee="resnet18,mobilenet_v2", depth="head", precise_epochs=3, interaction_epochs=1,
    epochs=4, batch_size=16,
)  # fmt: skip
CLASS_COUNT = 5


class PlainCnn(nn.Module):
    def __init__(self, num_classes, bands):
        super().__init__()
        self.norm, self.convolution = nn.BatchNorm1d(bands), nn.Conv2d(1, 4, 3, padding=1)
        self.head = nn.LazyLinear(num_classes)

    def forward(self, features):
        maps = self.convolution(self.norm(features).unsqueeze(1)).relu()
        return self.head(maps.view(len(maps), -1))  # This fails on a channels-last tensor.


def create_linear(num_classes, bands):
    return nn.Sequential(nn.BatchNorm1d(bands), nn.Flatten(), nn.LazyLinear(num_classes))


@pytest.fixture(scope="module")
def experiment(synthetic):
    clips = subsample_clips(synthetic, max_speakers=6, clips_per_class=4)
    return Experiment(clips, SETTINGS, device="cpu")


def change_settings(experiment, **changes):
    changed = copy.copy(experiment)  # Shares the features and the members.
    vars(changed)["settings"] = dataclasses.replace(SETTINGS, **changes)
    return changed


def fit_first_fold(system):
    return system.fit(system.make_folds()[0])


def compute_ua(system):
    predictions = cross_validate(system, system.make_folds()[:1]).predictions
    return compute_scores(predictions).at["UA", "value"]


def test_plain_module_learns_and_is_restored_from_its_state(experiment):
    system = NetworkSystem(experiment, create_network=PlainCnn, config=TrainingConfig(epochs=12))
    assert compute_ua(system) > 0.4
    restored = NetworkSystem(experiment, create_network=PlainCnn)
    restored.emotions = fit_first_fold(system).emotions
    restored.set_state(*system.get_state())
    clips = experiment.clips[:3]
    np.testing.assert_array_equal(restored.predict_proba(clips), system.predict_proba(clips))


@pytest.mark.parametrize("options", [{}, {"create_network": PlainCnn}], ids=["paper", "plain"])
def test_loss_gets_only_the_emotion_logits_of_model_2(experiment, options):
    def compute_loss(logits, targets):
        assert logits.shape[1] == CLASS_COUNT
        return functional.cross_entropy(logits, targets, label_smoothing=0.1)

    options = options | {"loss": compute_loss, "config": TrainingConfig(epochs=1)}
    system = EmoceptionSystem(experiment, auxiliary_weight=0.5, **options)
    predictions = cross_validate(system).predictions
    assert select_emotion_columns(predictions, "p").shape[1] == CLASS_COUNT
    assert predictions.auxiliary_neutral.between(0, 1).all()


@pytest.mark.parametrize("mean_axes", [(0, 2), 0, ()], ids=["1d", "2d", "3d"])
def test_features_need_no_windows_axis(experiment, mean_axes):
    def extract_features(experiment):
        return [clip.mean(mean_axes, float) for clip in experiment.extract_features("mfsc")]

    system = NetworkSystem(
        experiment,
        create_network=create_linear,
        features=extract_features,
        config=TrainingConfig(learning_rate=0.01, batch_size=8, epochs=8),
    )
    assert compute_ua(system) > 0.3


def test_editing_a_notebook_definition_retrains(experiment, monkeypatch):
    def train_with(smoothing, activation):
        cell = f"""
def compute_loss(logits, targets):
    return nn.functional.cross_entropy(logits, targets, label_smoothing={smoothing})
class Network(nn.Linear):
    def __init__(self, num_classes, bands):
        super().__init__(bands, num_classes)
    def forward(self, features):
        return super().forward((features.mean(dim=2) / 80).{activation}())
"""
        exec(cell, namespace := {"__name__": "__main__", "nn": nn})
        options = {"create_network": namespace["Network"], "loss": namespace["compute_loss"]}
        return fit_first_fold(NetworkSystem(experiment, **options)).history

    first = train_with(0.1, "tanh")
    assert not train_with(0.2, "tanh").equals(first)
    assert not train_with(0.1, "sin").equals(first)
    monkeypatch.setattr(training.fitting, "run_epochs", None)
    assert train_with(0.1, "tanh").equals(first)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"create_network": nn.Identity()}, "not an instance of Identity"),
        ({"create_network": nn.Linear}, "num_classes and bands only.*in_features"),
        ({"create_network": lambda: None}, "must return a torch.nn.Module"),
        ({"create_network": lambda: nn.Flatten()}, r"\(6, 5\), not \(6, 1000\)"),
        ({"create_network": lambda: nn.Linear(3, 5)}, r"failed on a batch of shape \(6, 40, 25\)"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, r"scalar tensor.*shape \(6,\)"),
        ({"loss": nn.CrossEntropyLoss(torch.ones(8))}, r"loss failed on logits of shape \(6, 5\)"),
        ({"loss": lambda logits, targets: logits.mean().item()}, "scalar tensor.*float"),
        ({"loss": lambda logits, targets: logits.mean().detach()}, "differentiable"),
        ({"loss": nn.Linear(2, 2)}, "trainable parameters"),
        ({"features": lambda _: np.ones((3, 4, 4))}, "not 3 arrays"),
        ({"features": lambda e: [np.ones((4, 9 + row)) for row in e.clips.index]}, "one shape"),
        ({"features": lambda e: np.full((len(e.clips), 4), np.nan)}, "finite"),
    ],
)
def test_invalid_network_argument_is_rejected_before_training(
    experiment, options, message, monkeypatch
):
    monkeypatch.setattr(training, "fit_network", None)
    with pytest.raises(SercoreError, match=message):
        fit_first_fold(NetworkSystem(experiment, **{"create_network": PlainCnn} | options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pseudo_label_rule": lambda p: p.mean(axis=0).argmax(axis=1)}, "n_clips, n_classes"),
        ({"pseudo_label_rule": lambda p: p.sum(axis=0)}, "Row 0 sums to 2"),
        ({"pseudo_label_rule": lambda p: 2 * p[0] - p[1]}, "non-negative"),
        ({"pseudo_label_rule": lambda p: p[0] * np.nan}, "sums to nan"),
        ({"interaction_loss": functional.nll_loss}, "soft labels of shape"),
        ({"committee": ["resnet18", "resnet18.typo"]}, "Unknown backbone"),
    ],
)
def test_invalid_mcil_argument_is_rejected_before_training(
    experiment, options, message, monkeypatch
):
    monkeypatch.setattr(training, "fit_network", None)
    with pytest.raises(SercoreError, match=message):
        fit_first_fold(McilSystem(experiment, **options))


def test_pseudo_label_rule_can_drop_clips(experiment, monkeypatch, caplog):
    def keep_ten_clips(probabilities):
        return probabilities.mean(axis=0) * (np.arange(probabilities.shape[1]) < 10)[:, None]

    def record_size(network, dataset, *arguments, **options):
        sizes.append(len(dataset.rows))
        return fit_network(network, dataset, *arguments, **options)

    sizes, fit_network = [], training.fit_network
    monkeypatch.setattr(training, "fit_network", record_size)
    fit_first_fold(McilSystem(experiment, pseudo_label_rule=keep_ten_clips))
    assert sizes[2:] == [10, 10]
    fit_first_fold(McilSystem(experiment, pseudo_label_rule=lambda p: 0 * p[0]))
    assert len(sizes) == 6
    assert "stage 3 is skipped" in caplog.text


def test_validate_pool_discards_a_harmful_stage_3(experiment, caplog):
    options = {
        "pseudo_label_rule": lambda p: np.roll(p.mean(axis=0), 1, axis=1),
        "interaction_config": TrainingConfig(learning_rate=0.01, epochs=2),
    }
    unchecked = fit_first_fold(McilSystem(experiment, **options))
    checked = fit_first_fold(McilSystem(change_settings(experiment, validate_pool=True), **options))
    supervised = fit_first_fold(McilSystem(experiment, pseudo_label_rule=lambda p: 0 * p[0]))
    report, split = checked.pool_report, experiment.splits[0]
    assert unchecked.pool_report is None
    assert (report.clip_count, report.is_used) == (len(split.d2), False)
    assert report.semi_supervised_ua < report.supervised_ua
    assert "unlabelled clips are ignored" in caplog.text
    np.testing.assert_array_equal(*(s.predict_proba(split.d3) for s in (checked, supervised)))


def test_mcil_pseudo_labels_its_training_clips_if_there_is_no_pool(experiment, caplog):
    caplog.set_level(logging.INFO, "sercore")
    fold = experiment.folds[0]
    system = McilSystem(change_settings(experiment, validate_pool=True), use_vote=True).fit(fold)
    assert system.pool_report.clip_count == 0
    assert system.pool_report.semi_supervised_ua > 0.4
    assert "The pseudo-labels of the labelled clips are" in caplog.text


def test_votes_are_the_targets_of_stage_1_and_of_strategies_that_reuse_d1(experiment):
    committee = change_settings(experiment, targets="votes").train_stage_1(0)
    assert not committee.history.equals(experiment.train_stage_1(0).history)
    split, strategy = experiment.splits[0], pseudo_labels.make_vote_labels
    labels = pseudo_labels.include_d1(strategy)(committee, committee.members[0], split)
    expected = encode_votes(split.d1, split.emotions)
    assert expected.max(axis=1).min() < 1
    np.testing.assert_allclose(labels.loc[split.d1.index], expected)


def test_votes_are_the_targets_of_a_network(experiment):
    def compute_loss(logits, targets):
        maxima.append(targets.amax(dim=1).min().item())
        return functional.cross_entropy(logits, targets)

    maxima, voted = [], change_settings(experiment, targets="votes", epochs=1)
    fit_first_fold(NetworkSystem(voted, create_network=create_linear, loss=compute_loss))
    assert min(maxima) < 1


@pytest.mark.parametrize(
    ("loss", "output_count"),
    [
        (losses.MultiTaskLoss(neutral_index=1), 5),
        (losses.compute_squared_hinge, 3),
        (losses.compute_centre_loss, 6),
    ],
)
def test_loss_of_soft_label_is_the_expected_loss_of_its_classes(loss, output_count):
    outputs, weights = torch.linspace(-2, 3, output_count)[None], [0.5, 0.3, 0.2]
    expected = sum(w * loss(outputs, torch.tensor([index])) for index, w in enumerate(weights))
    torch.testing.assert_close(loss(outputs, torch.tensor([weights])), expected)


def test_timm_member_is_trained_and_its_revision_is_recorded(experiment):
    system = McilSystem(experiment, committee=["resnet18.a1_in1k", "mobilenet_v2"], use_vote=True)
    assert compute_ua(system) > 0.35
    values, tensors = fit_first_fold(system).get_state()
    assert values["backbones"][0].startswith("resnet18.a1_in1k@")
    assert len(values["backbones"][0].partition("@")[2]) == 40
    assert system.describe() == {"weights": [f"timm/{values['backbones'][0]}"]}
    restored = McilSystem(experiment, use_vote=True)
    restored.emotions = system.emotions
    restored.set_state(values, tensors)
    waveforms = [np.random.default_rng(0).normal(size=9000)]
    np.testing.assert_array_equal(
        *(s.predict_waveform_proba(waveforms) for s in (restored, system))
    )


def test_committee_names_either_encoders_or_backbones(experiment):
    encoders = change_settings(
        experiment, committee="whisper-tiny:1, whisper-tiny:2", system="mcil"
    )
    assert encoders.settings.committee_encoders == ["whisper-tiny:1", "whisper-tiny:2"]
    with pytest.raises(SercoreError, match="requires a committee of image backbones"):
        encoders.get_members()
    for name, use_vote in {"mcil": False, "majority-voting": True}.items():
        system = SYSTEMS[name].create(encoders)
        assert (type(system), system.use_vote) == (EncoderCommitteeSystem, use_vote)
    backbones = resolve_settings("quick", committee="timm/resnet18.a1_in1k,vgg16")
    assert backbones.committee_encoders == []
    with pytest.raises(SercoreError, match=r"mixes the encoders \['fast'\] with \['vgg16'\]"):
        resolve_settings("quick", committee="fast,vgg16")
