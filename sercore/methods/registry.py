"""The registry of systems, by the names that `sercore evaluate --system` takes."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from sercore import losses, training
from sercore.encoders.checkpoints import PINNED_CHECKPOINTS
from sercore.encoders.presets import PRESETS, is_encoder_name, resolve_preset
from sercore.errors import SercoreError
from sercore.methods.committee_system import McilSystem, TriTrainingSystem
from sercore.methods.distillation import DistillationSystem
from sercore.methods.emoception import EmoceptionSystem
from sercore.methods.encoder_committee import EncoderCommitteeSystem
from sercore.methods.experiment import Experiment
from sercore.methods.model_directory import TrainedModel
from sercore.methods.network_system import NetworkSystem, Task
from sercore.methods.paper_sets import Paper
from sercore.methods.phoneme_system import PhonemeSystem, find_transcript_column
from sercore.methods.probe_system import ProbeSystem
from sercore.methods.system import System, make_stored_experiment
from sercore.methods.training_configs import make_baseline_config
from sercore.models import baselines
from sercore.models.member import FineTuneClassifier
from sercore.tables import encode_labels, select_emotion_columns


@dataclass(frozen=True)
class SystemSpec:
    """A registry entry: how to create a system, and what it requires."""

    paper: Paper | None
    """The paper whose protocol applies. None is a probe, which takes no profile or seed."""
    factory: Callable[[Experiment, int], System]
    """Returns the unfitted system for an experiment and a seed."""
    find_missing_input: Callable[[pd.DataFrame], str | None] = lambda clips: None
    """Describes the annotation that the system requires and a clip table lacks, if any."""
    name: str | None = None
    """Set by `get_system_spec`."""

    def create(self, experiment: Experiment, seed: int = 0) -> System:
        """Return the unfitted system, or raise if the corpus lacks an annotation that it needs."""
        if missing_input := self.find_missing_input(experiment.corpus_clips):
            raise SercoreError(f"This system requires {missing_input}, which the corpus lacks.")
        system = self.factory(experiment, seed)
        system.name = self.name or system.name
        return system


def get_system_spec(name: str) -> SystemSpec:
    """Return the entry `name` of `SYSTEMS`, or else a probe on the encoders that `name` lists."""
    if name not in SYSTEMS and not all(map(_may_name_encoder, resolve_preset(name).encoders)):
        raise SercoreError(
            f"Unknown system {name!r}. Choose from: {', '.join(SYSTEMS)}. For a linear probe, name "
            f"a directory, a Hub repository (owner/model), or: {', '.join(PINNED_CHECKPOINTS)}."
        )
    return replace(SYSTEMS.get(name) or _specify_probe(name), name=name)


def create_system(
    system: str | Callable[[Experiment, int], System], experiment: Experiment, seed: int
) -> System:
    """Return the unfitted system of a name for `get_system_spec`, or of a user's factory."""
    if isinstance(system, str):
        return get_system_spec(system).create(experiment, seed)
    created: object = system(experiment, seed) if callable(system) else system
    if not isinstance(created, System):
        raise SercoreError(f"system must return a System, not {type(created).__name__}.")
    return created


def restore_system(
    model: TrainedModel,
    device: torch.device,
    factory: Callable[[Experiment, int], System] | None = None,
) -> System:
    """Return the fitted system of `model`. None is the factory of its name in `SYSTEMS`."""
    assert model.system
    name, class_name = model.system.name, model.system.class_name
    if factory is None and str(name) in SYSTEMS:
        factory = SYSTEMS[str(name)].factory
    elif factory is None and class_name == ProbeSystem.__name__:
        factory = partial(ProbeSystem, name=",".join(model.system.values.get("encoders", [])))
    elif factory is None:
        raise SercoreError(
            f"The model's system, {name or class_name}, is not in the registry, and a model stores "
            "no code. Pass its factory, as in Recogniser.load(directory, system=factory)."
        )
    system = factory(make_stored_experiment(model, device), 0)
    system.name = name
    return system.restore_state(model)


def make_existence_targets(clips: pd.DataFrame, emotions: Sequence[str]) -> NDArray[np.float32]:
    """Return multi-hot targets `(n_clips, n_classes)`: the label, and every class with a vote."""
    votes = select_emotion_columns(clips, "votes").reindex(columns=emotions)
    is_label = np.eye(len(emotions), dtype=bool)[encode_labels(clips, emotions)]
    return ((votes.to_numpy(np.float32) > 0) | is_label).astype(np.float32)


def _may_name_encoder(name: str) -> bool:
    """Return False for a bare word that is no encoder. `find_checkpoint` checks other names."""
    return is_encoder_name(name) or Path(name).is_dir() or not re.fullmatch(r"[\w-]+", name)


