"""Profiles: named sets of the notebooks' parameters, from a smoke test to the papers' sizes."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from sercore.encoders.presets import DEFAULT_SYSTEM, is_encoder_name, resolve_preset
from sercore.errors import SercoreError, require_choice, require_integer
from sercore.models.backbones import BACKBONES, DEPTHS, list_member_names, resolve_committee

STUDIES = (
    "controls", "votes", "rounds", "data", "flip", "sizes", "listeners", "rivals",  # Notebook 04
    "weights", "blocks", "imbalance", "sharing", "earlier", "cost",  # Notebook 05
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Every parameter that a profile sets. The defaults are the `paper` profile."""

    speakers: int | None = None
    """Maximum number of speakers."""
    clips_each: int | None = None
    """Maximum number of clips per speaker and emotion."""
    trim: bool = False
    """Trim leading and trailing silence."""
    paper_sets: bool = True
    """On IEMOCAP, FAU-AIBO and MAS, use each paper's classes and set sizes."""
    label_source: str = "corpus"
    """Classes come from the "corpus", such as the acted emotion, or the votes' "plurality".

    Commands and notebooks apply it as they read a corpus. It does not relabel a clip table.
    """
    targets: str = "labels"
    """Train on the class "labels", or on the distribution of the listeners' "votes"."""

    # MCIL
    mcil_folds: int | None = None
    """Maximum number of folds."""
    committee: str | list[str] = "paper-5"
    """A preset, or the names of either image backbones or speech encoders."""
    depth: str = "whole"
    """"whole" fine-tunes the full backbone's top; "middle" truncates it and fine-tunes one block.

    With that block frozen, "adapter" trains a residual adapter and the head, and "head" the head.
    """
    spectrogram_frames: int | None = None
    """Window length in frames. None derives it from the clip durations."""
    learning_rate: float = 1e-4
    """Initial learning rate of stage 1."""
    interaction_learning_rate: float = 1e-4
    """Initial learning rate of stage 3."""
    learning_rate_decay: float = 1e-4
    """Ratio of a stage's final learning rate to its initial one."""
    precise_epochs: int = 50
    """Epochs of stage 1, on D1's labels."""
    interaction_epochs: int = 50
    """Maximum epochs of stage 3, on D2's pseudo-labels."""
    validate_pool: bool = False
    """Skip stage 3's result if it lowers the validation UA. The paper has no such check."""
    self_training: bool = False
    """Let a linear probe learn from the unlabelled training clips too."""

    # Emoception
    emoception_folds: int | None = None
    """Maximum number of folds."""
    width: float = 1.0
    """Number of channels, as a fraction of the paper's."""
    bands: int = 128
    """Number of mel bands or cepstral coefficients."""
    hop: int = 512
    """Hop length in samples."""
    frames: int | None = 256
    """Window length in frames. None derives it from the clip durations."""
    crop: bool = True
    """Keep only the first window of each clip, as the paper does."""
    epochs: int = 60
    """Epochs for Emoception and its baselines."""
    batch_size: int = 32
    """Clips per training step."""
    final_adadelta_rate: float = 1.0
    """Adadelta's learning rate at the last step. It starts at 1."""
    auxiliary_weight: float = 0.5
    """Weight of model 2's auxiliary loss."""

    # Ablations and baselines
    studies: str = "all"
    """Which of `STUDIES` to run, joined by commas; or "all", or "none"."""
    study_depth: str = "whole"
    """The `depth` of members in notebooks 02 and 04, which run many trainings."""
    undersample_majority: bool = True
    """In notebooks 02 to 04, undersample a class that is over twice the size of the next."""
    cheap_repeats: int = 3
    """Number of seeds for MCIL's controls, sizes and listeners, and for Emoception's imbalance."""
    repeats: int = 3
    """Number of seeds for the remaining ablations and the baselines."""
    largest_committee: str | list[str] = "paper-7"
    """Its first three, five and seven members are compared."""
    rival_epochs: int = 60
    """Epochs for MCIL's baselines. Emoception's baselines use `epochs`."""
    rival_steps: int | None = None
    """In notebook 04, reduce `rival_epochs` to about this many training steps per fold."""
    noisy_clips: int | None = None
    """Maximum number of D3 clips per speaker and emotion in the SNR sweep."""

    # Speech encoders
    encoder_folds: int | None = None
    """Maximum number of folds in notebook 06."""
    system: str = DEFAULT_SYSTEM
    """Any name that `methods.registry.get_system_spec` takes. Notebook 06 requires a probe."""
    compared: str = "whisper-tiny,fast,whisper-small,wav2vec2-base,accurate"
    """Systems joined by commas, smallest first. They are also the members of a committee."""
    head_epochs: int = 20
    """Epochs for the layers that notebook 06 trains on the encoders."""

    # Distillation
    teachers: str = "whisper-tiny:2,fast"
    """Probes joined by commas, whose committee labels the student's training clips."""
    perturbed_copies: int = 4
    """Number of speed-perturbed copies of each labelled clip that the teachers label."""
    student_steps: int = 6000
    """Approximate number of the student's training steps, of 32 clips each."""

    def __post_init__(self) -> None:
        if not self.committee_encoders:
            resolve_committee(self.committee)
        resolve_committee(self.largest_committee)
        for name in str(self.studies).split(","):
            require_choice("study", name.strip(), [*STUDIES, "all", "none"])
        if resolve_preset(self.system).is_adapted:
            raise SercoreError(f"system must not be an adapted one, got {self.system!r}.")
        if not isinstance(self.compared, str) or len(set(self.compared.split(","))) < 2:
            raise SercoreError(
                f"compared must name two systems or more, joined by commas, got {self.compared!r}."
            )
        teachers = self.teachers.split(",") if isinstance(self.teachers, str) else [""]
        if not all(map(str.strip, teachers)):
            raise SercoreError(f"teachers must be probes joined by commas, got {self.teachers!r}.")
        require_choice("label_source", self.label_source, ["corpus", "plurality"])
        require_choice("targets", self.targets, ["labels", "votes"])
        require_choice("depth", self.depth, DEPTHS)
        require_choice("study_depth", self.study_depth, DEPTHS)
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type is bool and type(value) is not bool:
                raise SercoreError(f"{field.name} must be true or false, not {value!r}.")
            if field.type is int or (field.type == int | None and value is not None):
                require_integer(field.name, value, minimum=_MINIMUM_VALUES.get(field.name, 1))
            if field.type is float:
                is_valid_zero = value == 0 and field.name == "auxiliary_weight"
                if type(value) not in (int, float) or not (0 < value < math.inf or is_valid_zero):
                    raise SercoreError(f"{field.name} must be a positive number, not {value!r}.")

    @property
    def committee_encoders(self) -> list[str]:
        """The speech encoders that `committee` names. Empty if it names image backbones."""
        names = list_member_names(self.committee)
        encoders = [
            name
            for name in names
            if name not in BACKBONES and not name.startswith("timm/") and is_encoder_name(name)
        ]
        if encoders and (others := [name for name in names if name not in encoders]):
            raise SercoreError(
                "committee must name either speech encoders or image backbones, but it mixes the "
                f"encoders {encoders} with {others}."
            )
        return encoders

    def has_study(self, name: str) -> bool:
        """Return whether `studies` selects the ablation `name`."""
        require_choice("study", name, STUDIES)
        return bool({name, "all"} & set(map(str.strip, self.studies.split(","))))


