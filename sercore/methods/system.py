"""The interface that every system implements."""

import copy
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from sercore.audio import SAMPLE_RATE, Waveform
from sercore.audio.bandwidth import FULL_BAND
from sercore.audio.speech_files import write_waveform
from sercore.config import Settings
from sercore.corpora.splits import Fold, make_speaker_folds
from sercore.errors import SercoreError
from sercore.methods.experiment import Experiment
from sercore.methods.model_directory import SystemState, TrainedModel, load_model, save_model
from sercore.methods.paper_sets import Paper
from sercore.models.backbones import COMMITTEES
from sercore.training import Outputs
from sercore.utils.cache import use_temporary_cache

NOTEBOOK_PARAMETERS = (
    "studies", "study_depth", "cheap_repeats", "repeats", "largest_committee", "noisy_clips",
    "undersample_majority", "rival_steps", "encoder_folds", "system", "compared", "head_epochs",
)  # fmt: skip
"""The fields of `Settings` that no system reads, and that a model therefore does not store."""

type State = tuple[dict[str, Any], Mapping[str, Tensor]]
"""What a system has learnt: JSON values, and tensors by name."""


@dataclass(frozen=True)
class PoolReport:
    """Whether training on the unlabelled clips raised the UA on held-out speakers."""

    clip_count: int
    supervised_ua: float
    semi_supervised_ua: float
    is_used: bool


