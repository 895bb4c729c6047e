"""A network that is trained from scratch on features of the clips."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import nn

from sercore import losses, training
from sercore.audio import Waveform
from sercore.audio.windowing import ClipWindows
from sercore.corpora.splits import Fold
from sercore.errors import SercoreError
from sercore.methods.experiment import Experiment
from sercore.methods.paper_sets import Paper
from sercore.methods.system import State, System
from sercore.methods.training_configs import make_baseline_config
from sercore.models.base import Classifier, ModuleClassifier
from sercore.tables import encode_labels, encode_targets
from sercore.training import Dataset, Loss, Outputs, TrainingConfig
from sercore.utils.devices import seed_rng

_SEED_NAMESPACE = "emoception"
"""Part of every network's seed, so changing it changes results."""


@dataclass(frozen=True)
class Task:
    """A loss on all of a network's outputs, and its targets."""

    loss: Loss = losses.compute_cross_entropy
    """Maps outputs `(batch, n_outputs)` and a batch of targets to a scalar."""
    make_targets: Callable[[pd.DataFrame, Sequence[str]], NDArray[Any]] | None = None
    """Maps a clip table and the class names to class indices `(n_clips,)` or float32 targets
    `(n_clips, n_classes)`. None follows `settings.targets`."""


class NetworkSystem(System):
    """A network, its input features and its training configuration.

    Parameters
    ----------
    experiment, seed, paper
        As in `System`.
    create_network
        A module class or function, called with those of `num_classes` and `bands` that it takes.
        The module maps `(batch, bands, frames)` to logits `(batch, num_classes)`. A `Classifier`
        pools a long clip's windows at its embedding, and any other module at its logits.
    features
        "mfsc", "mfcc" or "spectrogram", or a function of an experiment that returns an array for
        each of its clips: `(bands, frames)`, a vector `(bands,)`, or `(n_windows, bands, frames)`.
    config
        None is the baselines' configuration, at `settings.epochs` and `settings.batch_size`.
    loss
        Maps logits `(batch, n_classes)` and targets to a scalar. The targets are class indices,
        or soft labels if `settings.targets` is "votes" or `config.augment` is set.
    task
        For a network with further outputs, or for other targets. None is cross-entropy.

    Attributes
    ----------
    network
        The fitted network.
    history
        The training loss and validation UA by `fold` and `epoch`.
    """

    network: Classifier
    history: pd.DataFrame
    auxiliary_output_count = 0

    def __init__(
        self,
        experiment: Experiment,
        seed: int = 0,
        *,
        create_network: Callable[..., nn.Module],
        features: str | Callable[[Experiment], ClipWindows] = "mfsc",
        config: TrainingConfig | None = None,
        loss: Loss | None = None,
        task: Task | None = None,
        paper: Paper | None = None,
    ) -> None:
        super().__init__(experiment, seed, paper=paper)
        if isinstance(create_network, nn.Module) or not callable(create_network):
            raise SercoreError(
                "create_network must be a class or function that creates a module for each fold, "
                f"not an instance of {type(create_network).__name__}."
            )
        settings = experiment.settings
        self.create_network, self.features = create_network, features
        self.config = config or make_baseline_config(
            epochs=settings.epochs, batch_size=settings.batch_size
        )
        self.loss, self.task = loss, task or Task()
        self._inputs: ClipWindows | None = None

    def extract_inputs(self, experiment: Experiment) -> ClipWindows:
        """Return the network's input for every clip of `experiment`."""
        if isinstance(self.features, str):
            return experiment.extract_features(self.features)
        return _convert_to_windows(self.features(experiment), len(experiment.corpus_clips))

    def compute_waveform_inputs(self, waveforms: Sequence[Waveform]) -> ClipWindows:
        """Return the network's input for 16 kHz `waveforms`, if `features` is a name."""
        return self.experiment.compute_waveform_features(str(self.features), waveforms)

    def locate_inputs(self, clips: pd.DataFrame) -> tuple[ClipWindows, NDArray[np.int64]]:
        """Return inputs that cover `clips`, and their rows in them."""
        experiment, rows = self.experiment.locate_clips(clips)
        if experiment is not self.experiment:
            return self.extract_inputs(experiment), rows
        if self._inputs is None:
            self._inputs = self.extract_inputs(experiment)
        return self._inputs, rows

    def make_loss(self, *, has_soft_labels: bool) -> Loss:
        """Return the loss on all of the network's outputs."""
        if self.loss is None:
            return self.task.loss
        return losses.prepare_loss(
            self.loss, num_classes=len(self.emotions), has_soft_labels=has_soft_labels,
            device=self.experiment.device,
        )  # fmt: skip

    def precompute(self, folds: Sequence[Fold]) -> None:
        self.locate_inputs(folds[0].training)

    def check_arguments(self, fold: Fold) -> None:
        self._prepare_training(fold)

    def fit(self, fold: Fold) -> Self:
        network, training_set, loss, seed = self._prepare_training(fold)
        validation_set = Dataset(
            *self.locate_inputs(fold.validation), encode_labels(fold.validation, fold.emotions)
        )
        result = training.fit_network(
            network, training_set, validation_set,
            loss=loss, config=self.config, seed=seed, device=self.experiment.device,
        )  # fmt: skip
        self.network, self.history = result.network, result.history.assign(fold=fold.number)
        return self

    def _prepare_training(self, fold: Fold) -> tuple[Classifier, Dataset, Loss, int]:
        """Return the initial network, the training set, the loss and the seed of `fold`."""
        self.emotions, labelled = fold.emotions, fold.training.dropna(subset="emotion")
        if self.task.make_targets:
            targets = self.task.make_targets(labelled, fold.emotions)
        else:
            targets = encode_targets(labelled, fold.emotions, self.experiment.settings.targets)
        loss = self.make_loss(has_soft_labels=targets.ndim == 2 or self.config.augment is not None)
        training_set = Dataset(*self.locate_inputs(labelled), targets)
        window = training_set.inputs[0][0]
        self._bands = len(window)
        seed = training.derive_seed(self.seed, _SEED_NAMESPACE, fold.number)
        with seed_rng(seed, torch.device("cpu")):
            network = self._create_classifier()
            if isinstance(network, ModuleClassifier):
                _check_output_shape(
                    network, window, network.num_classes + self.auxiliary_output_count
                )
        return network, training_set, loss, seed

    def compute_outputs(self, clips: pd.DataFrame) -> Outputs:
        inputs, rows = self.locate_inputs(clips)
        outputs = training.compute_outputs(
            self.network, inputs, rows, device=self.experiment.device
        )
        # Any other extra outputs, such as a centre loss's distances, are not an auxiliary task's.
        return replace(outputs, auxiliary=outputs.auxiliary[:, : self.auxiliary_output_count])

    def predict_proba(self, clips: pd.DataFrame) -> NDArray[np.floating]:
        return self.compute_outputs(clips).probabilities

    def predict_waveform_proba(self, waveforms: Sequence[Waveform]) -> NDArray[np.floating]:
        if not len(waveforms):
            return np.empty((0, len(self.emotions)), np.float32)
        if callable(self.features):  # It takes an experiment, whose clips are files.
            return super().predict_waveform_proba(waveforms)
        inputs, rows = self.compute_waveform_inputs(waveforms), np.arange(len(waveforms))
        return training.compute_outputs(
            self.network, inputs, rows, device=self.experiment.device, use_cache=False
        ).probabilities

    def get_state(self) -> State:
        return {"bands": self._bands}, self.network.state_dict()

    def set_state(self, values: dict[str, Any], tensors: Mapping[str, torch.Tensor]) -> None:
        self._bands = values["bands"]
        self.network = self._create_classifier()
        self.network.eval().load_state_dict(tensors)

    def _create_classifier(self) -> Classifier:
        num_classes = len(self.emotions)
        network = _call_factory(self.create_network, num_classes=num_classes, bands=self._bands)
        if isinstance(network, Classifier):
            return network
        if self.auxiliary_output_count:
            output_count = num_classes + self.auxiliary_output_count
            network = _call_factory(
                self.create_network, num_classes=output_count, bands=self._bands
            )
        return ModuleClassifier(network, num_classes=num_classes)


