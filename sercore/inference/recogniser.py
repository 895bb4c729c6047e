"""The scikit-learn estimator: train any system on files or waveforms, save, load and predict."""

__lazy_modules__ = [
    "sercore.config",
    "sercore.corpora.columns",
    "sercore.corpora.pool",
    "sercore.corpora.splits",
    "sercore.corpora.validation",
    "sercore.inference.fitting",
    "sercore.inference.turns",
]

import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import sklearn.exceptions
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags

from sercore.audio import Waveform
from sercore.config import POOL_SETTINGS, resolve_settings
from sercore.corpora.columns import parse_speakers
from sercore.corpora.pool import POOL_SPEAKER, append_pool, read_pool
from sercore.corpora.splits import assign_random_groups
from sercore.corpora.validation import validate_clips
from sercore.encoders.presets import DEFAULT_SYSTEM
from sercore.errors import SercoreError, require_integer
from sercore.inference.fitting import Trainer
from sercore.inference.inputs import AudioInputs, Recording, parse_audio, provide_paths
from sercore.inference.labels import find_emotions, parse_labels, parse_votes, sort_labels
from sercore.inference.predictor import NO_SPEECH, ErrorHandler, Predictor, SystemFactory
from sercore.inference.turns import assign_turns
from sercore.methods.model_directory import Label, TrainedModel, save_model
from sercore.metrics import compute_unweighted_accuracy
from sercore.utils.devices import select_device

_UNKNOWN_CREDIT = "Its source and licence were not given."


class NotFittedError(SercoreError, sklearn.exceptions.NotFittedError):  # type: ignore[misc]
    """A `Recogniser` was used before `fit`."""