class System(ABC):
    """A classifier of clips, which `evaluation.cross_validate` can evaluate.

    Parameters
    ----------
    experiment
        The source of its settings, device and cached features.
    paper
        The paper whose evaluation protocol `make_folds` follows.

    Attributes
    ----------
    emotions
        The classes, in the order of `predict_proba`'s columns. Set by `fit` and `load`.
    pool_report
        Set by `fit`, if the system checked a pool of unlabelled clips.
    """

    emotions: list[str]
    pool_report: PoolReport | None = None
    uses_pool = False
    """Whether `fit` learns from the unlabelled rows of the training set."""
    detects_speech = False
    """Whether `fit` and `predict_proba` apply voice activity detection to the clips."""
    name: str | None = None
    """The name that `get_system_spec` created it by, which a saved model records."""

    def __init__(
        self, experiment: Experiment, seed: int = 0, *, paper: Paper | None = None
    ) -> None:
        self.experiment, self.seed, self.paper = experiment, seed, paper

    def make_folds(self) -> list[Fold]:
        """Return the default folds. Under MCIL's protocol, D2 is unlabelled and D3 is tested."""
        if self.paper == "mcil":
            return [split.to_fold() for split in self.experiment.splits]
        return self.experiment.folds if self.paper else make_speaker_folds(self.experiment.clips)

    def require_pool_support(self) -> None:
        """Raise unless the system learns from unlabelled audio."""
        if not self.uses_pool:
            raise SercoreError(
                f"{self.name or type(self).__name__} cannot use unlabelled audio. Omit it, or "
                "choose a semi-supervised system, such as mcil, or a probe with self_training."
            )

    def check_arguments(self, fold: Fold) -> None:  # noqa: B027 (an optional hook)
        """Raise `SercoreError` if an argument would make `fit` fail on `fold`, without training."""

    def precompute(self, folds: Sequence[Fold]) -> None:  # noqa: B027 (an optional hook)
        """Compute the label-independent features that all of `folds` share."""

    @abstractmethod
    def fit(self, fold: Fold) -> Self:
        """Train on `fold.training`, and select hyperparameters with `fold.validation`."""

    @abstractmethod
    def predict_proba(self, clips: pd.DataFrame) -> NDArray[np.floating]:
        """Return probabilities `(n_clips, n_classes)` for any clip table."""

    def predict_waveform_proba(self, waveforms: Sequence[Waveform]) -> NDArray[np.floating]:
        """Return probabilities `(n_waveforms, n_classes)` for 16 kHz speech, without the cache.

        The waveforms are already filtered to the experiment's passband. By default, they are passed
        to `predict_proba` as temporary files.
        """
        system, settings = copy.copy(self), self.experiment.resolve_settings()
        no_clips = pd.DataFrame({"path": []})
        system.experiment = Experiment(no_clips, settings, "", self.experiment.device, FULL_BAND)
        with tempfile.TemporaryDirectory() as directory, use_temporary_cache():
            paths = [
                write_waveform(Path(directory, f"{index}.wav"), waveform)
                for index, waveform in enumerate(waveforms)
            ]
            durations = [len(waveform) / SAMPLE_RATE for waveform in waveforms]
            clips = pd.DataFrame({"clip": paths, "path": paths, "duration": durations})
            return np.array(system.predict_proba(clips))

    def compute_outputs(self, clips: pd.DataFrame) -> Outputs:
        """Return `predict_proba`, with embeddings and auxiliary outputs if the system has them."""
        no_columns = np.empty((len(clips), 0), np.float32)
        return Outputs(self.predict_proba(clips), no_columns, no_columns)

    def describe(self) -> dict[str, Any]:
        """Return the inputs that determine the results, other than the settings and seed."""
        return {}

    def get_state(self) -> State:
        """Return the fitted state, which `save` stores."""
        raise NotImplementedError(f"{type(self).__name__} does not implement get_state.")

    def set_state(self, values: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
        """Restore the result of `get_state`."""
        raise NotImplementedError(f"{type(self).__name__} does not implement set_state.")

    def export_state(self) -> SystemState:
        """Return `get_state` with the settings' values, which depend on no profile or preset."""
        settings = asdict(self.experiment.resolve_settings())
        if isinstance(committee := settings["committee"], str):
            settings["committee"] = COMMITTEES.get(committee, committee)
        stored = {name: settings[name] for name in settings if name not in NOTEBOOK_PARAMETERS}
        return SystemState(self.name, type(self).__name__, stored, *self.get_state())

    def restore_state(self, model: TrainedModel) -> Self:
        """Restore the fitted state in `model`, into a system that was constructed like its own."""
        name = type(self).__name__
        try:
            if state := model.system:
                values, tensors = state.values, state.tensors
            else:
                arrays = model.heads["wide"].to_tensors()
                values = {"encoders": model.encoders}
                tensors = {key: torch.tensor(array) for key, array in arrays.items()}
            self.emotions = model.emotions
            self.experiment = make_stored_experiment(model, self.experiment.device)
            self.set_state(values, tensors)
        except (ValueError, KeyError, TypeError, RuntimeError) as error:
            raise SercoreError(f"Cannot load the model into a {name}: {error}") from error
        return self

    def save(self, directory: str | Path) -> None:
        """Write a model into a new or empty directory, as it is: unmeasured and uncalibrated."""
        state = self.export_state()
        card = {
            "system": state.name or state.class_name,
            "training_data": "Its source and licence were not given.",
            "measured": None,
            "sercore": version("sercore"),
        }
        model = TrainedModel(
            emotions=self.emotions,
            passband=self.experiment.passband,
            card=card,
            system=state,
            trained_with_vad=self.detects_speech,
        )
        save_model(model, Path(directory).expanduser())

    def load(self, directory: str | Path) -> Self:
        """Restore a model directory's weights. `Recogniser.load` adds its VAD and temperature."""
        return self.restore_state(load_model(Path(directory).expanduser()))


def make_stored_experiment(model: TrainedModel, device: torch.device) -> Experiment:
    """Return an experiment without clips, at the settings and passband of `model`."""
    stored = model.system.settings if model.system else {}
    if not isinstance(stored, dict):
        raise SercoreError(f"The model's settings must be a JSON object, not {stored!r}.")
    if unknown := sorted(set(stored) - set(vars(Settings()))):
        raise SercoreError(f"The model has the unknown settings {unknown}; upgrade sercore.")
    return Experiment(pd.DataFrame({"path": []}), Settings(**stored), "", device, model.passband)
