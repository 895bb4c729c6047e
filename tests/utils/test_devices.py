"""Device selection, and training on every available device, without downloads."""

import numpy as np
import pytest
import torch

from sercore import SercoreError, extract_features, load_corpus
from sercore.config import resolve_settings
from sercore.corpora.splits import make_speaker_folds, split_by_clarity
from sercore.evaluation import cross_validate
from sercore.losses import MultiTaskLoss
from sercore.methods import mcil
from sercore.methods.experiment import Experiment
from sercore.methods.registry import SYSTEMS
from sercore.metrics import compute_scores
from sercore.models import member
from sercore.models.backbones import BACKBONES
from sercore.models.emoception import Emoception
from sercore.training import TrainingConfig
from sercore.utils import devices

CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
MPS = pytest.mark.skipif(not torch.mps.is_available(), reason="no MPS device")


@pytest.fixture(
    params=[
        pytest.param(("cpu", None), id="cpu"),
        pytest.param(("cuda", None), id="cuda", marks=CUDA),
        pytest.param(("cuda", torch.float16), id="cuda-float16", marks=CUDA),
        pytest.param(("mps", None), id="mps", marks=MPS),
    ]
)
def device(request, monkeypatch):
    name, dtype = request.param
    if dtype:
        monkeypatch.setattr(devices, "get_compute_dtype", lambda device: dtype)
    return devices.select_device(name)


@pytest.fixture
def run_twice(monkeypatch, tmp_path):
    """Return a function that yields the results of two calls, each with an empty cache."""

    def call_with_empty_caches(function):
        for directory in "ab":
            monkeypatch.setenv("SERCORE_CACHE", str(tmp_path / directory))
            yield function()

    return call_with_empty_caches


def create_random_backbone(name):
    with devices.seed_rng(0, torch.device("cpu")):
        return BACKBONES[name].weights.create_network().eval()


def make_config(learning_rate, epochs):
    return TrainingConfig(
        optimiser="adam", learning_rate=learning_rate, final_learning_rate=learning_rate / 10,
        epochs=epochs, batch_size=16,
    )  # fmt: skip


def predict_first_fold(name, device, **overrides):
    clips = load_corpus("synthetic").assign(text="the same words")
    settings = resolve_settings("quick", mcil_folds=1, emoception_folds=1, **overrides)
    experiment = Experiment(clips, settings, "synthetic", device)
    return cross_validate(SYSTEMS[name].create(experiment)).predictions


def test_emoception_learns_deterministically(device, run_twice):
    first, second = run_twice(lambda: predict_first_fold("emoception-2-mfcc", device, frames=32))
    assert first.equals(second)
    assert compute_scores(first).at["UA", "value"] > 0.4


def test_mcil_learns_deterministically(device, run_twice, monkeypatch):
    monkeypatch.setattr(member, "load_pretrained", create_random_backbone)
    clips = load_corpus("synthetic")
    spectrograms = extract_features(clips.path, "spectrogram", bands=64, frames=64, trim=True)
    splits = [split_by_clarity(fold) for fold in make_speaker_folds(clips, max_folds=1)]

    def run_experiment():
        names = ["resnet18", "squeezenet1_1"]
        members = [
            mcil.precompute_frozen_features(name, spectrograms, depth="middle", device=device)
            for name in names
        ]
        config = make_config(1e-3, 6)
        before = mcil.train_on_precise_labels(members, splits, config=config, seed=0, device=device)
        return mcil.predict_d3(
            mcil.train_on_votes(before, mcil.cast_votes(before), config=config, seed=0)
        )

    first, second = run_twice(run_experiment)
    for name, predictions in first.predictions.items():
        assert predictions.equals(second.predictions[name])
        assert np.array_equal(first.embeddings[name], second.embeddings[name])
    assert compute_scores(first.predictions["resnet18"]).at["UA", "value"] > 0.3


@CUDA
@pytest.mark.parametrize(
    "name",
    ["attention-pooling", "capsules", "centre-loss", "emotion-existence",
     "recurrent", "cnn-lstm", "phoneme-cnn"],
)  # fmt: skip
def test_baseline_learns_deterministically_on_cuda(name, run_twice):
    device = torch.device("cuda")
    first, second = run_twice(lambda: predict_first_fold(name, device, spectrogram_frames=32))
    assert first.equals(second)
    assert compute_scores(first).at["UA", "value"] > 0.3


def test_select_device_defaults_to_cpu_and_rejects_unavailable_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.mps, "is_available", lambda: False)
    assert devices.select_device().type == "cpu"
    with pytest.raises(SercoreError, match="Device 'cuda' is not available"):
        devices.select_device("cuda")


def mock_gpu(monkeypatch, capability, architectures):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", architectures.split)
    monkeypatch.setattr(torch.mps, "is_available", lambda: False)


@pytest.mark.parametrize(
    ("capability", "architectures", "expected"),
    [
        ((8, 6), "sm_75 sm_86", "cuda"),
        ((8, 9), "sm_75 sm_86 sm_90", "cuda"),
        ((12, 0), "sm_90 compute_90", "cuda"),
        ((10, 3), "sm_100f", "cuda"),
        ((9, 4), "gfx90a gfx942", "cuda"),
        ((7, 0), "sm_75 sm_120 compute_120", "cpu"),
        ((12, 0), "sm_80 sm_90", "cpu"),
        ((10, 3), "sm_100a compute_100a", "cpu"),
    ],
)
def test_select_device_uses_cuda_only_with_compatible_kernels(
    monkeypatch, capability, architectures, expected
):
    mock_gpu(monkeypatch, capability, architectures)
    assert devices.select_device().type == expected


def test_select_device_warns_once_or_raises_without_compatible_kernels(monkeypatch, capsys):
    mock_gpu(monkeypatch, (6, 1), "sm_75 sm_90")
    assert devices.select_device("cpu").type == "cpu"
    assert not capsys.readouterr().err
    assert [devices.select_device().type for _ in range(2)] == ["cpu", "cpu"]
    assert capsys.readouterr().err.count("Using device 'cpu'") == 1
    with pytest.raises(SercoreError, match=r"no kernels .* capability 6\.1.* sm_75, sm_90"):
        devices.select_device("cuda")


@pytest.mark.parametrize("name", ["emoception", "resnet18", "mobilenet_v2"])
def test_training_step_creates_no_cpu_tensors(name, monkeypatch):
    """torch raises on mixing meta and CPU tensors, as it does for CUDA and CPU tensors."""
    monkeypatch.setattr(member, "load_pretrained", create_random_backbone)
    if name == "emoception":
        network = Emoception(num_classes=3, bands=40, multitask=True, width=0.125)
    else:
        frozen, layers = member.split_backbone(name, "middle")
        num_features = layers(frozen(torch.zeros(1, 40, 32)).permute(0, 3, 1, 2)).shape[1]
        network = torch.nn.Sequential(
            frozen, member.FineTuneClassifier(layers, num_features=num_features, num_classes=5)
        )
    meta = torch.device("meta")
    network = devices.copy_to_device(network, meta).train()
    logits = network(torch.zeros(2, 40, 32, device=meta))
    MultiTaskLoss(neutral_index=0)(logits, torch.zeros(2, dtype=torch.long, device=meta)).backward()
    assert {weight.grad.device for weight in network.parameters()} == {meta}
