"""The optimiser, learning rate schedule and data augmentation of a training run."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.optim import Optimizer

from sercore.errors import SercoreError, require_choice, require_integer

type Augmentation = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Maps a batch's windows `(batch, ...)` and soft labels `(batch, n_classes)` to a new pair."""

_FINAL_RATE_RATIOS = {"exponential": 0.1, "one-cycle": 0.001}
_WARMUP_FRACTION, _WARMUP_RATE_RATIO = 0.3, 1 / 25
"""The defaults of `torch.optim.lr_scheduler.OneCycleLR`."""


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """The optimiser, the learning rate schedule and the data augmentation.

    Attributes
    ----------
    optimiser
        A name, or a factory such as `functools.partial(torch.optim.SGD, momentum=0.9)`. It is
        called with the network's parameters, `lr`, and `weight_decay` unless that is 0.
    schedule
        "exponential" decays from `learning_rate`. "one-cycle" warms up to `learning_rate` over
        the first 30% of the steps, and then follows cosine annealing.
    final_learning_rate
        The rate at the last step. None is 0.1 of `learning_rate`, or 0.001 for "one-cycle".
    batch_size
        Clips per step. Batches are of near-equal size, and have at least 2 clips.
    augment
        Maps a training batch's windows `(batch, ...)` and their soft labels `(batch, n_classes)`
        to a pair of the same batch size. The loss then gets soft labels: each clip's mean over
        its windows. `seed` covers torch's random number generator only.
    tolerance
        Stop early once the mean loss has changed by less than this for 3 consecutive epochs.
    keep_best
        Return the weights of the epoch with the highest validation UA, not of the last epoch.
    """

    optimiser: Literal["adam", "adamw", "adadelta"] | Callable[..., Optimizer] = "adam"
    schedule: Literal["exponential", "one-cycle"] = "exponential"
    learning_rate: float = 1e-3
    final_learning_rate: float | None = None
    epochs: int = 20
    batch_size: int = 32
    weight_decay: float = 0.0
    augment: Augmentation | None = None
    tolerance: float = 0.0
    keep_best: bool = False

    def __post_init__(self) -> None:
        if not callable(self.optimiser):
            require_choice("optimiser", self.optimiser, ["adam", "adamw", "adadelta"])
        elif "lr" in getattr(self.optimiser, "keywords", {}):
            raise SercoreError("optimiser must not bind lr; set learning_rate instead.")
        require_choice("schedule", self.schedule, _FINAL_RATE_RATIOS)
        require_integer("epochs", self.epochs, minimum=1)
        require_integer("batch_size", self.batch_size, minimum=2)  # For batch normalisation.
        if not (self.augment is None or callable(self.augment)):
            raise SercoreError(f"augment must be a function or None, not {self.augment!r}.")
        if not isinstance(self.keep_best, bool):
            raise SercoreError(f"keep_best must be True or False, not {self.keep_best!r}.")
        for name in ("learning_rate", "final_learning_rate", "weight_decay", "tolerance"):
            value, is_rate = getattr(self, name), name.endswith("rate")
            if value is None and name == "final_learning_rate":
                continue
            is_number = isinstance(value, Real) and not isinstance(value, bool)
            if not is_number or not 0 <= value < math.inf or (is_rate and value == 0):
                bound = "above 0" if is_rate else "of at least 0"
                raise SercoreError(f"{name} must be a finite number {bound}, not {value!r}.")

    def compute_learning_rates(self, step_count: int) -> NDArray[np.float64]:
        """Return the learning rate at each of `step_count` steps.

        Examples
        --------
        >>> TrainingConfig(learning_rate=4, final_learning_rate=1).compute_learning_rates(3)
        array([4., 2., 1.])
        """
        peak = self.learning_rate
        final = self.final_learning_rate or peak * _FINAL_RATE_RATIOS[self.schedule]
        if self.schedule == "exponential":
            return np.geomspace(peak, final, step_count)
        peak_step = max(_WARMUP_FRACTION * step_count - 1, 0)
        phase = np.interp(np.arange(step_count), [0, peak_step, step_count - 1], [-1, 0, 1])
        minimum = np.where(phase < 0, peak * _WARMUP_RATE_RATIO, final)
        return minimum + (peak - minimum) * (1 + np.cos(np.pi * phase)) / 2
