"""Fleiss' kappa on 2,000 speaker-level bootstrap resamples, against statsmodels."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from statsmodels.stats.inter_rater import fleiss_kappa

from benchmarks.timing import format_comparison, time_function
from sercore.agreement import compute_resampled_kappas
from sercore.bootstrap import draw_speaker_weights

type IntArray = NDArray[np.int64]


def bootstrap_with_sercore(counts: IntArray, speakers: IntArray) -> NDArray[np.float64]:
    return compute_resampled_kappas(counts, speakers, draw_speaker_weights(int(speakers.max()) + 1))


def bootstrap_with_statsmodels(counts: IntArray, speakers: IntArray) -> NDArray[np.float64]:
    weights = draw_speaker_weights(int(speakers.max()) + 1)
    return np.array([fleiss_kappa(counts.repeat(draw[speakers], axis=0)) for draw in weights])


def run_benchmarks(directory: Path) -> Iterator[str]:
    rng = np.random.default_rng(0)
    counts = rng.multinomial(5, rng.dirichlet(np.ones(8), 100_000))
    speakers = np.arange(len(counts)) // 100
    measurement, baseline = (
        time_function(
            partial(bootstrap, counts, speakers),
            warm_up=partial(bootstrap, counts[:300], speakers[:300]),
        )
        for bootstrap in (bootstrap_with_sercore, bootstrap_with_statsmodels)
    )
    np.testing.assert_allclose(measurement.result, baseline.result, atol=1e-9)
    label = "Kappa of 100,000 clips, on 2,000 resamples of their 1,000 speakers"
    yield format_comparison(
        label, measurement, "statsmodels in a loop", baseline, target=10, check="Within 1e-9."
    )
