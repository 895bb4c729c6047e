"""Labelling of recordings with a trained model. It imports no training code for a probe."""

__lazy_modules__ = ["sercore.methods.registry"]

import copy
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import batched, compress, groupby, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
import pandas as pd
import scipy.special
import torch
from numpy.typing import NDArray

from sercore import audio
from sercore.audio import SAMPLE_RATE, telephone, vad
from sercore.audio.bandwidth import apply_passband
from sercore.encoders.base import Encoder
from sercore.encoders.batching import get_buffer_seconds, map_in_threads
from sercore.encoders.checkpoints import find_checkpoint
from sercore.encoders.encoding import encode_waveforms, load_encoder
from sercore.encoders.head import LinearHead
from sercore.errors import AudioError, SercoreError
from sercore.inference.channels import find_channel_turns, read_channel
from sercore.inference.inputs import Recording, Turn
from sercore.inference.segmentation import find_turns
from sercore.methods.model_directory import TrainedModel, load_model
from sercore.methods.registry import restore_system
from sercore.metrics import AMBIGUITY_THRESHOLD
from sercore.utils.devices import select_device
from sercore.utils.progress import track_progress

if TYPE_CHECKING:
    from sercore.methods.experiment import Experiment
    from sercore.methods.system import System

logger = logging.getLogger(__name__)

NO_SPEECH = "no speech"
TIMELINE_SECONDS = 15
_TYPICAL_SEGMENT_SECONDS = 2.5
_MAX_CONCURRENT_BYTES = 8 * 2**20
"""Bounds the total size of the files that are decoded together, and hence the memory."""
_MIN_PROBABILITY = 1e-30
_ENROLMENT_SHRINKAGE = 0.5
"""Scales both the neutral reference and the offset.

Classes are closer together outside the training corpus, so moving a speaker's neutral clips all the
way to the reference would make their other clips neutral too.
"""
_FULL_ENROLMENT_COUNT = 3
"""Fewer utterances than this give a proportionally smaller offset."""

type ErrorHandler = Callable[[SercoreError], object]
"""A function that is called with the error of each unusable recording."""
type SystemFactory = Callable[["Experiment", int], "System"]
"""A function of the experiment and the seed that returns an unfitted system."""
type _SpeechExtractor = Callable[[audio.Waveform], audio.Waveform | None]


class _Segment(NamedTuple):
    """A row of the output. `speech` is None if `turn` has no speech."""

    path: str
    turn: Turn
    speech: audio.Waveform | None


class _SegmentedFile(NamedTuple):
    """A file's segments, which are empty if it is unreadable, and the error to report."""

    segments: Iterable[_Segment]
    error: SercoreError | None = None


