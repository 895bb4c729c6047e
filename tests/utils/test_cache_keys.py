import dataclasses
import os
import shutil
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import sercore
from sercore import SercoreError, losses, training
from sercore.models.backbones import BACKBONES
from sercore.models.base import Classifier
from sercore.models.emoception import Emoception
from sercore.models.layers import BidirectionalRNN
from sercore.utils import source_hashing
from sercore.utils.object_hashing import UncacheableError, hash_object

CONFIG = training.TrainingConfig(
    optimiser="adam", learning_rate=0.05, final_learning_rate=0.01, epochs=2, batch_size=8
)
INPUTS = np.random.default_rng(0).normal(size=(16, 1, 3)).astype(np.float32)
DATASET = training.Dataset(INPUTS, np.arange(16), np.arange(16) % 2)
LOSS_SCALE = 1


class ScaledLinear(Classifier):
    num_classes = 2

    def __init__(self, scale=1):
        super().__init__()
        self.scale, self.head = scale, nn.Linear(3, 2)
        nn.init.constant_(self.head.weight, 0.1)
        nn.init.zeros_(self.head.bias)

    def forward_features(self, inputs):
        return inputs * self.scale

    def forward_head(self, features):
        return self.head(features)


class ScaledLoss:
    def __init__(self, scale):
        self.scale = scale

    def __call__(self, logits, targets):
        return functional.cross_entropy(logits * self.scale, targets)


def compute_scaled_loss(logits, targets, scale):
    return functional.cross_entropy(logits * scale, targets)


def compute_globally_scaled_loss(logits, targets):
    return compute_scaled_loss(logits, targets, LOSS_SCALE)


def make_hooked_network(scale):
    network = ScaledLinear()
    network.head.register_forward_hook(lambda module, inputs, output: output * scale)
    return network


def make_frozen_network(scale):
    network = ScaledLinear()
    network.head.weight.requires_grad = scale == 1
    return network


def set_global_scale(scale):
    globals()["LOSS_SCALE"] = scale
    return compute_globally_scaled_loss


SAME_LINE = lambda x, y: ScaledLoss(1)(x, y), lambda x, y: ScaledLoss(2)(x, y)
VARIANTS = {
    "closure": lambda scale: {"loss": lambda x, y: compute_scaled_loss(x, y, scale)},
    "partial": lambda scale: {"loss": partial(compute_scaled_loss, scale=scale)},
    "default": lambda scale: {"loss": lambda x, y, s=scale: compute_scaled_loss(x, y, s)},
    "global": lambda scale: {"loss": set_global_scale(scale)},
    "same line": lambda scale: {"loss": SAME_LINE[scale - 1]},
    "loss attribute": lambda scale: {"loss": ScaledLoss(scale)},
    "bound method": lambda scale: {"loss": ScaledLoss(scale).__call__},
    "decorated": lambda scale: {"loss": torch.enable_grad()(ScaledLoss(scale).__call__)},
    "class weights": lambda scale: {"loss": nn.CrossEntropyLoss(torch.tensor([1.0, scale]))},
    "network attribute": lambda scale: {"network": ScaledLinear(scale)},
    "hook": lambda scale: {"network": make_hooked_network(scale)},
    "requires_grad": lambda scale: {"network": make_frozen_network(scale)},
}


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("SERCORE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def fit_network(network=None, loss=losses.compute_cross_entropy):
    options = {"loss": loss, "config": CONFIG, "seed": 0, "device": torch.device("cpu")}
    return training.fit_network(network or ScaledLinear(), DATASET, DATASET, **options)


@pytest.mark.parametrize("variant", VARIANTS)
def test_network_key_distinguishes_variants(variant, monkeypatch):
    first = fit_network(**VARIANTS[variant](1))
    arguments = VARIANTS[variant](2)
    second = fit_network(**arguments)
    assert not second.history.equals(first.history)
    monkeypatch.setattr(training.fitting, "run_epochs", None)
    assert fit_network(**arguments).history.equals(second.history)


def test_uncacheable_loss_is_trained_and_not_stored(cache_directory):
    lock = threading.Lock()

    def compute_loss(logits, targets):
        with lock:
            return losses.compute_cross_entropy(logits, targets)

    uncached = fit_network(loss=compute_loss)
    assert not cache_directory.exists()
    expected = fit_network()
    assert uncached.history.equals(expected.history)
    assert hash_object(uncached.network) == hash_object(expected.network)


def test_stateful_loss_is_never_cached(cache_directory):
    for _ in range(2):
        calls = []
        fit_network(
            loss=lambda x, y, calls=calls: calls.append(1) or losses.compute_cross_entropy(x, y)
        )
        assert len(calls) == 4
    assert not list(cache_directory.rglob("*.safetensors"))


@pytest.mark.parametrize(
    "function",
    [
        lambda: os.environ["SCALE"],
        lambda: Path("scale.txt").read_text(),
        lambda: np.load("weights.npy"),
        lambda: torch.load("weights.pt"),
        lambda: globals()["LOSS_SCALE"],
        lambda: vars(losses),
    ],
)
def test_hash_object_rejects_code_that_reads_external_state(function):
    with pytest.raises(UncacheableError):
        hash_object(function)


def test_hash_object_is_deterministic_for_package_networks_and_losses():
    def hash_networks():
        torch.manual_seed(0)
        networks = [Emoception(num_classes=2, bands=40, width=0.05), BidirectionalRNN(nn.LSTM, 4)]
        networks += BACKBONES["squeezenet1_1"].layers(torchvision.models.squeezenet1_1())
        return hash_object(
            [networks, losses.MultiTaskLoss(neutral_index=0), losses.compute_kl_divergence]
        )

    assert hash_networks() == hash_networks()


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | st.text("a(\0", max_size=2),
    lambda items: st.lists(items, max_size=2) | st.dictionaries(st.text("a"), items, max_size=2),
    max_leaves=4,
)


