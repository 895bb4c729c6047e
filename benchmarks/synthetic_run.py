"""A run directory of any size with random predictions, for timing and testing the widgets."""

from pathlib import Path

import numpy as np
import pandas as pd
import scipy.special

from sercore.audio.features import make_feature_settings
from sercore.results.run import Run
from sercore.tables import encode_labels, make_predictions_table, sort_emotions


def write_run(
    directory: Path, *, clip_count: int, member_count: int = 3, first_clip_id: str = ""
) -> pd.DataFrame:
    """Write a committee's predictions for `clip_count` clips of the synthetic corpus, repeated.

    No member predicts the last emotion. Returns the clip table.
    """
    run = Run("made-up", corpus="synthetic", profile="quick", out=directory)
    rng, emotions = np.random.default_rng(0), sort_emotions(run.clips.emotion)
    clips = run.clips.iloc[np.resize(rng.permutation(len(run.clips)), clip_count)]
    names = [f"{index:06d}" for index in range(clip_count)]
    run.clips = clips = clips.reset_index(drop=True).assign(
        clip=[first_clip_id or names[0], *names[1:]]
    )
    one_hot = np.eye(len(emotions))[encode_labels(clips, emotions)]
    for member in range(member_count):
        for stage, margin in {"before": 1, "after": 2}.items():
            logits = margin * one_hot + rng.normal(size=one_hot.shape)
            probabilities = scipy.special.softmax(logits - 50 * np.eye(len(emotions))[-1], axis=1)
            run.save_predictions(
                make_predictions_table(
                    clips, probabilities, emotions, fold=clips.speaker.astype(int) % 3 + 1
                ),
                "mcil",
                member=f"member{member}",
                stage=stage,
                embeddings=logits,
                saliency=(
                    rng.normal(size=(clip_count, 8, 9)),
                    make_feature_settings("spectrogram", frames=144, trim=True),
                ),
            )
    return clips
