"""Train a network, or read the result from the cache."""

import copy
import functools
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import safetensors.torch
import torch
from torch import Tensor

from sercore.errors import SercoreError
from sercore.losses import Loss
from sercore.models.base import Classifier
from sercore.models.optimisation import copy_for_training
from sercore.training.config import TrainingConfig
from sercore.training.datasets import Dataset
from sercore.training.loop import run_epochs
from sercore.utils import devices
from sercore.utils.cache import get_or_create_entry, hash_values, make_cache_key
from sercore.utils.cpu_runtime import retain_freed_memory
from sercore.utils.object_hashing import UncacheableError, hash_object
from sercore.utils.source_hashing import hash_code


@dataclass(frozen=True)
class FitResult[N: Classifier]:
    """A trained network on the CPU, and its `epoch`, `loss` and `validation_ua` per epoch."""

    network: N
    history: pd.DataFrame


def fit_network[N: Classifier](
    network: N,
    training: Dataset,
    validation: Dataset,
    *,
    loss: Loss,
    config: TrainingConfig,
    seed: int,
    device: str | torch.device = "auto",
) -> FitResult[N]:
    """Train a copy of `network`, or read the result from the cache.

    The cache key covers every argument, the compute environment and the code. If `hash_object`
    rejects the network, the loss or a callable in `config`, the result is not cached.

    Parameters
    ----------
    validation
        Scored by UA after every epoch. Its targets are class indices.
    loss
        Maps a batch's logits and targets to a scalar.
    seed
        Seeds shuffling, window sampling and dropout. The caller's RNG state does not change.
    """
    device = devices.select_device(device)
    if len(training.rows) < 2 or not len(validation.rows):
        raise SercoreError(
            f"The training set has {len(training.rows)} clips and the validation set has "
            f"{len(validation.rows)}; at least 2 and 1 are required."
        )

    @functools.cache
    def train_network() -> tuple[dict[str, Tensor], pd.DataFrame]:
        with devices.seed_rng(seed, device), retain_freed_memory():
            trained = copy_for_training(network, device)
            history = run_epochs(trained, training, validation, loss, config, seed, device)
        weights = {
            name: value.to("cpu", copy=True).contiguous()
            for name, value in trained.state_dict().items()
        }
        return weights, history

    def hash_state() -> tuple[str, str]:
        return hash_object((network, loss, vars(config))), hash_code(fit_network)

    def write_entry(directory: Path) -> None:
        weights, history = train_network()
        if hash_state() != initial_state:
            raise UncacheableError("Training had side effects, which a cache hit would skip.")
        directory.mkdir()
        safetensors.torch.save_file(weights, directory / "weights.safetensors")
        history.to_csv(directory / "history.csv", index=False)

    try:
        initial_state = hash_state()
        key = make_cache_key(
            "networks", fit_network, initial_state, training.compute_hash(),
            validation.compute_hash(), seed, devices.describe_compute_environment(device),
        )  # fmt: skip
        entry = get_or_create_entry(key, write_entry)
    except UncacheableError:
        weights, history = train_network()
    else:
        weights = safetensors.torch.load_file(entry / "weights.safetensors")
        history = pd.read_csv(entry / "history.csv")
    result = copy.deepcopy(network).eval()
    # Assigned weights stay memory-mapped, so the networks of many folds use little RAM.
    result.load_state_dict(weights, assign=True)
    return FitResult(result, history)


def derive_seed(*parts: object) -> int:
    """Derive a 32-bit seed from `parts`, so that results do not depend on training order."""
    return int(hash_values(*parts)[:8], 16)