# Training, validation and test speakers; batch normalisation; 40 MFCCs; Emoception's minimum input.
POOL_SETTINGS: dict[str, Any] = {"self_training": True, "validate_pool": True}
"""The overrides for training a final model, or for an explicit pool of unlabelled audio."""

_MINIMUM_VALUES = {"speakers": 3, "batch_size": 2, "bands": 40, "frames": 25}

_STANDARD = Settings(
    trim=True, paper_sets=False,
    committee="hub-5", depth="adapter",
    learning_rate=1e-3, interaction_learning_rate=3e-4, learning_rate_decay=0.1,
    precise_epochs=4, interaction_epochs=4,
    width=0.1875, bands=64, hop=1024, frames=None, crop=False, epochs=8, final_adadelta_rate=0.1,
    studies="controls,votes,rounds,data,flip,sizes,listeners,rivals,"
    "weights,imbalance,earlier,cost",
    study_depth="adapter", repeats=1, largest_committee="hub-7",
    rival_epochs=30, rival_steps=650, noisy_clips=1,
)  # fmt: skip
_QUICK = dataclasses.replace(
    _STANDARD,
    mcil_folds=3, committee="hub-3",
    emoception_folds=3, width=0.125, hop=768,
    studies="controls,votes,rounds,data,flip,listeners,cost", study_depth="head", cheap_repeats=1,
    largest_committee="hub-3", rival_epochs=10,
    encoder_folds=3, system="fast", compared="whisper-tiny:2,fast",
    perturbed_copies=2, student_steps=1500,
)  # fmt: skip
_SMOKE = dataclasses.replace(
    _QUICK,
    speakers=6, clips_each=2,
    mcil_folds=2, spectrogram_frames=64, precise_epochs=1, interaction_epochs=1,
    emoception_folds=2, frames=32, epochs=1, studies="controls", rival_epochs=1,
    encoder_folds=2, system="whisper-tiny:2", compared="whisper-tiny:1,whisper-tiny:2",
    head_epochs=2, teachers="whisper-tiny:1", perturbed_copies=1, student_steps=60,
)  # fmt: skip

PROFILES = {"smoke": _SMOKE, "quick": _QUICK, "standard": _STANDARD, "paper": Settings()}


def resolve_settings(profile: str, **overrides: Any) -> Settings:
    """Return a profile's settings, with the `overrides` that are not None applied.

    Examples
    --------
    >>> resolve_settings("paper", epochs=3, width=None).epochs
    3
    """
    require_choice("profile", profile, PROFILES)
    for name in overrides:
        require_choice("parameter", name, vars(PROFILES[profile]))
    changes = {name: value for name, value in overrides.items() if value is not None}
    return dataclasses.replace(PROFILES[profile], **changes)
