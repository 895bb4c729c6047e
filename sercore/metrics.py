"""Classification and calibration metrics of a predictions table, as fractions.

UA (unweighted accuracy, also called UAR or balanced accuracy) is the mean per-class recall,
WA (weighted accuracy) is the overall accuracy, and F1 is macro-F1.
Functions that return an `Estimate` take one predictions table per training seed.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import scipy.special
from numpy.typing import ArrayLike, NDArray

from sercore.bootstrap import Estimate, draw_speaker_weights, estimate_ratio, tabulate_intervals
from sercore.errors import SercoreError
from sercore.tables import select_emotion_columns, sort_emotions

METRICS = ["UA", "WA", "F1"]
AMBIGUITY_THRESHOLD = 2 / 3
"""A prediction whose top probability is below this is flagged as ambiguous."""

VOTE_METRICS = ["multilabel_F1", "KL", "JS"]

_CALIBRATION_BIN_COUNT = 10
_VOTE_SMOOTHING = 0.05
"""EMO-SUPERB's label smoothing: the probability that a unanimous vote leaves to other classes."""
_MIN_PROBABILITY = 1e-6
"""The floor on predicted probabilities, which keeps the KL divergence finite."""
_THRESHOLD_TOLERANCE = 1e-6


def compute_unweighted_accuracy(y_true: ArrayLike, y_pred: ArrayLike) -> float:
    """Return the mean recall over the classes in `y_true`.

    It equals scikit-learn's `balanced_accuracy_score`, without its input validation, which
    is slow in a training loop and warns about predicted classes that `y_true` lacks.

    Examples
    --------
    >>> compute_unweighted_accuracy(["sad", "sad", "sad", "angry"], ["sad", "sad", "sad", "sad"])
    0.5
    """
    _, class_indices = np.unique(y_true, return_inverse=True)
    is_correct = np.asarray(y_true) == np.asarray(y_pred)
    return float(np.mean(np.bincount(class_indices, is_correct) / np.bincount(class_indices)))


def compute_confusion_matrix(predictions: pd.DataFrame, *, normalize: bool = False) -> pd.DataFrame:
    """Count clips by true (rows) and predicted (columns) emotion. Rows sum to 1 if `normalize`."""
    emotions, counts = _count_confusions_by_speaker(predictions)
    matrix = pd.DataFrame(counts.sum(axis=0), index=emotions, columns=emotions)
    matrix = matrix[matrix.sum(axis=1) > 0].rename_axis(index="emotion", columns="predicted")
    return matrix.div(matrix.sum(axis=1), axis=0) if normalize else matrix


def compute_recalls(predictions: pd.DataFrame) -> pd.Series:
    """Return the recall of each emotion."""
    matrix = compute_confusion_matrix(predictions, normalize=True)
    return pd.Series({emotion: matrix.at[emotion, emotion] for emotion in matrix.index})


def compute_scores(predictions: pd.DataFrame) -> pd.DataFrame:
    """Compute UA, WA and F1 with 95% speaker-level bootstrap intervals.

    Returns
    -------
    scores
        A row per metric, with `value`, `low` and `high`. The bounds are NaN below 3 speakers.

    Examples
    --------
    >>> table = pd.DataFrame({"speaker": [*"aabb"], "emotion": [*"xyxy"], "predicted": [*"xyxx"]})
    >>> compute_scores(table).loc["UA"].tolist()
    [0.75, nan, nan]
    """
    return tabulate_intervals(estimate_metrics([predictions])).clip(lower=0)


