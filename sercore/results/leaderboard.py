"""Ranking of stored results that share a test set."""

from collections import defaultdict
from collections.abc import Iterable

import pandas as pd

from sercore.encoders.presets import ADAPTED_SUFFIX
from sercore.metrics import (
    estimate_metrics,
    estimate_vote_metrics,
    select_voted_predictions,
    tabulate_vote_intervals,
)
from sercore.results.reader import Result, StoredRun
from sercore.utils.cache import hash_values

type Entries = dict[tuple[str, str], dict[int, Result]]
"""Results by system and settings, then by seed."""


def make_leaderboard(runs: Iterable[StoredRun]) -> pd.DataFrame:
    """Rank systems by UA within each test set.

    Parameters
    ----------
    runs
        Of results with the same system, settings and seed, the first in `runs` is used.

    Returns
    -------
    pandas.DataFrame
        A row per system and settings, with scores as fractions, averaged over seeds. `test` numbers
        the test sets. `difference` is the paired UA difference from the test set's first row.
        Intervals cover speakers and seeds. Systems with per-speaker normalisation rank last.
        If the test clips have votes, `vote_clips` counts those that `metrics.VOTE_METRICS` score.
    """
    test_sets: dict[tuple[str, ...], Entries] = defaultdict(lambda: defaultdict(dict))
    for run in runs:
        for result in (result for stages in run.results.values() for result in stages.values()):
            test_clips = result.predictions[["clip", "speaker", "emotion"]].sort_values("clip")
            test_hash = hash_values(test_clips.to_csv(index=False))
            entries = test_sets[run.corpus, result.fingerprint, test_hash]
            entries[str(result), result.label].setdefault(result.seed, result)
    tables = [_rank_entries(corpus, entries) for (corpus, *_), entries in test_sets.items()]
    tables.sort(key=lambda table: (table.corpus[0], -table.clips[0]))
    numbered = pd.concat(dict(enumerate(tables, start=1)), names=["test"])
    return numbered.reset_index("test").reset_index(drop=True)


def _rank_entries(corpus: str, entries: Entries) -> pd.DataFrame:
    estimates = {
        key: estimate_metrics([results[seed].predictions for seed in sorted(results)])
        for key, results in entries.items()
    }
    ua = {key: scores["UA"] for key, scores in estimates.items()}
    ranking = sorted(
        ua, key=lambda key: (key[0].endswith(ADAPTED_SUFFIX), -ua[key].draws[:, 0].mean())
    )
    best, rows = ranking[0], []
    clip_count = len(next(iter(entries[best].values())).predictions)
    for key in ranking:
        intervals = {
            name: value.compute_interval().clip(0, 1) for name, value in estimates[key].items()
        }
        if entries[key].keys() == entries[best].keys():
            difference = (ua[key] - ua[best]).compute_interval()
        else:
            difference = ua[key].compute_unpaired_interval(ua[best])
        scores = pd.concat(intervals | {"difference": difference.clip(-1, 1)})
        rows.append(
            {"corpus": corpus, "clips": clip_count, "speakers": ua[key].speaker_count}
            | {"system": key[0], "settings": key[1], "seeds": len(entries[key])}
            | {"UA_seed_deviation": pd.Series(ua[key].draws[:, 0]).std()}
            | _flatten_intervals(scores)
            | _score_votes([*entries[key].values()])
        )
    return pd.DataFrame(rows)


def _score_votes(results: list[Result]) -> dict[str, float]:
    """Return the vote metrics of one system's seeds, or nothing if no test clip has votes."""
    clips = results[0].run.clips.reset_index()
    tables = [result.all_predictions for result in results]
    if not (clip_count := len(select_voted_predictions(tables[0], clips))):
        return {}
    intervals = tabulate_vote_intervals(estimate_vote_metrics(tables, clips))
    return {"vote_clips": clip_count} | _flatten_intervals(intervals.stack())


def _flatten_intervals(scores: pd.Series) -> dict[str, float]:
    return {"_".join(names).removesuffix("_value"): value for names, value in scores.items()}
