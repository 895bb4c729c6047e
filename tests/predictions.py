"""Synthetic predictions tables."""

import numpy as np
import pandas as pd

from sercore.tables import make_predictions_table

EMOTIONS = ["neutral", "happy", "sad"]
CLIPS_PER_SPEAKER = 30


def make_clips(speaker_count=12):
    indices = np.arange(speaker_count * CLIPS_PER_SPEAKER)
    clips = pd.DataFrame({"clip": indices.astype(str), "speaker": indices // CLIPS_PER_SPEAKER})
    return clips.assign(emotion=np.array(EMOTIONS)[indices % 3])


def make_predictions(accuracy, seed=0, speaker_count=12):
    """Simulate a scalar or per-speaker `accuracy`. Every error predicts the next of `EMOTIONS`."""
    clips = make_clips(speaker_count)
    clip_accuracies = np.broadcast_to(accuracy, speaker_count).repeat(CLIPS_PER_SPEAKER)
    is_correct = np.random.default_rng(seed).random(len(clips)) < clip_accuracies
    class_indices = (np.arange(len(clips)) + ~is_correct) % 3
    return make_predictions_table(clips, np.eye(3)[class_indices], EMOTIONS, fold=1)
