"""Time and memory on half-second tones, from the size of RAVDESS to that of MAS."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile

from benchmarks.timing import SERCORE, time_command, time_function
from sercore import extract_features, load_corpus
from sercore.audio import SAMPLE_RATE
from sercore.config import resolve_settings
from sercore.corpora.splits import make_speaker_folds
from sercore.evaluation import cross_validate
from sercore.methods.experiment import Experiment
from sercore.methods.network_system import NetworkSystem
from sercore.metrics import compute_scores
from sercore.models.emoception import Emoception
from sercore.tables import EMOTIONS
from sercore.training import TrainingConfig
from sercore.utils.cache import use_temporary_cache
from sercore.utils.devices import select_device

CLIP_COUNTS = 1_440, 6_000, 20_400


def write_corpus(directory: Path, clip_count: int) -> Path:
    """Write distinct noisy tones whose pitch encodes the emotion, and return the manifest."""
    rng, phase = np.random.default_rng(0), 2 * np.pi * np.arange(8000) / SAMPLE_RATE
    indices = np.arange(clip_count)
    manifest = pd.DataFrame({"emotion": np.take(EMOTIONS, indices % 4), "speaker": indices // 60})
    manifest["path"] = [f"{index // 1000}/{index}.wav" for index in indices]
    for index, path in enumerate(manifest.path):
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        pitch = 120 * 1.3 ** (index % 4 + rng.normal(0, 0.2))
        samples = 0.3 * np.sin(pitch * phase) + rng.normal(0, 0.03, len(phase))
        soundfile.write(directory / path, samples, SAMPLE_RATE)
    manifest.to_csv(directory / "tones.csv", index=False)
    return directory / "tones.csv"


def train_network(manifest: Path) -> float:
    """Read a corpus, compute its MFSC, and train and test a small Emoception for one epoch."""
    clips = load_corpus(manifest)
    features = extract_features(clips.path, bands=40, frames=25)[:, np.newaxis]
    config = TrainingConfig(
        optimiser="adadelta", learning_rate=1, final_learning_rate=0.1, epochs=1, batch_size=64
    )
    system = NetworkSystem(
        Experiment(clips, resolve_settings("quick"), "", select_device()),
        create_network=partial(Emoception, width=0.05),
        features=lambda _: features,
        config=config,
    )
    result = cross_validate(system, make_speaker_folds(clips, max_folds=1))
    return compute_scores(result.predictions).at["UA", "value"]


def run_benchmarks(directory: Path) -> Iterator[str]:
    warm_up_manifest = write_corpus(directory / "warm-up", 300)
    for clip_count in CLIP_COUNTS:
        manifest = write_corpus(corpus_directory := directory / str(clip_count), clip_count)
        with use_temporary_cache():
            trained = time_function(
                partial(train_network, manifest), warm_up=partial(train_network, warm_up_manifest)
            )
        clip_time = f"{1000 * trained.seconds / clip_count:.1f} ms per clip"
        score = f"UA {trained.result:.1%}"
        yield f"{clip_count:,} clips, MFSC and an epoch: {trained}; {clip_time}. {score}."
        with use_temporary_cache():
            options = "--system", "whisper-tiny:1", "--out", corpus_directory / "out"
            evaluated = time_command(SERCORE, "evaluate", manifest, *options)
        clip_time = f"{1000 * evaluated.seconds / clip_count:.1f} ms per clip"
        yield f"{clip_count:,} clips, sercore evaluate: {evaluated}; {clip_time}."
        shutil.rmtree(corpus_directory)
