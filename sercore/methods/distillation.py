"""Knowledge distillation from a committee of speech encoders into a narrow Emoception."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
import scipy.special
import torch
from numpy.typing import NDArray

from sercore import losses, training
from sercore.audio import Waveform
from sercore.audio.bandwidth import FULL_BAND
from sercore.audio.perturbation import write_perturbed_copies
from sercore.corpora.splits import Fold
from sercore.errors import SercoreError
from sercore.methods import student_inputs
from sercore.methods.experiment import Experiment
from sercore.methods.probe_system import ProbeSystem, log_pool_report
from sercore.methods.student_inputs import BANDS, INPUT_FRAMES, TRAINING_FRAMES
from sercore.methods.system import PoolReport, State, System
from sercore.models.optimisation import copy_for_inference
from sercore.models.temporal_emoception import TemporalEmoception
from sercore.tables import encode_labels
from sercore.training import Dataset, FitResult, Outputs, TrainingConfig
from sercore.training.datasets import WindowLoader
from sercore.training.outputs import run_inference
from sercore.utils.devices import seed_rng

_BATCH_SIZE = 32


class DistillationSystem(System):
    """A `TemporalEmoception`, trained on the soft labels of the probes in `settings.teachers`.

    The teachers are fitted on a fold's labelled training clips. They label the transfer set: those
    clips, `settings.perturbed_copies` copies of each, and the fold's unlabelled clips. With
    `settings.validate_pool`, the unlabelled clips are ignored if they lower the validation UA.

    Attributes
    ----------
    network
        The fitted student. Prediction loads no teacher.
    history
        The training loss and validation UA by `fold` and `epoch`.
    """

    network: TemporalEmoception
    history: pd.DataFrame
    uses_pool = detects_speech = True
    temperature = 2.0
    """Divides the committee's logits in training, and multiplies the student's at inference."""

    def __init__(self, experiment: Experiment, seed: int = 0) -> None:
        super().__init__(experiment, seed, paper="emoception")
        # A row for each clip and perturbed copy, under the index of the clip in the experiment.
        self._transfer_set = pd.DataFrame({"path": [], "windows": []})
        self._perturbed_rows = pd.Index([])

    def describe(self) -> dict[str, Any]:
        teachers = self._create_teachers(self.experiment)
        return {"encoders": [name for teacher in teachers for name in teacher.encoders]}

    def precompute(self, folds: Sequence[Fold]) -> None:
        clips = pd.concat(fold.training for fold in folds)
        labelled = clips.index[clips.emotion.notna()].unique().sort_values()
        if (
            labelled.isin(self._perturbed_rows).all()
            and clips.index.isin(self._transfer_set.index).all()
        ):
            return
        self._create_teachers(self.experiment)  # Rejects a bad name before any audio is processed.
        paths = self.experiment.clips.path.reset_index(drop=True)
        groups = [paths[labelled], paths[clips.index.difference(labelled)]]
        groups += [
            pd.Series(write_perturbed_copies(paths[labelled].tolist(), copy_index), labelled)
            for copy_index in range(self.experiment.settings.perturbed_copies)
        ]
        self._perturbed_rows = labelled
        self._transfer_set = pd.concat(map(_extract_training_windows, filter(len, groups)))

    def fit(self, fold: Fold) -> Self:
        self.precompute([fold])
        self.emotions, self.pool_report = fold.emotions, None
        labelled = fold.training.dropna(subset="emotion")
        transfer_set = self._transfer_set[self._transfer_set.index.isin(fold.training.index)]
        is_labelled = transfer_set.index.isin(labelled.index)
        # A clip that only another fold labels has perturbed copies, which are omitted here.
        is_selected = is_labelled | ~transfer_set.index.duplicated()
        transfer_set, is_labelled = transfer_set[is_selected], is_labelled[is_selected]
        soft_labels = self.compute_soft_labels(labelled, transfer_set.path)

        def train_student(rows: NDArray[np.int64]) -> FitResult[TemporalEmoception]:
            dataset = Dataset(
                transfer_set.windows.tolist(), rows, _balance_classes(soft_labels[rows])
            )
            return self._train_student(dataset, fold)

        labelled_rows, pool_rows = np.flatnonzero(is_labelled), np.flatnonzero(~is_labelled)
        # Repeating the labelled clips keeps a large pool to at most half of each epoch.
        repeat_count = max(1, math.ceil(len(pool_rows) / len(labelled_rows)))
        result = train_student(np.concatenate([*[labelled_rows] * repeat_count, pool_rows]))
        if len(pool_rows) and self.experiment.settings.validate_pool:
            supervised = train_student(labelled_rows)
            before, after = (run.history.validation_ua.iloc[-1] for run in (supervised, result))
            self.pool_report = PoolReport(len(pool_rows), before, after, bool(after >= before))
            log_pool_report(self.pool_report, fold)
            result = result if self.pool_report.is_used else supervised
        self.history = result.history.assign(fold=fold.number)
        self._set_network(result.network)
        return self

    def compute_soft_labels(self, labelled: pd.DataFrame, paths: pd.Series) -> NDArray[np.float32]:
        """Fit the teachers on `labelled`, and return soft labels `(n_paths, n_classes)`.

        The index of `paths` gives each file's row in the experiment, or that of its source clip.
        """
        clips = self.experiment.clips.iloc[labelled.index]
        clips = labelled.assign(path=clips.path.to_numpy()).reset_index(drop=True)
        settings, device = self.experiment.resolve_settings(), self.experiment.device
        # Their experiment holds no other clip, so they see no validation or test speaker.
        teachers = self._create_teachers(Experiment(clips, settings, "", device, FULL_BAND))
        fold = Fold(0, self.emotions, clips, clips[:0], clips[:0])
        files = pd.DataFrame({"path": paths.tolist(), "speaker": None})
        for teacher in teachers:  # A perturbed copy's distance must not flatten its soft label.
            teacher.head = replace(teacher.fit(fold).head, moments=None)
        probabilities = np.stack([teacher.predict_proba(files) for teacher in teachers])
        logits = np.log(probabilities.clip(min=np.finfo(np.float32).tiny)).mean(axis=0)
        return scipy.special.softmax(logits / self.temperature, axis=1).astype(np.float32)

    def compute_outputs(self, clips: pd.DataFrame) -> Outputs:
        return self._run_network(self._extract_inputs(clips))

    def predict_proba(self, clips: pd.DataFrame) -> NDArray[np.floating]:
        return self.compute_outputs(clips).probabilities

    def predict_waveform_proba(self, waveforms: Sequence[Waveform]) -> NDArray[np.floating]:
        if not len(waveforms):
            return np.empty((0, len(self.emotions)), np.float32)
        inputs = [student_inputs.compute_windows(speech, INPUT_FRAMES) for speech in waveforms]
        return self._run_network(inputs).probabilities

    def get_state(self) -> State:
        return {}, self.network.state_dict()

    def set_state(self, values: dict[str, Any], tensors: Mapping[str, torch.Tensor]) -> None:
        network = TemporalEmoception(num_classes=len(self.emotions), bands=BANDS)
        network.eval().load_state_dict(tensors)
        self._set_network(network)

    def _create_teachers(self, experiment: Experiment) -> list[ProbeSystem]:
        names = experiment.settings.teachers.split(",")
        teachers = [ProbeSystem(experiment, name=name.strip()) for name in names]
        if adapted := [teacher.name for teacher in teachers if teacher.is_adapted]:
            raise SercoreError(f"teachers must not include an adapted system, got {adapted}.")
        return teachers

    def _train_student(self, dataset: Dataset, fold: Fold) -> FitResult[TemporalEmoception]:
        step_count = self.experiment.settings.student_steps
        config = TrainingConfig(
            optimiser="adamw", schedule="one-cycle", learning_rate=4e-3, weight_decay=0.05,
            epochs=max(1, round(step_count / math.ceil(len(dataset.rows) / _BATCH_SIZE))),
            batch_size=_BATCH_SIZE, augment=student_inputs.augment_windows,
        )  # fmt: skip
        validation = Dataset(
            self._extract_inputs(fold.validation),
            np.arange(len(fold.validation)),
            encode_labels(fold.validation, fold.emotions),
        )
        seed = training.derive_seed(self.seed, "distillation", fold.number)
        with seed_rng(seed, torch.device("cpu")):
            network = TemporalEmoception(num_classes=len(fold.emotions), bands=BANDS)
        return training.fit_network(
            network, dataset, validation, loss=losses.compute_cross_entropy, config=config,
            seed=seed, device=self.experiment.device,
        )  # fmt: skip

    def _extract_inputs(self, clips: pd.DataFrame) -> list[NDArray[np.float32]]:
        experiment, rows = self.experiment.locate_clips(clips)
        paths = experiment.clips.path.iloc[rows].tolist()
        return student_inputs.extract_windows(paths, INPUT_FRAMES) if paths else []

    def _set_network(self, network: TemporalEmoception) -> None:
        # Making the inference copy takes longer than running it on a batch.
        self.network, self._replica = network, copy_for_inference(network, self.experiment.device)

    def _run_network(self, inputs: list[NDArray[np.float32]]) -> Outputs:
        loader = WindowLoader(inputs, np.arange(len(inputs)), self.experiment.device)
        logits, embeddings = (values.cpu() for values in run_inference(self._replica, loader))
        probabilities = (self.temperature * logits).softmax(dim=1).numpy()
        return Outputs(probabilities, probabilities[:, :0], embeddings.numpy())


def _extract_training_windows(paths: pd.Series) -> pd.DataFrame:
    windows = student_inputs.extract_windows(paths.tolist(), TRAINING_FRAMES)
    return pd.DataFrame({"path": paths, "windows": pd.Series(windows, paths.index, dtype=object)})


def _balance_classes(soft_labels: NDArray[np.float32]) -> NDArray[np.float32]:
    """Weight each row by the expected inverse frequency of its class. The mean weight is 1."""
    class_weights = 1 / (soft_labels.shape[1] * soft_labels.mean(axis=0))
    return soft_labels * (soft_labels @ class_weights)[:, np.newaxis]
