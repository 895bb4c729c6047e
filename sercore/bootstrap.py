"""The speaker-level bootstrap: confidence intervals and paired differences of any statistic.

A statistic is evaluated once per row of `draw_speaker_weights` and wrapped in an `Estimate`.
The weights are deterministic, so estimates on the same clips are paired.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import scipy.special
from numpy.typing import ArrayLike, NDArray

from sercore.errors import SercoreError
from sercore.utils.cache import hash_values

RESAMPLE_COUNT = 2000
MIN_SPEAKER_COUNT = 3
"""With fewer speakers, the bounds of an interval are NaN."""

_UPPER_QUANTILE = 0.975


def draw_speaker_weights(speaker_count: int) -> NDArray[np.int64]:
    """Draw each speaker's multiplicity in each bootstrap resample.

    Returns
    -------
    weights : (1 + RESAMPLE_COUNT, speaker_count)
        Row 0 is all ones: the original sample. Columns follow the sorted speaker ids.
    """
    probabilities = np.full(speaker_count, 1 / speaker_count)
    weights = np.random.default_rng(0).multinomial(speaker_count, probabilities, RESAMPLE_COUNT)
    return np.vstack([np.ones(speaker_count, dtype=np.int64), weights])


def compute_critical_value(speaker_count: int) -> float:
    """Return the half-width of a 95% interval, in bootstrap standard deviations.

    It is Student's t quantile with Bessel's correction, since the normal quantile undercovers
    with few speakers. It is NaN below `MIN_SPEAKER_COUNT`.

    Examples
    --------
    >>> round(compute_critical_value(24), 2)
    2.11
    """
    if speaker_count < MIN_SPEAKER_COUNT:
        return np.nan
    quantile = scipy.special.stdtrit(speaker_count - 1, _UPPER_QUANTILE)
    return float(quantile * np.sqrt(speaker_count / (speaker_count - 1)))


@dataclass(frozen=True)
class Estimate:
    """The bootstrap distribution of a statistic, for one or more training seeds.

    Subtracting two estimates gives their difference, paired by seed and by resample.

    Attributes
    ----------
    draws : (n_seeds, 1 + RESAMPLE_COUNT)
        The statistic under each row of `draw_speaker_weights`.
    speaker_count
        The number of speakers.
    clips_hash
        An order-independent hash of the clip ids, speakers and labels.
    """

    draws: NDArray[np.float64]
    speaker_count: int
    clips_hash: str

    @classmethod
    def from_draws(cls, draws: ArrayLike, clips: pd.DataFrame) -> Self:
        """Create an estimate from the `draws` of a statistic of the table `clips`."""
        keys = clips.filter(["clip", "speaker", "emotion"])
        row_hashes = np.unique(pd.util.hash_pandas_object(keys, index=False))
        return cls(np.asarray(draws), clips.speaker.nunique(), hash_values(row_hashes))

    def __sub__(self, reference: Self) -> Self:
        self._require_same_clips(reference)
        if self.draws.shape != reference.draws.shape:
            raise SercoreError(
                "A paired difference requires equal seed counts, "
                f"not {len(self.draws)} and {len(reference.draws)}."
            )
        return replace(self, draws=self.draws - reference.draws)

    def compute_interval(self) -> pd.Series:
        """Return the mean over seeds (`value`) and its 95% interval (`low`, `high`).

        The interval covers the variance between speakers and between seeds.
        """
        return _compute_interval(self.draws.mean(axis=0), self.speaker_count, [self.draws[:, 0]])

    def compute_unpaired_interval(self, reference: Self) -> pd.Series:
        """Return the interval of the difference from `reference`, which has different seeds.

        Resamples are still paired. Each side contributes its variance between seeds.
        """
        self._require_same_clips(reference)
        draws = self.draws.mean(axis=0) - reference.draws.mean(axis=0)
        return _compute_interval(
            draws, self.speaker_count, [self.draws[:, 0], reference.draws[:, 0]]
        )

    def _require_same_clips(self, reference: Self) -> None:
        if self.clips_hash != reference.clips_hash:
            raise SercoreError("A paired difference requires predictions of the same clips.")


def _compute_interval(
    draws: NDArray[np.float64], speaker_count: int, seed_samples: Sequence[NDArray[np.float64]]
) -> pd.Series:
    """Return `draws[0]` with a t interval from the resamples `draws[1:]` and the per-seed values.

    Variance components are summed, with Welch–Satterthwaite degrees of freedom.
    """
    resamples = pd.Series(draws[1:])
    margin = compute_critical_value(speaker_count) * resamples.std()
    seed_components = [
        (sample.var(ddof=1) / len(sample), len(sample) - 1)
        for sample in seed_samples
        if len(sample) > 1
    ]
    if seed_components and speaker_count >= MIN_SPEAKER_COUNT:
        speaker_variance = resamples.var() * speaker_count / (speaker_count - 1)
        components = [(speaker_variance, speaker_count - 1), *seed_components]
        total_variance = sum(variance for variance, _ in components)
        if total_variance > 0:
            total_dof = 1 / sum((value / total_variance) ** 2 / dof for value, dof in components)
            margin = scipy.special.stdtrit(total_dof, _UPPER_QUANTILE) * np.sqrt(total_variance)
    return pd.Series({"value": draws[0], "low": draws[0] - margin, "high": draws[0] + margin})


def estimate_ratio(numerators: ArrayLike, denominators: ArrayLike, clips: pd.DataFrame) -> Estimate:
    """Bootstrap a ratio of sums over the rows of `clips`, such as a mean or a recall.

    Parameters
    ----------
    numerators, denominators : (n_seeds, n_clips)
        They are broadcast together. A resample whose denominators sum to 0 is NaN.

    Examples
    --------
    >>> clips = pd.DataFrame({"speaker": [*"aab"]})
    >>> estimate_ratio([[1, 2, 6]], 1, clips).compute_interval().tolist()
    [3.0, nan, nan]
    """
    speaker_indices, speakers = pd.factorize(clips.speaker, sort=True)
    terms = np.array(np.broadcast_arrays(numerators, denominators), dtype=np.float64)
    totals = np.apply_along_axis(lambda row: np.bincount(speaker_indices, row), 2, terms)
    sums, counts = totals @ draw_speaker_weights(len(speakers)).T
    return Estimate.from_draws(sums / np.where(counts, counts, np.nan), clips)


def tabulate_intervals(estimates: Mapping[str, Estimate]) -> pd.DataFrame:
    """Return a row of `value`, `low` and `high` per estimate, clipped to [-1, 1]."""
    intervals = {name: estimate.compute_interval() for name, estimate in estimates.items()}
    return pd.DataFrame(intervals).T.rename_axis("metric").clip(-1, 1)


def serialise_intervals(intervals: pd.DataFrame) -> dict[str, dict[str, float | None]]:
    """Return a table of `value`, `low` and `high` as JSON objects by row, with None for NaN."""
    return intervals.astype(object).where(intervals.notna(), None).to_dict("index")


def compare_to_reference(
    reference: str, variants: Mapping[str, Mapping[str, Estimate]]
) -> pd.DataFrame:
    """Tabulate each variant's estimates and their paired differences from a reference variant.

    Parameters
    ----------
    reference
        A key of `variants`.
    variants
        Estimates by variant name, then by measure name.

    Returns
    -------
    table
        Indexed by (`variant`, `measure`). The column groups `level` (the estimate) and `change`
        (the paired difference) each have `value`, `low` and `high`.
    """
    rows = {
        (variant, measure): pd.concat(
            {
                "level": estimate.compute_interval(),
                "change": (estimate - variants[reference][measure]).compute_interval(),
            }
        )
        for variant, estimates in variants.items()
        for measure, estimate in estimates.items()
    }
    return pd.concat(rows, axis=1, names=["variant", "measure"]).T
