"""Train a final model of any system on a clip table, and measure the figures of its card."""

import copy
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from itertools import batched
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from sercore.audio.bandwidth import Passband, apply_passband
from sercore.audio.files import read_recording
from sercore.audio.speech_files import extract_speech_files
from sercore.audio.vad import trim_to_speech
from sercore.config import Settings
from sercore.corpora.classes import prepare_training_clips
from sercore.corpora.duplicates import get_recording_ids
from sercore.corpora.metadata import METADATA_PREFIX
from sercore.corpora.pool import mark_pool_rows
from sercore.corpora.rare_classes import exclude_rare_classes
from sercore.corpora.splits import (
    Fold,
    fill_unknown_speakers,
    get_group_ids,
    get_test_split,
    is_speaker_dependent,
    make_training_fold,
    require_speakers,
    select_training_clips,
)
from sercore.encoders.probe import fit_temperature
from sercore.errors import SercoreError
from sercore.evaluation import summarise_predictions
from sercore.inference.predictor import compute_log_probabilities, scale_temperature
from sercore.methods.experiment import Experiment
from sercore.methods.model_card import describe_pool
from sercore.methods.model_directory import BANDS, TrainedModel
from sercore.methods.phoneme_system import PhonemeSystem
from sercore.methods.probe_system import ProbeSystem
from sercore.methods.registry import create_system
from sercore.methods.system import System
from sercore.subgroups import summarise_groups
from sercore.tables import (
    encode_labels,
    encode_votes,
    make_predictions_table,
    select_emotion_columns,
    sort_emotions,
)

logger = logging.getLogger(__name__)

_BATCH_SIZE = 64


@dataclass(frozen=True)
class Trainer:
    """A system and its options, which trains a model for inference.

    Parameters
    ----------
    system
        A name for `get_system_spec`, or a function of the experiment and the seed.
    profile
        The name of the profile of `settings`, for the model card.
    """

    system: str | Callable[[Experiment, int], System]
    settings: Settings
    profile: str
    seed: int
    device: torch.device

    def require_pool_support(self, clips: pd.DataFrame) -> None:
        """Raise unless the system can learn from unlabelled audio."""
        self._create_system(clips).require_pool_support()

    def fit_model(self, clips: pd.DataFrame, credit: str) -> tuple[TrainedModel, System | None]:
        """Train on the rows of a clip table outside its test split.

        Returns the model, and its fitted system unless it is a probe.
        """
        system = self._create_system(clips)
        if mark_pool_rows(clips).any():
            system.require_pool_support()
        if isinstance(system, ProbeSystem) and system.is_adapted:
            raise SercoreError(
                f"{system.name} can only be evaluated: an adapted system needs each new speaker's "
                "clips."
            )
        if "split" in clips and (test_count := (clips.split == "test").sum()):
            credit += f" Not trained on the {test_count:,} clips of the test split."
        name = system.name or type(system).__name__
        card: dict[str, Any] = {"system": name, "training_data": credit}
        clips = select_training_clips(clips.reset_index(drop=True))
        is_unlabelled = prepare_training_clips(clips, self.settings.targets).emotion.isna()
        if not system.uses_pool and is_unlabelled.any():
            card["skipped_unlabelled_clips"] = int(is_unlabelled.sum())
            clips = clips[~is_unlabelled]
            logger.warning(describe_pool(card))
        clips = _exclude_unusable_clips(clips)
        card |= {"targets": self.settings.targets, "label_source": self.settings.label_source}
        card["sercore"] = version("sercore")
        # A subclass with its own `predict_proba` is not described by a linear head.
        if type(system).predict_proba is ProbeSystem.predict_proba:
            return self._fit_probe(clips, card), None
        return self._fit_system(clips, card)

    def _create_system(self, clips: pd.DataFrame, passband: Passband | None = None) -> System:
        """Return the unfitted system. There is no transcript at inference, so it gets none."""
        clips = clips.drop(columns="phonemes", errors="ignore").assign(text="")
        experiment = Experiment(clips, self.settings, "", self.device, passband)
        return create_system(self.system, experiment, self.seed)

    def _prepare_fold(self, fold: Fold) -> Fold:
        return replace(fold, training=prepare_training_clips(fold.training, self.settings.targets))

    def _fit_probe(self, clips: pd.DataFrame, card: dict[str, Any]) -> TrainedModel:
        """Fit a head for each of `BANDS`. The probe detects the speech and calibrates itself."""
        unfitted, probes, predictions = self._create_system(clips), {}, {}
        assert isinstance(unfitted, ProbeSystem)
        emotions, has_dev_set = sort_emotions(clips.emotion.dropna()), bool(get_test_split(clips))
        fold = Fold(0, emotions, clips, clips[:0], clips[:0])
        fold = self._prepare_fold(make_training_fold(clips) if has_dev_set else fold)
        labelled_ids = clips["clip"][clips.emotion.notna()]  # A tie's placeholder is not scored.
        for band in BANDS:
            probe = copy.copy(unfitted)
            probe.is_narrowband = band == "telephone"
            held_out = probe.fit(fold).predict_held_out()
            predictions[band] = held_out[held_out["clip"].isin(labelled_ids)]
            probes[band] = probe.head, probe.probe.penalty
            if band == "wide":
                card = card | _measure_system(probe, fold, predictions[band])
                if probe.pool_report and not probe.pool_report.is_used:  # As the card will state.
                    fold = replace(fold, training=fold.training.dropna(subset="emotion"))
            elif probe.pool_report:
                card["telephone_pool"] = asdict(probe.pool_report)
        card["measured_telephone"] = summarise_predictions(predictions["telephone"])
        for key, band in zip(("measured", "measured_telephone"), BANDS, strict=True):
            card[key]["penalty"] = probes[band][1]
        return TrainedModel(
            emotions=emotions,
            passband=unfitted.experiment.passband,
            card=card,
            encoders=unfitted.encoders,
            heads={band: head for band, (head, _) in probes.items()},
            neutral_logits=_average_neutral_logits(predictions, emotions),
        )

    def _fit_system(self, clips: pd.DataFrame, card: dict[str, Any]) -> tuple[TrainedModel, System]:
        """Train on audio that is preprocessed as at inference, and fit the temperature."""
        system = self._create_system(clips)
        if not system.detects_speech:
            speech = clips.assign(path=extract_speech_files(clips.path.tolist()))
            # Inference filters every clip, even if no class differs in bandwidth.
            passband = Experiment(speech, self.settings, "", self.device).passband
            system = self._create_system(speech, passband)
        fold = self._prepare_fold(make_training_fold(system.experiment.clips))
        emotions, validation = fold.emotions, fill_unknown_speakers(fold.validation)
        system.precompute([fold])
        system = system.fit(fold)
        system.emotions = emotions
        probabilities = _predict_files(system, clips.path[validation.index].tolist())
        if not np.isfinite(probabilities).all():
            raise SercoreError(f"{card['system']} diverged: its probabilities are not finite.")
        targets = np.eye(len(emotions))[encode_labels(validation, emotions)]
        if self.settings.targets == "votes":
            targets = encode_votes(validation, emotions).astype(float)
        scores = compute_log_probabilities(probabilities)
        temperature = 1 / fit_temperature(scores, targets, np.ones(len(targets)))[1]
        calibrated = scale_temperature(probabilities, temperature)
        predictions = make_predictions_table(validation, calibrated, emotions, fold=0)
        card = card | {"profile": self.profile, "seed": self.seed}
        card |= _measure_system(system, fold, predictions)
        if isinstance(system, PhonemeSystem):
            card["ignores_transcripts"] = True
        model = TrainedModel(
            emotions=emotions,
            passband=system.experiment.passband,
            card=card,
            temperature=temperature,
        )
        with suppress(NotImplementedError):  # It can predict, and `save_model` refuses it.
            model = replace(model, system=system.export_state())
        return model, system