class Predictor:
    """A trained model on a device, with its preprocessing, segmentation and calibration.

    Parameters
    ----------
    system
        The fitted system, unless `model` is a probe.
    """

    def __init__(
        self, model: TrainedModel, device: torch.device, system: "System | None" = None
    ) -> None:
        self.model, self.device, self.system = model, device, system
        self.speaker_offset: NDArray[np.float64] | None = None
        """What `enrol` subtracts from the logits."""
        self._encoders: dict[str, Encoder] = {}

    def __getstate__(self) -> dict[str, object]:
        """Omit the loaded encoders, which cannot be pickled and are loaded again on demand."""
        return self.__dict__ | {"_encoders": {}}

    @classmethod
    def load(
        cls, directory: str | Path, *, device: str = "auto", factory: SystemFactory | None = None
    ) -> Self:
        """Load a model directory. `factory` constructs a system that is not in the registry."""
        model, compute_device = load_model(Path(directory).expanduser()), select_device(device)
        system = restore_system(model, compute_device, factory) if model.system else None
        return cls(model, compute_device, system)

    def enrol(self, recordings: Sequence[Recording]) -> Self:
        """Return a copy for the single speaker whose neutral speech `recordings` hold.

        The offset is the difference between the mean logits of its utterances and those of the
        training corpus's neutral clips. Both it and the latter are shrunk.
        """
        if not self.model.neutral_logits:
            raise SercoreError(
                "Speaker enrolment requires a linear probe with a neutral class, in model format 4 "
                "or later. Train an older probe again."
            )
        segment_file = partial(_segment_file, None, self._extract_speech)
        segments = _require_one_speaker(_iterate_segments(recordings, segment_file, None, 1))
        speech = [segment.speech for segment in segments if segment.speech is not None]
        if not speech:
            raise SercoreError(f"None of the {len(recordings)} neutral recording(s) has speech.")
        # Without its moments and with this bias, a head's logits are the offset of a clip.
        heads = {}
        for band, head in self.model.heads.items():
            reference = _ENROLMENT_SHRINKAGE * np.array(self.model.neutral_logits[band])
            heads[band] = replace(head, bias=head.bias - reference, moments=None)
        enrolled = copy.copy(self)
        enrolled._encoders = self._encoders
        offsets = compute_log_probabilities(self._apply_heads(heads, speech))
        count = max(len(speech), _FULL_ENROLMENT_COUNT)
        enrolled.speaker_offset = _ENROLMENT_SHRINKAGE * offsets.sum(axis=0) / count
        return enrolled

    def label(
        self,
        recordings: Sequence[Recording],
        *,
        timeline: bool | None = None,
        on_error: ErrorHandler | None = None,
    ) -> pd.DataFrame:
        """Return the table that `Recogniser.label` describes."""
        batches = list(self.label_in_batches(recordings, timeline=timeline, on_error=on_error))
        return pd.concat(batches[1:] or batches, ignore_index=True)

    def label_in_batches(
        self,
        recordings: Sequence[Recording],
        *,
        timeline: bool | None = None,
        on_error: ErrorHandler | None = None,
    ) -> Iterator[pd.DataFrame]:
        """Yield an empty table with `label`'s columns, and then its rows as they are computed."""
        emotions = self.model.emotions
        probability_columns = [f"p_{emotion}" for emotion in emotions]
        columns = ["path", "predicted", *probability_columns, "ambiguous", "start", "end"]
        columns += ["channel", "speaker", "text"]
        given_turns = [turn for recording in recordings for turn in recording.turns or ()]
        has_text = any(turn.text for turn in given_turns)
        unused_columns = ["speaker"] * (not given_turns) + ["text"] * (not has_text)
        yield pd.DataFrame(columns=columns).drop(columns=unused_columns)
        batch_size = round(get_buffer_seconds(self.device) / _TYPICAL_SEGMENT_SECONDS)
        segment_file = partial(_segment_file, timeline, self._extract_speech)
        all_segments = _iterate_segments(recordings, segment_file, on_error, batch_size)
        if self.speaker_offset is not None:
            all_segments = _require_one_speaker(all_segments)
        for segments in batched(all_segments, batch_size):
            speech = [segment.speech for segment in segments if segment.speech is not None]
            probabilities = np.full((len(segments), len(emotions)), np.nan)
            has_speech = [segment.speech is not None for segment in segments]
            probabilities[has_speech] = self.predict_waveform_proba(speech)
            rows = [
                [
                    segment.path,
                    NO_SPEECH if segment.speech is None else emotions[row.argmax()],
                    *row,
                    row.max() < AMBIGUITY_THRESHOLD,
                    float(segment.turn.start),
                    segment.turn.end,
                    None if segment.turn.channel is None else segment.turn.channel + 1,
                    segment.turn.speaker or None,
                    segment.turn.text or None,
                ]
                for segment, row in zip(segments, probabilities, strict=True)
            ]
            dtypes = {"channel": "Int64", "speaker": "str", "text": "str"}
            yield pd.DataFrame(rows, columns=columns).astype(dtypes).drop(columns=unused_columns)

    def predict_waveform_proba(self, waveforms: list[audio.Waveform]) -> NDArray[np.float64]:
        """Return probabilities ``(n_waveforms, n_emotions)`` for 16 kHz speech, without VAD."""
        if self.system is not None and waveforms:
            waveforms = [apply_passband(waveform, self.model.passband) for waveform in waveforms]
            uncalibrated = self.system.predict_waveform_proba(waveforms)
            return scale_temperature(uncalibrated, self.model.temperature)
        heads, offset = self.model.heads, self.speaker_offset
        if offset is not None:
            heads = {band: replace(head, bias=head.bias - offset) for band, head in heads.items()}
        return self._apply_heads(heads, waveforms)

    def _apply_heads(
        self, heads: dict[str, LinearHead], waveforms: list[audio.Waveform]
    ) -> NDArray[np.float64]:
        """Return each waveform's probabilities from the head for its bandwidth."""
        waveforms = [apply_passband(waveform, self.model.passband) for waveform in waveforms]
        is_narrowband = np.array([*map(telephone.is_narrowband, waveforms)], bool)
        probabilities = np.empty((len(waveforms), len(self.model.emotions)))
        if wideband := list(compress(waveforms, ~is_narrowband)):
            probabilities[~is_narrowband] = self._apply_head(heads["wide"], wideband)
        if narrowband := [*map(telephone.simulate_telephone, compress(waveforms, is_narrowband))]:
            probabilities[is_narrowband] = self._apply_head(heads["telephone"], narrowband)
        return probabilities

    def _extract_speech(self, waveform: audio.Waveform) -> audio.Waveform | None:
        """Return the detected speech, trimmed as in training unless that would include noise."""
        speech = vad.extract_speech(waveform)
        if speech is None or self.model.trained_with_vad:
            return speech
        trimmed = audio.trim_silence(waveform - waveform.mean(), sample_rate=SAMPLE_RATE)
        return waveform if len(trimmed) < len(speech) + SAMPLE_RATE else speech

    def _apply_head(self, head: LinearHead, waveforms: list[audio.Waveform]) -> NDArray[np.float64]:
        for name in self.model.encoders:
            if name not in self._encoders:
                self._encoders[name] = load_encoder(find_checkpoint(name), self.device)
        return head.compute_probabilities(
            encode_waveforms(self._encoders[name], waveforms, device=self.device)
            for name in self.model.encoders
        )