def _specify_probe(name: str) -> SystemSpec:
    return SystemSpec(None, partial(ProbeSystem, name=name))


def _create_mcil(experiment: Experiment, seed: int, *, use_vote: bool = False) -> System:
    system = EncoderCommitteeSystem if experiment.settings.committee_encoders else McilSystem
    return system(experiment, seed, use_vote=use_vote)


def _specify_mcil_baseline(
    network: Callable[..., Any],
    task: Task | None = None,
    *,
    features: Any = "spectrogram",
    weight_decay: float = 0.0,
    **options: Any,
) -> SystemSpec:
    def create_instance(experiment: Experiment, seed: int) -> System:
        epochs = experiment.settings.rival_epochs
        config = make_baseline_config(epochs=epochs, batch_size=16, weight_decay=weight_decay)
        return NetworkSystem(
            experiment, seed,
            create_network=network, features=features, config=config, task=task, paper="mcil",
        )  # fmt: skip

    return SystemSpec("mcil", create_instance, **options)


def _specify_emoception_baseline(
    network: Callable[..., Any], system: type[NetworkSystem] = NetworkSystem, **options: Any
) -> SystemSpec:
    def create_instance(experiment: Experiment, seed: int) -> System:
        settings = experiment.settings
        config = make_baseline_config(epochs=settings.epochs, batch_size=settings.batch_size)
        return system(
            experiment, seed,
            create_network=network, features="mfsc", config=config, paper="emoception",
        )  # fmt: skip

    return SystemSpec("emoception", create_instance, **options)


def _specify_emoception(features: str, *, is_multitask: bool) -> SystemSpec:
    def create_instance(experiment: Experiment, seed: int) -> System:
        weight = experiment.settings.auxiliary_weight if is_multitask else None
        return EmoceptionSystem(experiment, seed, features=features, auxiliary_weight=weight)

    return SystemSpec("emoception", create_instance)


def _extract_deep_spectrum(experiment: Experiment) -> NDArray[np.float32]:
    """Return ImageNet embeddings from the committee's AlexNet, or else from its first member."""
    names = experiment.list_backbones()
    (member,) = experiment.get_members(
        ["alexnet" if "alexnet" in names else names[0]], flip_rows=[]
    )
    network = FineTuneClassifier(member.layers, num_features=member.num_features, num_classes=2)
    rows = np.arange(len(experiment.clips))
    outputs = training.compute_outputs(network, member.activations, rows, device=experiment.device)
    return outputs.embeddings


def _find_missing_votes(clips: pd.DataFrame) -> str | None:
    votes = select_emotion_columns(clips, "votes").filter(clips.emotion.dropna().unique())
    return None if votes.any(axis=None) else "each listener's vote"


def _find_missing_transcripts(clips: pd.DataFrame) -> str | None:
    return None if find_transcript_column(clips) else "a phonemes or text column"


SYSTEMS = {
    **{name: _specify_probe(name) for name in PRESETS},
    "deep-spectrum": _specify_mcil_baseline(
        baselines.LinearSvm,
        Task(losses.compute_squared_hinge),
        features=_extract_deep_spectrum,
        weight_decay=1e-3,
    ),
    "attention-pooling": _specify_mcil_baseline(baselines.AttentionPooling),
    "capsules": _specify_mcil_baseline(baselines.CapsuleGru),
    "centre-loss": _specify_mcil_baseline(
        baselines.CentreLossNetwork, Task(losses.compute_centre_loss)
    ),
    "emotion-existence": _specify_mcil_baseline(
        baselines.AttentiveLstm,
        Task(losses.compute_binary_cross_entropy, make_existence_targets),
        find_missing_input=_find_missing_votes,
    ),
    "tri-training": SystemSpec("mcil", TriTrainingSystem),
    "majority-voting": SystemSpec("mcil", partial(_create_mcil, use_vote=True)),
    "mcil": SystemSpec("mcil", _create_mcil),
    "emoception-distilled": SystemSpec("emoception", DistillationSystem),
    "recurrent": _specify_emoception_baseline(baselines.Recurrent),
    "cnn-lstm": _specify_emoception_baseline(baselines.CnnLstm),
    "phoneme-cnn": _specify_emoception_baseline(
        baselines.PhonemeCnn, PhonemeSystem, find_missing_input=_find_missing_transcripts
    ),
    **{
        f"emoception-{model}-{kind}": _specify_emoception(kind, is_multitask=model == 2)
        for model in (1, 2)
        for kind in ("mfsc", "mfcc")
    },
}
"""The built-in systems by name: the encoder presets, both papers' methods and their baselines."""
