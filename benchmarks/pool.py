"""UA against the number of labelled clips, with and without a pool of unlabelled audio."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.clips import get_corpus_name
from sercore import load_corpus
from sercore.config import POOL_SETTINGS, Settings
from sercore.corpora import is_installed
from sercore.corpora.pool import POOL_SPEAKER
from sercore.corpora.splits import Fold, make_speaker_folds
from sercore.evaluation import cross_validate
from sercore.methods.encoder_committee import EncoderCommitteeSystem
from sercore.methods.experiment import Experiment
from sercore.methods.probe_system import ProbeSystem
from sercore.methods.system import System
from sercore.metrics import estimate_metric
from sercore.utils.devices import select_device

LABEL_COUNTS: tuple[int | None, ...] = (40, 120, 360, None)
"""None is every clip of the training and validation speakers."""
SETTINGS = Settings(committee="fast,whisper-tiny:2", **POOL_SETTINGS)
IN_DOMAIN_DRAW_COUNT, CREMA_DRAW_COUNT, CREMA_CLIP_COUNT = 3, 1, 2000


def run_benchmarks(directory: Path) -> Iterator[str]:
    logging.getLogger("sercore.methods").setLevel(logging.ERROR)  # The table counts ignored pools.
    clips = load_corpus(get_corpus_name())
    yield f"{get_corpus_name()}, with the training speakers' other clips as the pool:"
    for label_count in LABEL_COUNTS[:-1]:
        yield from compare_systems(clips, None, label_count, IN_DOMAIN_DRAW_COUNT)
    if is_installed("crema-d"):
        pool = load_corpus("crema-d").sample(CREMA_CLIP_COUNT, random_state=0)
        yield f"{get_corpus_name()}, with {len(pool):,} clips of CREMA-D as the pool:"
        for label_count in LABEL_COUNTS:
            yield from compare_systems(clips, pool, label_count, CREMA_DRAW_COUNT)


def compare_systems(
    clips: pd.DataFrame, pool: pd.DataFrame | None, label_count: int | None, draw_count: int
) -> Iterator[str]:
    """Yield each system's UA and its paired difference from the same labels alone.

    A `pool` of None is the clips whose labels are not drawn.
    """
    table = clips
    if pool is not None:
        table = pd.concat([clips, remove_labels(pool)], ignore_index=True)
    experiment = Experiment(table, SETTINGS, "", select_device())
    draws = [
        [limit_labels(fold, label_count, seed) for fold in make_speaker_folds(clips)]
        for seed in range(draw_count)
    ]
    supervised = [
        [replace(fold, training=fold.training.dropna(subset="emotion")) for fold in folds]
        for folds in draws
    ]
    if pool is not None:
        draws = [
            [
                replace(fold, training=pd.concat([fold.training, table[len(clips) :]]))
                for fold in folds
            ]
            for folds in supervised
        ]
    probe = ProbeSystem(experiment, name="fast")
    baseline = estimate_metric([cross_validate(probe, folds).predictions for folds in supervised])
    interval = format_interval(baseline.compute_interval())
    yield f"  {label_count or 'all'} labelled clips, no pool: UA {interval}"
    systems = {"self-training": probe, "MCIL": EncoderCommitteeSystem(experiment)}
    for name, system in systems.items():
        tables, is_used = evaluate_draws(system, draws)
        ua = estimate_metric(tables)
        yield (
            f"    {name}: UA {100 * ua.compute_interval().value:.1f}, "
            f"change {format_interval((ua - baseline).compute_interval())}; "
            f"pool used in {sum(is_used)} of {len(is_used)} fits"
        )


def limit_labels(fold: Fold, label_count: int | None, seed: int) -> Fold:
    """Return `fold` with a class-balanced sample of labels, and no other validation labels."""
    clips = pd.concat([fold.training, fold.validation])
    shuffled = clips.sample(frac=1, random_state=np.random.default_rng([seed, fold.number]))
    class_size = label_count // len(fold.emotions) if label_count else len(clips)
    labelled = shuffled.groupby("emotion").head(class_size)
    training = pd.concat([labelled, remove_labels(clips.drop(labelled.index))]).sort_index()
    return replace(fold, training=training, validation=clips[:0])


def remove_labels(clips: pd.DataFrame) -> pd.DataFrame:
    """Return `clips` as `--unlabelled` would read them: without emotions or speaker ids."""
    return clips[["clip", "path"]].assign(speaker=POOL_SPEAKER)


def evaluate_draws(
    system: System, draws: Sequence[list[Fold]]
) -> tuple[list[pd.DataFrame], list[bool]]:
    """Return each draw's predictions, and whether each fit used the pool."""
    tables, is_used = [], []
    for folds in draws:
        result = cross_validate(system, folds, return_systems=True)
        tables.append(result.predictions)
        is_used += [fitted.pool_report.is_used for fitted in result.systems if fitted.pool_report]
    return tables, is_used


def format_interval(interval: pd.Series) -> str:
    return "{:.1f} [{:.1f}, {:.1f}]".format(*100 * interval)
