"""Turn segmentation and accuracy on two-person conversations assembled from corpus clips."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.signal

from benchmarks.noise import make_noise
from sercore import Recogniser, load_corpus
from sercore.audio import SAMPLE_RATE, Waveform, vad
from sercore.audio.augmentation import mix_at_snr
from sercore.audio.files import read_recording
from sercore.corpora import is_installed
from sercore.inference.segmentation import find_turns
from sercore.metrics import compute_paired_difference, compute_unweighted_accuracy

EMOTIONS = ["angry", "happy", "neutral", "sad"]
CONVERSATION_COUNT, TURN_COUNT, TRAINING_CLIP_COUNT = 20, 16, 300
PAUSE_RANGE_SECONDS = 0.15, 1.0
SPEAKERS = {
    "ravdess": ("speaker <= '14'", "speaker >= '21'"),
    "crema-d": ("speaker <= '1018'", "speaker >= '1055'"),
}
"""Training and test speakers. The segmenter was tuned on 17 to 20 and 1019 to 1036."""
_FRAME_LENGTH = 320


class Conversation(NamedTuple):
    """Samples `(n_samples, 2)` with a speaker per channel, and the reference turns."""

    frames: Waveform
    turns: pd.DataFrame


def run_benchmarks(directory: Path) -> Iterator[str]:
    if not all(map(is_installed, SPEAKERS)):
        yield f"Skipped: this benchmark requires {' and '.join(SPEAKERS)}."
        return
    rng, training, tests = np.random.default_rng(0), [], {}
    for name, (is_training, is_test) in SPEAKERS.items():
        clips = load_corpus(name).query("emotion in @EMOTIONS")
        training.append(clips.query(is_training).sample(TRAINING_CLIP_COUNT, random_state=rng))
        tests[name] = clips.query(is_test)
    clips = pd.concat(training)
    model = Recogniser("fast").fit(clips.path, clips.emotion, speakers=clips.speaker)
    conversations = [
        conversation
        for clips in tests.values()
        for conversation in assemble_conversations(clips, CONVERSATION_COUNT, rng)
    ]
    yield f"fast on {len(conversations) * TURN_COUNT} turns (target: within 5 points of reference)"
    for name, snr_db in {"mono": None, "mono, pink noise at 20 dB": 20}.items():
        audio = [add_noise(frames.sum(axis=1), snr_db, rng) for frames, _ in conversations]
        yield from compare_segmentations(name, model, audio, conversations)
    audio = [simulate_microphones(frames, -12, rng) for frames, _ in conversations]
    yield from compare_segmentations("two microphones, -12 dB", model, audio, conversations)
    replies = assemble_conversations(tests["crema-d"], 10, rng, max_reply_seconds=0.6)
    yield describe_segmentation("replies of 0.6 s", replies)
    if is_installed("emodb"):
        clips = load_corpus("emodb").query("speaker >= '10'")
        yield describe_segmentation("EmoDB's sentences", assemble_conversations(clips, 10, rng))


def compare_segmentations(
    name: str, model: Recogniser, audio: list[Waveform], conversations: list[Conversation]
) -> Iterator[str]:
    """Score each turn by the row that overlaps it most, against labelling the reference turns."""
    tables: dict[str, list[pd.DataFrame]] = {"reference": [], "turns": [], "VAD alone": []}
    for samples, (_, turns) in zip(audio, conversations, strict=True):
        recording, is_mono = (samples, SAMPLE_RATE), samples.ndim == 1
        reference = turns if is_mono else turns.assign(channel=turns.index % 2 + 1)
        outputs = {
            "reference": model.label(recording, segments=reference),
            "turns": model.label(recording).query("predicted != 'no speech'"),
        }
        if is_mono:
            rows = convert_to_seconds(utterances := vad.find_utterances(samples))
            probabilities = model.predict_waveform_proba([samples[a:b] for a, b in utterances])
            outputs["VAD alone"] = rows.assign(predicted=model.classes_[probabilities.argmax(1)])
        for method, rows in outputs.items():
            matches = match_rows(turns, rows)
            predicted = np.append(rows.predicted, "no speech")[matches.row]
            tables[method].append(turns.join(matches).assign(predicted=predicted))
    predictions = {
        method: pd.concat(parts, ignore_index=True).reset_index(names="clip")
        for method, parts in tables.items()
        if parts
    }
    yield name
    for method, table in predictions.items():
        ua = compute_unweighted_accuracy(table.emotion, table.predicted)
        change = compute_paired_difference(table, predictions["reference"]).loc["UA"]
        yield (
            f"  {method}: UA {ua:.1%}, {100 * change.value:+.1f} [{100 * change.low:+.1f}, "
            f"{100 * change.high:+.1f}]; {describe_matches(table)}"
        )


def describe_segmentation(name: str, conversations: Iterator[Conversation]) -> str:
    matches = [
        match_rows(turns, convert_to_seconds(find_turns(frames.sum(axis=1))))
        for frames, turns in conversations
    ]
    return f"{name}: {describe_matches(pd.concat(matches))}"


def describe_matches(matches: pd.DataFrame) -> str:
    return f"{matches.merged.mean():.1%} merged or missed, {matches.split.mean():.1%} split"


def convert_to_seconds(segments: list[vad.Segment]) -> pd.DataFrame:
    return pd.DataFrame(segments, columns=["start", "end"]) / SAMPLE_RATE


def assemble_conversations(
    clips: pd.DataFrame, count: int, rng: np.random.Generator, max_reply_seconds: float = 60
) -> Iterator[Conversation]:
    """Yield conversations in which two random speakers alternate, with log-uniform pauses."""
    for _ in range(count):
        first, second = (
            clips[clips.speaker == speaker].sample(TURN_COUNT // 2, random_state=rng).itertuples()
            for speaker in rng.choice(clips.speaker.unique(), 2, replace=False)
        )
        blocks, rows, offset = [], [], 0
        for pair in zip(first, second, strict=True):
            for channel, clip in enumerate(pair):
                speech = trim_turn(read_recording(clip.path))
                speech = speech[: int(max_reply_seconds * SAMPLE_RATE)] if channel else speech
                pause = int(np.exp(rng.uniform(*np.log(PAUSE_RANGE_SECONDS))) * SAMPLE_RATE)
                blocks.append(np.zeros((len(speech) + pause, 2), np.float32))
                gain = rng.uniform(0.25, 0.5) / np.abs(speech).max()
                blocks[-1][: len(speech), channel] = gain * speech
                start, end = offset / SAMPLE_RATE, (offset + len(speech)) / SAMPLE_RATE
                rows.append((start, end, clip.speaker, clip.emotion))
                offset += len(blocks[-1])
        turns = pd.DataFrame(rows, columns=["start", "end", "speaker", "emotion"])
        yield Conversation(np.concatenate(blocks), turns)


def trim_turn(waveform: Waveform) -> Waveform:
    """Trim to the frames within 30 dB of the peak and, in a noisy clip, 10 dB above its floor."""
    frames = waveform[: len(waveform) // _FRAME_LENGTH * _FRAME_LENGTH].reshape(-1, _FRAME_LENGTH)
    power = frames.var(axis=1)
    noise_threshold = min(10 * np.percentile(power, 5), power.max() / 30)
    first, last = np.flatnonzero(power > max(power.max() / 1000, noise_threshold))[[0, -1]]
    return frames[first : last + 1].ravel()


def add_noise(waveform: Waveform, snr_db: float | None, rng: np.random.Generator) -> Waveform:
    """Add pink noise at `snr_db`, unless that is None."""
    if snr_db is None:
        return waveform
    return mix_at_snr(waveform, make_noise("pink", len(waveform), waveform, rng), snr_db)


def simulate_microphones(
    frames: Waveform, crosstalk_db: float, rng: np.random.Generator
) -> Waveform:
    """Add each channel to the other through a room, then noise at 30 dB SNR and unequal gains."""
    leaks = [reverberate(channel, rng) * 10 ** (crosstalk_db / 20) for channel in frames.T[::-1]]
    channels = [add_noise(own + leak, 30, rng) for own, leak in zip(frames.T, leaks, strict=True)]
    return (np.column_stack(channels) * rng.uniform(0.3, 1, 2)).astype(np.float32)


def reverberate(waveform: Waveform, rng: np.random.Generator) -> Waveform:
    """Apply a unit-energy room response: a delay up to 10 ms, RT60 0.4 s, and half of it direct."""
    times = np.arange(int(0.4 * SAMPLE_RATE)) / SAMPLE_RATE
    response = rng.normal(size=len(times)) * 1000 ** (-times / 0.4)
    response[0] = np.linalg.norm(response)
    delay = int(rng.integers(SAMPLE_RATE // 100))
    response = np.pad(response / np.linalg.norm(response), (delay, 0))
    return scipy.signal.oaconvolve(waveform, response)[: len(waveform)].astype(np.float32)


def match_rows(turns: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    """Return each turn's most overlapping row (-1 if none), and whether it is split or merged."""
    starts, ends = (turns[name].to_numpy()[:, np.newaxis] for name in ("start", "end"))
    overlaps = np.minimum(ends, rows.end.to_numpy()) - np.maximum(starts, rows.start.to_numpy())
    matches = pd.Series(np.where(overlaps.max(axis=1) > 0, overlaps.argmax(axis=1), -1))
    is_split = np.bincount(overlaps.argmax(axis=0), minlength=len(turns)) > 1
    is_merged = matches.duplicated(keep=False) | (matches < 0)
    return pd.DataFrame({"row": matches, "split": is_split, "merged": is_merged})
