"""Cross-validation of any system, on any folds."""

import copy
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from sercore.bootstrap import Estimate, compare_to_reference, serialise_intervals
from sercore.config import Settings, resolve_settings
from sercore.corpora.classes import prepare_training_clips, require_votes
from sercore.corpora.splits import Fold, get_test_split, make_speaker_folds
from sercore.errors import SercoreError, require_choice, require_integer
from sercore.methods.experiment import Experiment
from sercore.methods.fold_predictions import concatenate_folds
from sercore.methods.registry import create_system, get_system_spec
from sercore.methods.system import PoolReport, System
from sercore.metrics import (
    AMBIGUITY_THRESHOLD,
    METRICS,
    VOTE_METRICS,
    compute_calibration_error,
    compute_recalls,
    compute_scores,
    compute_vote_scores,
    estimate_metrics,
    estimate_vote_metrics,
    select_voted_predictions,
)
from sercore.tables import make_predictions_table, select_emotion_columns
from sercore.training import Outputs
from sercore.utils.devices import select_device
from sercore.utils.progress import track_progress

logger = logging.getLogger(__name__)

type SystemLike = str | System | Callable[[Experiment, int], System]
"""A registry name, an unfitted system, or a function of the experiment and the seed."""


@dataclass(frozen=True)
class CrossValidationResult[S: System]:
    """A system's outputs on the test clips of all folds."""

    predictions: pd.DataFrame
    """The predictions table: `clip`, `speaker`, `fold`, `emotion`, `predicted`, `p_<emotion>`."""
    embeddings: NDArray[np.float32]
    """Penultimate-layer embeddings `(n_clips, n_features)`; no columns if the system has none."""
    systems: list[S]
    """The fitted system of each fold, if `return_systems` was set."""
    tied_predictions: pd.DataFrame | None = None
    """The predictions for the folds' `ties`, if they have any."""
    pool_reports: dict[int, PoolReport] = field(default_factory=dict)
    """The fitted systems' `pool_report` by fold number."""

    @property
    def all_predictions(self) -> pd.DataFrame:
        """`predictions` followed by `tied_predictions`, which is what vote metrics score."""
        return pd.concat([self.predictions, self.tied_predictions], ignore_index=True)


def cross_validate[S: System](
    system: S, folds: Sequence[Fold] | None = None, *, return_systems: bool = False
) -> CrossValidationResult[S]:
    """Fit a copy of `system` in each fold, and predict that fold's test clips.

    Parameters
    ----------
    system
        An unfitted system, which is not modified.
    folds
        Slices of `system.experiment`'s clip table. None is `system.make_folds()`.
    return_systems
        Keep the fitted copies, which costs memory.
    """
    folds, systems = folds or system.make_folds(), []
    training_folds = [_make_training_fold(system, fold) for fold in folds]
    tied_tables, pool_reports = [], {}
    system.precompute(training_folds)

    def predict_folds() -> Iterator[tuple[Fold, Outputs]]:
        for fold, training_fold in zip(track_progress(folds, "folds"), training_folds, strict=True):
            fitted = copy.copy(system).fit(training_fold)
            if return_systems:
                systems.append(fitted)
            yield fold, fitted.compute_outputs(fold.test)
            if fold.ties is not None:
                tied_tables.append(_predict_ties(fitted, fold, fold.ties))
            if fitted.pool_report:
                pool_reports[fold.number] = fitted.pool_report

    predictions, embeddings = concatenate_folds(predict_folds())
    tied_predictions = pd.concat(tied_tables, ignore_index=True) if tied_tables else None
    return CrossValidationResult(predictions, embeddings, systems, tied_predictions, pool_reports)


def _make_training_fold(system: System, fold: Fold) -> Fold:
    """Return the part of `fold` that `system` is fitted on."""
    training = prepare_training_clips(fold.training, system.experiment.settings.targets)
    return replace(fold, training=training, test=fold.test[:0], ties=None)


def _predict_ties(system: System, fold: Fold, ties: pd.DataFrame) -> pd.DataFrame:
    # Per-speaker normalisation needs each speaker's other clips in the same call.
    probabilities = system.predict_proba(pd.concat([fold.test, ties]))[len(fold.test) :]
    return make_predictions_table(ties, probabilities, fold.emotions, fold=fold.number)


def make_evaluation_folds(system: System) -> list[Fold]:
    """Return the fold of a `split` column with all its test clips, or else `system`'s own folds."""
    clips = system.experiment.clips
    return make_speaker_folds(clips) if get_test_split(clips) else system.make_folds()