def _call_factory(create_network: Callable[..., nn.Module], **sizes: int) -> nn.Module:
    """Call `create_network` with those of `sizes` that it takes."""
    signature = inspect.signature(create_network)
    if all(item.kind is not item.VAR_KEYWORD for item in signature.parameters.values()):
        sizes = {name: size for name, size in sizes.items() if name in signature.parameters}
    try:
        signature.bind(**sizes)
    except TypeError as error:
        raise SercoreError(
            f"create_network is called with num_classes and bands only, but is {error}."
        ) from error
    if not isinstance(network := create_network(**sizes), nn.Module):
        raise SercoreError(f"create_network must return a torch.nn.Module, not {network!r}.")
    return network


@torch.no_grad()
def _check_output_shape(network: Classifier, window: NDArray[Any], output_count: int) -> None:
    """Run `network` on copies of `window`, which also initialises its lazy layers."""
    batch = torch.from_numpy(np.stack([window] * (output_count + 1))).float()
    try:
        logits = network.eval()(batch)
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise SercoreError(
            f"The network failed on a batch of shape {tuple(batch.shape)}: {error}"
        ) from error
    actual = tuple(logits.shape) if isinstance(logits, torch.Tensor) else type(logits).__name__
    if actual != (len(batch), output_count):
        raise SercoreError(
            f"The network must map a batch of shape {tuple(batch.shape)} to logits of shape "
            f"(batch, num_classes) = {len(batch), output_count}, not {actual}."
        )


def _convert_to_windows(features: ClipWindows, clip_count: int) -> list[NDArray[Any]]:
    """Validate the result of a `features` function, and give each clip a windows axis."""
    clips = [np.asarray(clip) for clip in features]
    if len(clips) != clip_count:
        raise SercoreError(
            f"features must return an array for each of the experiment's {clip_count} clips, "
            f"not {len(clips)} arrays."
        )
    for row, clip in enumerate(clips):
        if not clip.ndim or not clip.size or not np.isfinite(clip).all():
            raise SercoreError(f"features must return arrays of finite numbers; row {row} is not.")
        clip = clip.astype(np.float32) if clip.dtype == np.float64 else clip
        clips[row] = clip[np.newaxis] if clip.ndim < 3 else clip
        if clips[row].shape[1:] != clips[0].shape[1:]:
            raise SercoreError(
                f"features must return one shape for all clips, but row 0 has {clips[0].shape[1:]} "
                f"and row {row} has {clips[row].shape[1:]}. Pad or crop the frames."
            )
    return clips
