"""The settings that the options of `sercore evaluate` and `sercore train` select."""

from collections.abc import Mapping
from typing import Any

from sercore.config import POOL_SETTINGS, Settings, resolve_settings
from sercore.errors import SercoreError, require_choice
from sercore.methods.registry import get_system_spec
from sercore.methods.system import NOTEBOOK_PARAMETERS

DEFAULT_PROFILE = "standard"  # It selects every clip.

_CORPUS_PARAMETERS = ["speakers", "clips_each", "label_source", "targets"]
_COMMITTEE_PARAMETERS = ["mcil_folds", "committee", "validate_pool"]
_FINE_TUNING_PARAMETERS = [
    "depth", "spectrogram_frames", "learning_rate", "interaction_learning_rate",
    "learning_rate_decay", "precise_epochs", "interaction_epochs",
]  # fmt: skip
_NETWORK_PARAMETERS = ["emoception_folds", "bands", "hop", "frames", "crop", "epochs", "batch_size"]
_DISTILLATION_PARAMETERS = [
    "emoception_folds", "validate_pool", "teachers", "perturbed_copies", "student_steps",
]  # fmt: skip


def resolve_command_settings(
    system: str,
    *,
    profile: str | None = None,
    parameters: Mapping[str, Any] | None = None,
    targets: str | None = None,
    label_source: str | None = None,
    uses_pool: bool = False,
    seed: int | None = None,
) -> Settings:
    """Return the settings of `profile` with the other options applied. None is an omitted option.

    `uses_pool` enables `POOL_SETTINGS`, unless `parameters` overrides them. An option that has no
    effect on `system` is refused, `seed` included.
    """
    overrides = dict(parameters or {})
    for name, value in {"targets": targets, "label_source": label_source}.items():
        if value is not None and overrides.setdefault(name, value) != value:
            flag = name.replace("_", "-")
            raise SercoreError(f"--{flag} {value} contradicts -p {name} {overrides[name]}.")
    names = [name for name in vars(Settings()) if name not in NOTEBOOK_PARAMETERS]
    for name in overrides:
        require_choice("parameter", name, sorted(names))
    if get_system_spec(system).paper is None and (profile, seed) != (None, None):
        raise SercoreError(f"--profile and --seed are for the papers' systems, not {system}.")
    defaults = POOL_SETTINGS if uses_pool else {}
    settings = resolve_settings(profile or DEFAULT_PROFILE, **defaults | overrides)
    supported = [*_CORPUS_PARAMETERS, *_list_system_parameters(system, settings)]
    if unused := [name for name in overrides if name not in supported]:
        raise SercoreError(
            f"-p {unused[0]} has no effect on {system}, which takes: {', '.join(supported)}."
        )
    return settings


def _list_system_parameters(system: str, settings: Settings) -> list[str]:
    """Return the fields of `settings` that `system` or its evaluation protocol reads."""
    if (paper := get_system_spec(system).paper) is None:
        return ["self_training"]
    if system == "emoception-distilled":
        names = _DISTILLATION_PARAMETERS
    elif paper == "emoception":
        names = _NETWORK_PARAMETERS.copy()
        names += ["width", "final_adadelta_rate"] * system.startswith("emoception-")
        names += ["auxiliary_weight"] * system.startswith("emoception-2")
    elif system in ("mcil", "majority-voting", "tri-training"):
        names = _COMMITTEE_PARAMETERS + _FINE_TUNING_PARAMETERS * (not settings.committee_encoders)
    else:
        names = ["mcil_folds", "spectrogram_frames", "rival_epochs"]
        names += ["committee", "depth"] * (system == "deep-spectrum")
    return ["trim", "paper_sets", *names]