def compute_log_probabilities(probabilities: NDArray[np.floating]) -> NDArray[np.float64]:
    """Return the logarithm, which is finite even where a probability is 0."""
    return np.log(np.maximum(probabilities, _MIN_PROBABILITY, dtype=float))


def scale_temperature(
    probabilities: NDArray[np.floating], temperature: float
) -> NDArray[np.float64]:
    """Return `probabilities` ``(n_clips, n_classes)`` after temperature scaling.

    Examples
    --------
    >>> scale_temperature(np.array([[0.9, 0.1]]), 2).round(2).tolist()
    [[0.75, 0.25]]
    """
    return scipy.special.softmax(compute_log_probabilities(probabilities) / temperature, axis=1)


def _iterate_segments(
    recordings: Sequence[Recording],
    segment_file: Callable[[Recording], _SegmentedFile],
    on_error: ErrorHandler | None,
    batch_size: int,
) -> Iterator[_Segment]:
    """Yield the files' segments and report their errors in order, decoding several at a time."""
    for group in _group_files(track_progress(recordings, "files"), batch_size):
        for segments, error in map_in_threads(segment_file, group, torch.device("cpu")):
            if error is not None:
                if on_error is None and not segments:
                    raise error
                (on_error or logger.warning)(error)
            yield from segments


def _require_one_speaker(segments: Iterable[_Segment]) -> Iterator[_Segment]:
    """Yield `segments`, and raise if the speech of a file has several channels or speakers."""
    speakers: dict[str, object] = {}
    for segment in segments:
        speaker = segment.turn.speaker or segment.turn.channel
        if segment.speech is not None and speakers.setdefault(segment.path, speaker) != speaker:
            raise SercoreError(
                f"{segment.path} has several speakers, but an enrolled model is for one. Select "
                "that speaker's turns with segments."
            )
        yield segment


