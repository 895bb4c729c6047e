"""Emoception (Singh et al.) as a system, with its auxiliary task and saliency maps."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sercore.audio.windowing import ClipWindows
from sercore.errors import SercoreError
from sercore.losses import Loss, MultiTaskLoss
from sercore.methods.experiment import Experiment
from sercore.methods.network_system import NetworkSystem
from sercore.methods.training_configs import make_emoception_config
from sercore.models.emoception import Emoception
from sercore.models.saliency import compute_gradient_maps


class EmoceptionSystem(NetworkSystem):
    """Emoception at the experiment's `width`, with its training configuration.

    Parameters
    ----------
    auxiliary_weight
        The weight of the neutral-or-not task in model 2's loss. None is model 1.
    ablated_block
        The name of an Inception block to remove.
    **options
        Arguments of `NetworkSystem` that replace the paper's. In model 2, `loss` replaces the
        emotion term only, and a plain module is created with two more classes, for the auxiliary
        task.
    """

    def __init__(
        self,
        experiment: Experiment,
        seed: int = 0,
        *,
        features: str | Callable[[Experiment], ClipWindows] = "mfsc",
        auxiliary_weight: float | None = None,
        ablated_block: str | None = None,
        **options: Any,
    ) -> None:
        self.auxiliary_weight, self.ablated_block = auxiliary_weight, ablated_block
        defaults: dict[str, Any] = {
            "create_network": self._create_network,
            "config": make_emoception_config(experiment.settings),
            "paper": "emoception",
        }
        super().__init__(experiment, seed, features=features, **defaults | options)
        self.auxiliary_output_count = 0 if auxiliary_weight is None else 2

    def _create_network(self, *, num_classes: int, bands: int) -> Emoception:
        return Emoception(
            num_classes=num_classes,
            bands=bands,
            multitask=self.auxiliary_weight is not None,
            width=self.experiment.settings.width,
            ablated_block=self.ablated_block,
        )

    def make_loss(self, *, has_soft_labels: bool) -> Loss:
        loss = super().make_loss(has_soft_labels=has_soft_labels)
        if self.auxiliary_weight is None:
            return loss
        require_neutral(self.emotions)
        return MultiTaskLoss(
            neutral_index=self.emotions.index("neutral"),
            weight=self.auxiliary_weight,
            emotion_loss=loss,
        )

    def compute_saliency(self, clips: pd.DataFrame) -> NDArray[np.float32]:
        """Return `compute_gradient_maps` of `clips`, at the output of the stem."""
        inputs, rows = self.locate_inputs(clips)
        device = self.experiment.device
        return compute_gradient_maps(self.network, "body.1", inputs, rows, device=device)


def require_neutral(emotions: Iterable[str]) -> None:
    """Raise unless `emotions` includes "neutral", which model 2's auxiliary task detects."""
    if "neutral" not in set(emotions):
        raise SercoreError("Model 2's auxiliary task requires neutral clips; the corpus has none.")