@given(VALUES, VALUES)
def test_hash_object_is_equal_only_for_equal_values(first, second):
    assert (hash_object(first) == hash_object(second)) == (repr(first) == repr(second))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("optimiser", "sgd"), ("optimiser", "Adam"), ("epochs", 0), ("epochs", 1.5),
        ("batch_size", 1), ("learning_rate", 0), ("learning_rate", "0.1"), ("keep_best", "no"),
        ("final_learning_rate", np.nan), ("weight_decay", -1), ("tolerance", np.inf),
    ],
)  # fmt: skip
def test_invalid_training_config_raises(name, value):
    with pytest.raises(SercoreError, match=f"{name}.*{value}"):
        dataclasses.replace(CONFIG, **{name: value})


def test_code_hash_covers_imported_library_versions(monkeypatch):
    def hash_with_upgrade(library):
        monkeypatch.setattr(source_hashing, "get_library_version", lambda name: name == library)
        return source_hashing.hash_code(training.fit_network)

    assert hash_with_upgrade("torch") != hash_with_upgrade(None) == hash_with_upgrade("seaborn")


@pytest.fixture
def package_copy(tmp_path):
    ignore = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(Path(sercore.__file__).parent, tmp_path / "sercore", ignore=ignore)


def hash_in_subprocess(package, module, statement="pass"):
    script = (
        f"import sercore, sys; {statement}; assert 'torch' not in sys.modules; "
        f"print(sercore.source_hashing.hash_modules(['sercore.{module}']))"
    )
    return subprocess.check_output([sys.executable, "-c", script], cwd=package.parent)


@pytest.mark.parametrize(
    ("module", "edited", "is_dependency"),
    [
        ("audio.features", "audio/decoding.py", True),
        ("encoders.embeddings", "audio/decoding.py", True),
        ("corpora", "audio/ogg.py", True),  # Only through re-exports.
        ("training", "tables.py", True),
        ("audio.features", "training", False),
        ("training", "plots", False),
        ("training", "utils/progress.py", False),
    ],
)
def test_code_hash_covers_only_transitive_imports(package_copy, module, edited, is_dependency):
    original = hash_in_subprocess(package_copy, module)
    path = package_copy / edited
    for source in path.glob("*.py") if path.is_dir() else [path]:
        source.write_bytes(source.read_bytes() + b"#")
    assert (hash_in_subprocess(package_copy, module) != original) == is_dependency


def test_code_hash_is_unique_if_source_changes_after_import(package_copy):
    edit = "open('sercore/tables.py', 'a').write('#')"
    hashes = {hash_in_subprocess(package_copy, "training", code) for code in ("pass", edit, "pass")}
    assert len(hashes) == 3


def test_no_module_imports_root_package():
    """The root re-exports every layer, so importing it would put all code in a module's key."""
    for path in Path(sercore.__file__).parent.rglob("*.py"):
        assert "sercore" not in source_hashing.list_imports(path.read_bytes()), path