def _group_files(recordings: Iterable[Recording], max_count: int) -> Iterator[list[Recording]]:
    """Yield groups of up to `max_count` files. Each ends once it has `_MAX_CONCURRENT_BYTES`."""
    group, byte_count = [], 0
    for recording in recordings:
        group.append(recording)
        with suppress(OSError, ValueError):  # `read_waveform` reports it.
            samples = recording.samples
            byte_count += Path(recording.name).stat().st_size if samples is None else samples.nbytes
        if len(group) == max_count or byte_count >= _MAX_CONCURRENT_BYTES:
            yield group
            group, byte_count = [], 0
    if group:
        yield group


def _segment_file(
    timeline: bool | None, extract_speech: _SpeechExtractor, recording: Recording
) -> _SegmentedFile:
    """Decode and segment a file. Channels and given turns are cut lazily, to bound the memory."""
    path = recording.name
    try:
        if recording.turns == ():
            raise AudioError(path, "the segments have no turn for it")
        waveform = recording.read_waveform()
        if recording.turns:
            return _SegmentedFile(_cut_given_turns(recording, waveform, extract_speech))
        sample_count = len(waveform)
        whole = Turn(0, sample_count / SAMPLE_RATE)
        if reason := audio.describe_defect(waveform, sample_rate=SAMPLE_RATE):
            return _SegmentedFile([_Segment(path, whole, None)], AudioError(path, reason))
        is_timeline = whole.end > TIMELINE_SECONDS if timeline is None else timeline
        is_downmixed = timeline is not None and not timeline
        channel_turns = {} if is_downmixed else find_channel_turns(recording, sample_count)
    except SercoreError as error:
        return _SegmentedFile([], error)
    if channel_turns:
        return _SegmentedFile(_cut_channels(recording, channel_turns, sample_count, is_timeline))
    if is_timeline:
        return _SegmentedFile([*_cut_timeline(path, waveform, find_turns(waveform))])
    return _SegmentedFile([_Segment(path, whole, extract_speech(waveform))])


def _cut_timeline(
    path: str, waveform: audio.Waveform, turns: list[vad.Segment], channel: int | None = None
) -> Iterator[_Segment]:
    """Yield a segment for each of `turns`, and for each pause around them."""
    ranges = set(turns)
    for start, stop in pairwise(sorted({0, len(waveform)}.union(*ranges))):
        speech = waveform[start:stop].copy() if (start, stop) in ranges else None
        yield _Segment(path, Turn(start / SAMPLE_RATE, stop / SAMPLE_RATE, channel), speech)


def _cut_channels(
    recording: Recording,
    channel_turns: dict[int, list[vad.Segment]],
    sample_count: int,
    is_timeline: bool,
) -> Iterator[_Segment]:
    for channel, turns in channel_turns.items():
        waveform = read_channel(recording, channel, sample_count)
        if is_timeline:
            yield from _cut_timeline(recording.name, waveform, turns, channel)
        else:
            speech = np.concatenate([waveform[start:stop] for start, stop in turns])
            yield _Segment(recording.name, Turn(0, sample_count / SAMPLE_RATE, channel), speech)
        del waveform


def _cut_given_turns(
    recording: Recording, downmix: audio.Waveform, extract_speech: _SpeechExtractor
) -> Iterator[_Segment]:
    turns = sorted(recording.turns or (), key=lambda turn: (turn.channel is not None, turn.channel))
    for channel, channel_turns in groupby(turns, lambda turn: turn.channel):
        waveform = downmix if channel is None else read_channel(recording, channel, len(downmix))
        for turn in channel_turns:
            clip = waveform[round(turn.start * SAMPLE_RATE) : round(turn.end * SAMPLE_RATE)].copy()
            is_usable = not audio.describe_defect(clip, sample_rate=SAMPLE_RATE)
            yield _Segment(recording.name, turn, extract_speech(clip) if is_usable else None)
        del waveform