def compute_score_table(systems: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Return `compute_scores` of each named predictions table, indexed by system and metric."""
    scores = {name: compute_scores(predictions) for name, predictions in systems.items()}
    return pd.concat(scores, names=["system"])


def compute_paired_difference(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    """Return the scores of `first` minus those of `second`, with paired bootstrap intervals."""
    minuend, subtrahend = estimate_metrics([first]), estimate_metrics([second])
    return tabulate_intervals({name: minuend[name] - subtrahend[name] for name in METRICS})


def estimate_metrics(tables: Sequence[pd.DataFrame]) -> dict[str, Estimate]:
    """Bootstrap UA, WA and F1, and return the estimates by name."""
    draws = np.stack([resample_scores(table) for table in tables], axis=1)
    return {
        name: Estimate.from_draws(metric_draws, tables[0])
        for name, metric_draws in zip(METRICS, draws, strict=True)
    }


def estimate_metric(tables: Sequence[pd.DataFrame], metric: str = "UA") -> Estimate:
    """Bootstrap the `metric` "UA", "WA" or "F1", from one predictions table per seed."""
    return estimate_metrics(tables)[metric]


def estimate_accuracies(tables: Sequence[pd.DataFrame]) -> dict[str, Estimate]:
    """Bootstrap UA and WA, and return the estimates by name."""
    estimates = estimate_metrics(tables)
    return {name: estimates[name] for name in ("UA", "WA")}


def estimate_recalls(tables: Sequence[pd.DataFrame]) -> dict[str, Estimate]:
    """Bootstrap each emotion's recall. All `tables` have the same clips in the same order."""
    clips, is_correct = tables[0], np.array([table.predicted == table.emotion for table in tables])
    masks = {name: (clips.emotion == name).to_numpy() for name in sort_emotions(clips.emotion)}
    return {name: estimate_ratio(is_correct & mask, mask, clips) for name, mask in masks.items()}


def compute_neutral_confusion_rate(tables: Sequence[pd.DataFrame]) -> Estimate:
    """Bootstrap the rate of misclassification as neutral, averaged over non-neutral emotions."""
    draws = []
    for emotions, matrices in map(_resample_confusions, tables):
        is_neutral = np.array(emotions) == "neutral"
        rows = matrices[:, ~is_neutral]
        with np.errstate(invalid="ignore"):
            draws.append(pd.DataFrame(rows @ is_neutral / rows.sum(axis=2)).mean(axis=1))
    return Estimate.from_draws(draws, tables[0])


def estimate_distance_to_votes(tables: Sequence[pd.DataFrame], clips: pd.DataFrame) -> Estimate:
    """Bootstrap the mean total variation distance between predicted and vote distributions.

    The votes are the `votes_<emotion>` columns of `clips`. Clips without votes are skipped.
    All `tables` have the same clips in the same order.
    """
    all_votes, distances = select_emotion_columns(clips.set_index("clip"), "votes"), []
    for table in tables:
        probabilities = select_emotion_columns(table, "p")
        votes = all_votes.reindex(index=table["clip"], columns=probabilities.columns, fill_value=0)
        targets = votes.div(votes.sum(axis=1), axis=0).set_axis(table.index)
        distances.append((probabilities - targets).abs().sum(axis=1, skipna=False) / 2)
    return estimate_ratio(np.nan_to_num(distances), ~np.isnan(distances), tables[0])


def select_voted_predictions(predictions: pd.DataFrame, clips: pd.DataFrame) -> pd.DataFrame:
    """Return the rows that have a vote in `clips` for a predicted class, with the vote counts."""
    names = [f"votes_{emotion}" for emotion in select_emotion_columns(predictions, "p")]
    votes = clips.set_index("clip").reindex(index=predictions["clip"], columns=names)
    votes = votes.astype(float).fillna(0).set_axis(predictions.index)
    return predictions.assign(**votes)[votes.any(axis=1)]


def estimate_vote_metrics(
    tables: Sequence[pd.DataFrame], clips: pd.DataFrame
) -> dict[str, Estimate]:
    """Bootstrap `VOTE_METRICS`, as `compute_vote_scores` defines them."""
    voted = [select_voted_predictions(table, clips) for table in tables]
    if voted[0].empty:
        raise SercoreError("No predicted clip has a vote in a votes_<emotion> column of clips.")
    draws = np.stack([_resample_vote_scores(table) for table in voted], axis=1)
    return {
        name: Estimate.from_draws(metric_draws, voted[0])
        for name, metric_draws in zip(VOTE_METRICS, draws, strict=True)
    }


def compute_vote_scores(predictions: pd.DataFrame, clips: pd.DataFrame) -> pd.DataFrame:
    """Score predicted distributions against the listeners' votes, as EMO-SUPERB does.

    With K classes, the target is ``0.95 * share + 0.05 * (1 - share) / (K - 1)``, where `share` is
    a class's fraction of the clip's votes for those classes. Clips without such votes are skipped.

    Parameters
    ----------
    predictions
        A predictions table. Its `emotion` may be missing, as for tied votes.
    clips
        A clip table with `votes_<emotion>` columns.

    Returns
    -------
    scores
        `value`, `low` and `high` (95% speaker-level bootstrap) of `multilabel_F1`, the macro-F1
        of target and prediction thresholded above 1/K, and of the mean divergences `KL` (target
        from prediction) and `JS`, in nats.

    Examples
    --------
    >>> clips = pd.DataFrame({"clip": [*"ab"], "speaker": "s", "votes_x": [3, 0], "votes_y": 1})
    >>> predictions = clips[["clip", "speaker"]].assign(p_x=[0.725, 0.05], p_y=[0.275, 0.95])
    >>> compute_vote_scores(predictions, clips).value.round(6).to_dict()
    {'multilabel_F1': 1.0, 'KL': 0.0, 'JS': 0.0}
    """
    return tabulate_vote_intervals(estimate_vote_metrics([predictions], clips))


def tabulate_vote_intervals(estimates: Mapping[str, Estimate]) -> pd.DataFrame:
    """Return a row of `value`, `low` and `high` per vote metric, clipped to the metric's range."""
    maxima = {"multilabel_F1": 1, "KL": np.inf, "JS": np.log(2)}
    rows = {name: estimates[name].compute_interval().clip(0, maxima[name]) for name in estimates}
    return pd.DataFrame(rows).T.rename_axis("metric")


def _resample_vote_scores(table: pd.DataFrame) -> NDArray[np.float64]:
    """Return `VOTE_METRICS` for each draw, `(n_metrics, n_draws)`. Absent classes are skipped."""
    columns = select_emotion_columns(table, "p")
    votes = select_emotion_columns(table, "votes")[columns.columns].to_numpy(float)
    class_count, vote_fractions = votes.shape[1], votes / votes.sum(axis=1, keepdims=True)
    smoothing = _VOTE_SMOOTHING * (1 - vote_fractions) / (class_count - 1)
    targets = (1 - _VOTE_SMOOTHING) * vote_fractions + smoothing
    probabilities = columns.to_numpy(float).clip(min=_MIN_PROBABILITY)
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    weights = draw_speaker_weights(table.speaker.nunique())

    def resample_sums(values: NDArray[np.floating]) -> NDArray[np.float64]:
        return weights @ pd.DataFrame(values).groupby(table.speaker.to_numpy()).sum().to_numpy()

    threshold = 1 / class_count + _THRESHOLD_TOLERANCE
    actual, predicted = (1.0 * (values > threshold) for values in (targets, probabilities))
    with np.errstate(invalid="ignore"):
        f1 = 2 * resample_sums(actual * predicted) / resample_sums(actual + predicted)
    mixture = (targets + probabilities) / 2
    kl = scipy.special.rel_entr(targets, probabilities).sum(axis=1)
    js = scipy.special.rel_entr([targets, probabilities], mixture).sum(axis=2).mean(axis=0)
    kl_sums, js_sums, counts = resample_sums(np.column_stack([kl, js, np.ones(len(kl))])).T
    return np.stack([pd.DataFrame(f1).mean(axis=1), kl_sums / counts, js_sums / counts])


def stack_predictions(variants: Mapping[str, Sequence[pd.DataFrame]]) -> pd.DataFrame:
    """Join the predicted emotions of several variants, each with one table per seed.

    Returns
    -------
    table
        A column per variant, indexed by `repeat` (the seed's index), `clip`, `speaker`, `emotion`.
    """
    columns = {
        name: pd.concat(dict(enumerate(tables)), names=["repeat"])
        .set_index(["clip", "speaker", "emotion"], append=True)
        .droplevel(1)
        .predicted
        for name, tables in variants.items()
    }
    return pd.concat(columns, axis=1)


def compute_inner_class_distance(embeddings: ArrayLike, emotions: ArrayLike) -> float:
    """Return the mean distance to the class centroid over the mean distance to the global one.

    The ratio is scale-invariant: 0 if each class is a point, about 1 if the classes coincide.

    Parameters
    ----------
    embeddings : (n_clips, n_features)
    emotions : (n_clips,)

    Examples
    --------
    >>> compute_inner_class_distance([[-3], [-1], [1], [3]], ["sad", "sad", "angry", "angry"])
    0.5
    """
    points = pd.DataFrame(np.asarray(embeddings, dtype=np.float64))
    within = points - points.groupby(np.asarray(emotions)).transform("mean")
    overall = points - points.mean()
    return float(np.linalg.norm(within, axis=1).mean() / np.linalg.norm(overall, axis=1).mean())


def compute_reliability(predictions: pd.DataFrame) -> pd.DataFrame:
    """Return the mean `confidence`, `accuracy` and `clip_count` of 10 equal-width bins."""
    outcomes = _tabulate_outcomes(predictions)
    indices = np.minimum(outcomes.confidence * _CALIBRATION_BIN_COUNT, _CALIBRATION_BIN_COUNT - 1)
    bins = outcomes.groupby(indices.astype(int))
    return bins.mean().assign(clip_count=bins.size()).reset_index(drop=True)


def compute_calibration_error(predictions: pd.DataFrame) -> float:
    """Return the expected calibration error (ECE) over the bins of `compute_reliability`.

    Examples
    --------
    >>> table = pd.DataFrame({"emotion": [*"aab"], "predicted": "a", "p_a": 0.9, "p_b": 0.1})
    >>> round(compute_calibration_error(table), 3)
    0.233
    """
    bins = compute_reliability(predictions)
    return float(np.average((bins.confidence - bins.accuracy).abs(), weights=bins.clip_count))


def compute_selective_accuracy(predictions: pd.DataFrame) -> pd.DataFrame:
    """Return the `coverage` and `accuracy` at each `confidence` threshold."""
    outcomes = _tabulate_outcomes(predictions).sort_values("confidence", ascending=False)
    counts = np.arange(1, len(outcomes) + 1)
    curve = outcomes[["confidence"]].assign(
        accuracy=outcomes.accuracy.cumsum() / counts, coverage=counts / len(outcomes)
    )
    return curve.drop_duplicates("confidence", keep="last").reset_index(drop=True)


def _tabulate_outcomes(predictions: pd.DataFrame) -> pd.DataFrame:
    """Return each clip's top probability (`confidence`) and 0/1 `accuracy`."""
    confidence = select_emotion_columns(predictions, "p").max(axis=1).to_numpy()
    is_correct = predictions.emotion == predictions.predicted
    return pd.DataFrame({"confidence": confidence, "accuracy": is_correct.to_numpy(float)})


def _count_confusions_by_speaker(
    predictions: pd.DataFrame, speakers: Sequence[str] | None = None
) -> tuple[list[str], NDArray[np.int64]]:
    """Return the emotions and confusion counts `(n_speakers, n_classes, n_classes)`."""
    if predictions.empty or predictions[["speaker", "emotion", "predicted"]].isna().any(axis=None):
        raise SercoreError(
            "predictions must have at least 1 row, and no missing values in the columns "
            "speaker, emotion and predicted."
        )
    emotions = pd.Index(sort_emotions({*predictions.emotion, *predictions.predicted}))
    speakers = speakers or sorted(predictions.speaker.unique())
    speaker_indices = pd.Index(speakers).get_indexer(predictions.speaker)
    counts = np.zeros((len(speakers), len(emotions), len(emotions)), dtype=np.int64)
    cells = emotions.get_indexer(predictions.emotion), emotions.get_indexer(predictions.predicted)
    np.add.at(counts, (speaker_indices, *cells), 1)
    return list(emotions), counts


def _resample_confusions(
    predictions: pd.DataFrame, speakers: Sequence[str] | None = None
) -> tuple[list[str], NDArray[np.float64]]:
    """Return the emotions and confusion matrices `(n_draws, n_classes, n_classes)`."""
    emotions, counts = _count_confusions_by_speaker(predictions, speakers)
    weights = draw_speaker_weights(len(counts)).astype(np.float64)
    return emotions, np.tensordot(weights, counts.astype(np.float64), axes=1)


def resample_scores(
    predictions: pd.DataFrame, speakers: Sequence[str] | None = None
) -> NDArray[np.float64]:
    """Return `METRICS` for each draw, `(n_metrics, n_draws)`. Absent classes are skipped.

    `speakers` are the sorted ids to resample, by default those of `predictions`. A draw that has
    none of the speakers of `predictions` is NaN.
    """
    _, matrices = _resample_confusions(predictions, speakers)
    true_positives = matrices.diagonal(axis1=1, axis2=2)
    support, predicted_counts = matrices.sum(axis=2), matrices.sum(axis=1)
    with np.errstate(invalid="ignore"):
        ua = pd.DataFrame(true_positives / support).mean(axis=1)
        f1 = pd.DataFrame(2 * true_positives / (support + predicted_counts)).mean(axis=1)
        return np.stack([ua, true_positives.sum(axis=1) / support.sum(axis=1), f1])