def evaluate(
    clips: pd.DataFrame,
    system: str,
    *,
    device: str | torch.device = "auto",
    folds: Sequence[Fold] | None = None,
    settings: Settings | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Return the predictions table of a named system, cross-validated on a clip table.

    Parameters
    ----------
    clips
        A clip table, as `load_corpus` returns it.
    system
        A name in `methods.registry.SYSTEMS`, or encoders joined by commas.
    device
        "auto", "cpu", "cuda" or "mps".
    folds
        None is `make_evaluation_folds`, which is speaker-independent.
    settings, seed
        None is the `standard` profile. A probe uses only the setting `targets`, and no seed.
        No setting selects or relabels `clips`: pass `label_source` to `load_corpus`.
    """
    settings = settings or resolve_settings("standard")
    experiment = Experiment(clips, settings, "", select_device(device))
    estimator = get_system_spec(system).create(experiment, seed)
    return cross_validate(estimator, folds or make_evaluation_folds(estimator)).predictions


def compare_systems(
    systems: Mapping[str, SystemLike] | Sequence[str],
    experiment: Experiment | None = None,
    *,
    reference: str | None = None,
    seeds: Sequence[int] = (0,),
    folds: Sequence[Fold] | None = None,
    metrics: Sequence[str] = tuple(METRICS),
) -> pd.DataFrame:
    """Cross-validate several systems on the same folds, and return their paired comparison.

    Parameters
    ----------
    systems
        By row name: a registry name, a function of `(experiment, seed)`, or an unfitted `System`,
        which is copied with each seed. A list holds registry names.
    experiment
        None is the experiment of the first `System` in `systems`.
    reference
        The row that the others are compared with. None is the first.
    folds
        None is `experiment.folds`, for MCIL too, since pairing requires the same test clips.
    metrics
        Names in `metrics.METRICS` or `metrics.VOTE_METRICS`.

    Returns
    -------
    table
        As `bootstrap.compare_to_reference` returns it and `formatting.format_changes` prints it.
    """
    names = [systems] if isinstance(systems, str) else systems
    entries = dict(names) if isinstance(names, Mapping) else {name: name for name in names}
    if not entries or not all(isinstance(name, str) for name in entries):
        raise SercoreError("systems must be a non-empty dict by row name, or a list of names.")
    if np.ndim(seeds) != 1 or not 0 < len(set(seeds)) == len(seeds):
        raise SercoreError(f"seeds must be a non-empty list of distinct integers, not {seeds!r}.")
    seeds, metrics = np.asarray(seeds).tolist(), np.atleast_1d(metrics).tolist()
    for seed in seeds:
        require_integer("seed", seed, minimum=0)
    reference = next(iter(entries)) if reference is None else reference
    require_choice("reference", reference, entries)
    for metric in metrics:
        require_choice("metric", metric, [*METRICS, *VOTE_METRICS])
    experiments = (entry.experiment for entry in entries.values() if isinstance(entry, System))
    experiment = next(experiments, None) if experiment is None else experiment
    if not isinstance(experiment, Experiment):
        raise SercoreError(
            "experiment is required unless systems includes a System, and must be an Experiment, "
            f"not {type(experiment).__name__}."
        )
    if vote_metrics := [metric for metric in metrics if metric in VOTE_METRICS]:
        require_votes(experiment.corpus_clips, f"The metric {vote_metrics[0]}")
    folds = folds or experiment.folds
    # Creating and checking all the systems first reports bad arguments before any training.
    estimators = {
        name: [_create_system(entry, experiment, seed) for seed in seeds]
        for name, entry in entries.items()
    }
    for estimator, *_ in estimators.values():
        estimator.check_arguments(_make_training_fold(estimator, folds[0]))
    variants: dict[str, dict[str, Estimate]] = {}
    for name in track_progress(entries, "systems"):
        results = [cross_validate(estimator, folds) for estimator in estimators.pop(name)]
        estimates = estimate_metrics([result.predictions for result in results])
        if vote_metrics:
            tables = [result.all_predictions for result in results]
            estimates |= estimate_vote_metrics(tables, experiment.corpus_clips)
        variants[name] = {metric: estimates[metric] for metric in metrics}
    return compare_to_reference(reference, variants)


def _create_system(entry: SystemLike, experiment: Experiment, seed: int) -> System:
    if not isinstance(entry, System):
        return create_system(entry, experiment, seed)
    if not entry.experiment.corpus_clips["clip"].equals(experiment.corpus_clips["clip"]):
        raise SercoreError("The systems' experiments must have the same clips, in the same order.")
    system = copy.copy(entry)
    system.seed = seed
    return system


def evaluate_systems(
    names: Iterable[str], experiment: Experiment, seeds: Sequence[int]
) -> dict[str, list[pd.DataFrame]]:
    """Return each named system's predictions for each seed, skipping any that cannot run."""
    results = {}
    for name in track_progress(names, "systems"):
        spec = get_system_spec(name)
        if missing_input := spec.find_missing_input(experiment.corpus_clips):
            logger.warning("Skipped: %s requires %s, which the corpus lacks.", name, missing_input)
        else:
            systems = (spec.create(experiment, seed) for seed in seeds)
            results[name] = [cross_validate(system).predictions for system in systems]
    return results


def summarise_predictions(predictions: pd.DataFrame) -> dict[str, Any]:
    """Return the metrics of `metrics.json` and a model card, as fractions. None is no interval."""
    scores = compute_scores(predictions)
    is_confident = select_emotion_columns(predictions, "p").max(axis=1) >= AMBIGUITY_THRESHOLD
    is_correct = predictions.emotion == predictions.predicted
    return {
        "clips": len(predictions),
        "speakers": predictions.speaker.nunique(),
        **serialise_intervals(scores),
        "recall": compute_recalls(predictions).to_dict(),
        "calibration_error": compute_calibration_error(predictions),
        "share_ambiguous": float(1 - is_confident.mean()),
        "WA_unambiguous": float(is_correct[is_confident].mean()) if is_confident.any() else None,
    }


def summarise_votes(predictions: pd.DataFrame, clips: pd.DataFrame) -> dict[str, Any] | None:
    """Return `metrics.compute_vote_scores` as JSON values, or None if no predicted clip has votes.

    `clips` counts the scored clips, and `unlabelled_clips` those of them without a label.
    """
    voted = select_voted_predictions(predictions, clips)
    if voted.empty:
        return None
    return {
        "clips": len(voted),
        "unlabelled_clips": int(voted.emotion.isna().sum()),
        **serialise_intervals(compute_vote_scores(predictions, clips)),
    }
