"""The training loop and batched inference for all networks, with cached results."""

from sercore.losses import Loss
from sercore.training.config import TrainingConfig
from sercore.training.datasets import MAX_TRAINING_WINDOWS, Dataset
from sercore.training.fitting import FitResult, derive_seed, fit_network
from sercore.training.outputs import Outputs, compute_outputs

__all__ = [
    "MAX_TRAINING_WINDOWS",
    "Dataset",
    "FitResult",
    "Loss",
    "Outputs",
    "TrainingConfig",
    "compute_outputs",
    "derive_seed",
    "fit_network",
]