class Recogniser(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A speech emotion classifier with calibrated probabilities, as a scikit-learn estimator.

    Audio is one recording or several. Each is a path, a pair ``(samples, sample_rate)``, or an
    array at the call's `sample_rate`. An array is mono, or 2-D with channels on its shorter axis.

    Parameters
    ----------
    system
        ``"accurate"``, ``"fast"``, another name in the registry such as ``"mcil"``,
        comma-separated encoders, or a function ``(experiment, seed)`` that returns a `System`.
    device
        ``"auto"``, ``"cpu"``, ``"cuda"`` or ``"mps"``.
    profile
        The sizes and schedules of a network: ``"smoke"``, ``"quick"``, ``"standard"`` or
        ``"paper"``. Its limits on speakers and clips do not apply.
    targets
        ``"labels"``, or ``"votes"`` to learn the distribution of the `votes` passed to `fit`.
    seed
        The seed of a network's training.
    settings
        Overrides of the profile's `Settings`, such as ``{"epochs": 20}``.

    Attributes
    ----------
    classes_
        The sorted labels, as `fit` was given them, in the order of `predict_proba`'s columns.

    Examples
    --------
    >>> from sercore import load_corpus
    >>> clips = load_corpus("synthetic").query("clarity > 0.9")
    >>> train, test = clips[clips.speaker < "12"], clips[clips.speaker == "12"]
    >>> model = Recogniser("whisper-tiny").fit(train.path, train.emotion, speakers=train.speaker)
    >>> model.classes_.tolist()
    ['angry', 'fearful', 'happy', 'neutral', 'sad']
    >>> model.predict_proba(test.path[:2]).shape
    (2, 5)
    """

    def __init__(
        self,
        system: str | SystemFactory = DEFAULT_SYSTEM,
        *,
        device: str = "auto",
        profile: str = "standard",
        targets: str = "labels",
        seed: int = 0,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.system, self.device, self.profile = system, device, profile
        self.targets, self.seed, self.settings = targets, seed, settings

    @classmethod
    def load(
        cls, directory: str | Path, *, device: str = "auto", system: SystemFactory | None = None
    ) -> Self:
        """Load a model that `save` or ``sercore train`` wrote.

        Parameters
        ----------
        directory
            The model directory, or ``"pretrained"`` for the model in the package.
        device
            ``"auto"``, ``"cpu"``, ``"cuda"`` or ``"mps"``.
        system
            The function that constructs a system of your own, since a model stores no code.
        """
        predictor = Predictor.load(directory, device=device, factory=system)
        card, state = predictor.model.card, predictor.model.system
        settings = dict(state.settings) if state else {}
        card = {"targets": settings.pop("targets", "labels"), **card}
        recogniser = cls(
            system or (state and state.name) or ",".join(predictor.model.encoders),
            device=device,
            settings=settings if state else None,
            **{name: card[name] for name in ("profile", "targets", "seed") if name in card},
        )
        return recogniser._set_predictor(predictor)

    @property
    def model(self) -> TrainedModel:
        """The trained model: its weights, classes, preprocessing and model card."""
        return self._get_predictor().model

    def fit(
        self,
        X: AudioInputs,
        y: Iterable[object],
        *,
        speakers: Iterable[object] | None,
        unlabelled: AudioInputs | None = None,
        votes: ArrayLike | None = None,
        sample_rate: int | None = None,
        credit: str = _UNKNOWN_CREDIT,
    ) -> Self:
        """Train the system, and calibrate it on held-out speakers.

        Parameters
        ----------
        X
            The audio, with one recording per clip.
        y
            Each clip's label, a string or an integer. An empty one or None is unlabelled. Spellings
            of one emotion, such as ``"Angry"`` and ``"anger"``, merge into the most frequent. A
            class that is too rare to train on gets probability 0.
        speakers
            Each clip's speaker id, for the speaker-independent validation that tunes and calibrates
            the system. None gives speaker-dependent validation, which the model card states.
        unlabelled
            Audio or directories for a semi-supervised system. Any other system refuses it.
        votes
            Listeners' vote counts: an array ``(n_clips, n_classes)`` in the order of `classes_`, or
            a table with columns named after the labels, with or without ``votes_``. They are the
            training targets if `targets` is ``"votes"``.
        sample_rate
            The rate in Hz of the arrays that are not in a pair.
        credit
            The training data's name and licence, for the model card.
        """
        trainer, recordings, values = self._make_trainer(), parse_audio(X, sample_rate), list(y)
        speaker_ids = [None] * len(recordings) if speakers is None else list(speakers)
        if not len(recordings) == len(values) == len(speaker_ids) > 0:
            raise SercoreError(
                f"There must be one emotion and one speaker for each recording; got "
                f"{len(recordings)} recordings, {len(values)} emotions and {len(speaker_ids)} "
                "speakers."
            )
        emotions, labels = parse_labels(values)
        rows = parse_speakers(pd.Series(speaker_ids, dtype=object)).to_frame("speaker")
        rows = rows.assign(emotion=emotions, clip=[item.name for item in recordings])
        if votes is not None:
            rows = rows.join(parse_votes(votes, labels, len(rows)))
        pool = [] if unlabelled is None else parse_audio(unlabelled, sample_rate)
        with provide_paths(recordings) as paths, provide_paths(pool) as pool_paths:
            return self._fit_clips(
                trainer, _read_clips(rows.assign(path=paths)), pool_paths, credit, labels
            )

    def fit_corpus(
        self,
        clips: pd.DataFrame,
        *,
        unlabelled: AudioInputs | None = None,
        credit: str = _UNKNOWN_CREDIT,
    ) -> Self:
        """Train on a clip table as ``sercore train`` does, using its `split`, `sex` and votes.

        Parameters
        ----------
        clips
            A table from `load_corpus`. Its test split is not trained on.
        unlabelled, credit
            As in `fit`.
        """
        trainer = self._make_trainer()
        if clips.speaker.isna().all() and "random_group" not in clips:
            clips = assign_random_groups(clips)
        with provide_paths([] if unlabelled is None else parse_audio(unlabelled)) as pool_paths:
            return self._fit_clips(trainer, clips, pool_paths, credit, None)

    def save(self, directory: str | Path) -> None:
        """Write the model to `directory`, which must be new or empty."""
        save_model(self.model, Path(directory).expanduser())

    def enrol(self, neutral: AudioInputs, *, sample_rate: int | None = None) -> Self:
        """Return a copy that is adapted to one speaker. Its `save` writes the unadapted model.

        Parameters
        ----------
        neutral
            A few recordings of that speaker's neutral speech, made like those to label.
        sample_rate
            The rate in Hz of the arrays that are not in a pair.
        """
        predictor = self._get_predictor().enrol(parse_audio(neutral, sample_rate))
        return copy.copy(self)._set_predictor(predictor)

    def predict_proba(
        self, X: AudioInputs, *, sample_rate: int | None = None
    ) -> NDArray[np.float64]:
        """Return probabilities ``(n_clips, n_classes)`` of the audio `X`, ordered as `classes_`.

        They are uniform for a clip without speech, so that scorers such as log loss accept them.
        """
        table = self.label(X, timeline=False, sample_rate=sample_rate)
        probabilities = self._sort_columns(table.filter(regex="^p_").to_numpy(float))
        probabilities[np.isnan(probabilities).any(axis=1)] = 1 / len(self.classes_)
        return probabilities

    def predict(self, X: AudioInputs, *, sample_rate: int | None = None) -> NDArray[Any]:
        """Return the most probable of `classes_` for each recording of the audio `X`.

        A clip without speech gets ``"no speech"``, or with numeric labels -1 (if that is not below
        every label, the smallest label minus 1). Scorers therefore count it as an error.
        """
        labels = self._get_labels()
        values: list[Any] = [*labels.values()]
        no_speech = NO_SPEECH if isinstance(values[0], str) else min(0, *values) - 1
        predicted = self.label(X, timeline=False, sample_rate=sample_rate).predicted
        return np.array([*values, no_speech])[pd.Index([*labels]).get_indexer(predicted)]

    def score(
        self, X: AudioInputs, y: Iterable[object], *, sample_rate: int | None = None
    ) -> float:
        """Return the unweighted accuracy (UA, or balanced accuracy) on audio `X` with labels `y`.

        This is not scikit-learn's default, plain accuracy. A clip without speech is an error, and
        an unlabelled one is ignored.
        """
        expected, recordings = (
            find_emotions(list(y), self._get_labels()),
            parse_audio(X, sample_rate),
        )
        is_labelled = expected.notna().to_numpy()
        if len(expected) != len(recordings) or not is_labelled.any():
            raise SercoreError(
                f"y must have a value for each of the {len(recordings)} recordings, and a label; "
                f"got {len(expected)} values and {is_labelled.sum()} labels."
            )
        predicted = self._get_predictor().label(recordings, timeline=False).predicted
        return compute_unweighted_accuracy(expected[is_labelled], predicted[is_labelled])

    def label(
        self,
        audio: AudioInputs,
        *,
        timeline: bool | None = None,
        segments: str | Path | pd.DataFrame | None = None,
        on_error: ErrorHandler | None = None,
        sample_rate: int | None = None,
    ) -> pd.DataFrame:
        """Return the table that ``sercore predict`` prints, with canonical emotion names.

        Parameters
        ----------
        audio
            One recording or several.
        timeline
            If True, return a row per turn and pause; if False, a row per recording. None segments
            only the recordings that are longer than 15 seconds. Unless it is False, channels that
            hold different speakers get separate rows.
        segments
            The turns to label, in place of automatic segmentation: a TextGrid, an RTTM file, or a
            table with `start` and `end`, and optionally `path`, `speaker`, `channel` and `text`.
        on_error
            Called with the error for an unreadable file, which is skipped, and for a silent or
            too short recording, which is labelled ``"no speech"``. If None, the first case raises
            and the second logs a warning.
        sample_rate
            The rate in Hz of the arrays that are not in a pair.

        Returns
        -------
        pandas.DataFrame
            `path`, `predicted`, `p_<emotion>` (NaN without speech), `ambiguous` (the highest
            probability is below 2/3), `start` and `end` in seconds, and `channel` (from 1, or
            missing for the downmix). `segments` adds `speaker`, and `text` if it has any.
        """
        predictor = self._get_predictor()
        recordings = _parse_recordings(audio, sample_rate, segments, timeline)
        return predictor.label(recordings, timeline=timeline, on_error=on_error)

    def label_in_batches(
        self,
        audio: AudioInputs,
        *,
        timeline: bool | None = None,
        segments: str | Path | pd.DataFrame | None = None,
        on_error: ErrorHandler | None = None,
        sample_rate: int | None = None,
    ) -> Iterator[pd.DataFrame]:
        """Yield an empty table with `label`'s columns, and then its rows as they are computed."""
        predictor = self._get_predictor()
        recordings = _parse_recordings(audio, sample_rate, segments, timeline)
        return predictor.label_in_batches(recordings, timeline=timeline, on_error=on_error)

    def predict_waveform_proba(self, waveforms: list[Waveform]) -> NDArray[np.float64]:
        """Return probabilities in the order of `classes_` for mono 16 kHz speech, without VAD."""
        return self._sort_columns(self._get_predictor().predict_waveform_proba(waveforms))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.string = False, True
        return tags

    def _make_trainer(self) -> "Trainer":
        if not (isinstance(self.system, str) or callable(self.system)):
            raise SercoreError(
                f"system must be a name, such as {DEFAULT_SYSTEM!r}, or a function that returns "
                f"a System, not {self.system!r}."
            )
        if not isinstance(self.settings, Mapping | None):
            raise SercoreError(f"settings must be a dict or None, not {self.settings!r}.")
        overrides = {**POOL_SETTINGS, **(self.settings or {})}
        if self.targets != "labels":
            overrides["targets"] = self.targets
        # A parameter grid that is a NumPy array yields NumPy scalars.
        seed = self.seed.item() if isinstance(self.seed, np.generic) else self.seed
        require_integer("seed", seed, minimum=0)
        settings = resolve_settings(self.profile, **overrides)
        return Trainer(self.system, settings, self.profile, seed, select_device(self.device))

    def _fit_clips(
        self,
        trainer: "Trainer",
        clips: pd.DataFrame,
        pool_paths: list[str],
        credit: str,
        labels: dict[str, Label] | None,
    ) -> Self:
        if pool_paths:
            trainer.require_pool_support(clips)
            clips = append_pool(clips, read_pool(pool_paths).clips)
        model, system = trainer.fit_model(clips, credit)
        return self._set_predictor(Predictor(replace(model, labels=labels), trainer.device, system))

    def _set_predictor(self, predictor: Predictor) -> Self:
        self.predictor_ = predictor
        self.classes_ = np.array([*self._get_labels().values()])
        return self

    def _get_predictor(self) -> Predictor:
        if not hasattr(self, "predictor_"):
            raise NotFittedError("This Recogniser is not fitted. Call fit first.")
        return self.predictor_

    def _get_labels(self) -> dict[str, Label]:
        """Return the label of each emotion, in the order of `classes_`."""
        return sort_labels(self.model.labels or {name: name for name in self.model.emotions})

    def _sort_columns(self, probabilities: NDArray[np.float64]) -> NDArray[np.float64]:
        table = pd.DataFrame(probabilities, columns=self.model.emotions)
        return table.reindex(columns=[*self._get_labels()], fill_value=0).to_numpy(float, copy=True)


def _parse_recordings(
    audio: AudioInputs,
    sample_rate: int | None,
    segments: str | Path | pd.DataFrame | None,
    timeline: bool | None,
) -> list[Recording]:
    if segments is not None and timeline is not None:
        raise SercoreError(f"timeline must be None if segments is given, not {timeline!r}.")
    recordings = parse_audio(audio, sample_rate)
    return recordings if segments is None else assign_turns(recordings, segments)


def _read_clips(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the clip table of the usable `rows`, in random groups if no speaker is known."""
    validation = validate_clips(rows)
    validation.log_skipped()
    clips = validation.clips
    if clips.speaker.isna().all():
        return assign_random_groups(clips)
    is_anonymous = clips.speaker.isna() & clips.emotion.isna()
    return clips.assign(speaker=clips.speaker.mask(is_anonymous, POOL_SPEAKER))