def _average_neutral_logits(
    predictions: dict[str, pd.DataFrame], emotions: list[str]
) -> dict[str, list[float]]:
    """Return each band's mean logits of the neutral clips, or nothing if there is no such clip."""
    return {
        band: compute_log_probabilities(neutral[emotions].to_numpy()).mean(axis=0).tolist()
        for band, table in predictions.items()
        if len(neutral := select_emotion_columns(table[table.emotion == "neutral"], "p"))
    }


def _predict_files(system: System, paths: list[str]) -> NDArray[np.floating]:
    """Return uncalibrated probabilities by the same steps as inference."""
    passband = system.experiment.passband
    waveforms = (apply_passband(trim_to_speech(read_recording(path)), passband) for path in paths)
    return np.concatenate([*map(system.predict_waveform_proba, batched(waveforms, _BATCH_SIZE))])


def _exclude_unusable_clips(clips: pd.DataFrame) -> pd.DataFrame:
    """Return `clips` without rare classes, and with each recording in one group."""
    require_speakers(clips)
    # A recording listed under two speakers would leak into the fit that holds one of them out.
    ordered = clips.sort_values("emotion", key=pd.Series.isna, kind="stable")
    groups = get_group_ids(ordered)
    leaks = ordered[groups != groups.groupby(get_recording_ids(ordered)).transform("first")]
    for path in leaks.path:
        logger.warning("Skipped %s: another speaker has the same recording.", path)
    clips = exclude_rare_classes(clips.drop(leaks.index)).reset_index(drop=True)
    labelled = clips.dropna(subset="emotion")
    speaker_count, emotion_count = get_group_ids(labelled).nunique(), labelled.emotion.nunique()
    if speaker_count < 2 or emotion_count < 2:
        raise SercoreError(
            "Training needs at least two speakers and two emotions; the clips have "
            f"{speaker_count} and {emotion_count}."
        )
    return clips


def _measure_system(system: System, fold: Fold, predictions: pd.DataFrame) -> dict[str, Any]:
    """Return the card's entries on the training set, the pool and the held-out `predictions`."""
    training, validation = fold.training.dropna(subset="emotion"), fold.validation
    clips = pd.concat([training, validation])
    is_shared = is_speaker_dependent(clips) or validation.speaker.isin(training.speaker).any()
    measured_on = "held-out" if len(validation) else "cross-validation"
    entries = {
        "training": {"clips": len(training), "speakers": training.speaker.nunique()},
        "speakers_apart": not is_shared,
        "measured_on": "dev" if get_test_split(clips) else measured_on,
        "measured": summarise_predictions(predictions),
    }
    scored = clips[clips["clip"].isin(predictions["clip"])]
    if scored.filter(["sex", f"{METADATA_PREFIX}sex"]).notna().any(axis=None):
        entries["by_sex"] = summarise_groups(predictions, clips, "sex")["groups"]
    if pool_size := len(fold.training) - len(training):
        report = system.pool_report
        entries["pool"] = asdict(report) if report else {"clip_count": pool_size}
    return entries
