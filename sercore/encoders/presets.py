"""Named encoder configurations for the linear probe."""

import re
from dataclasses import dataclass
from pathlib import Path

from sercore.encoders.checkpoints import PINNED_CHECKPOINTS
from sercore.errors import SercoreError


@dataclass(frozen=True)
class EncoderPreset:
    """The encoders that a probe uses, as names for `find_checkpoint`."""

    encoders: tuple[str, ...]
    is_adapted: bool = False
    """Apply per-speaker mean normalisation, which requires a test speaker's unlabelled clips."""


DEFAULT_SYSTEM = "accurate"
PRESETS = {
    "accurate": ("whisper-turbo:12-22",),
    "fast": ("whisper-base:3",),
}
ADAPTED_SUFFIX = "-adapted"


def resolve_preset(name: str) -> EncoderPreset:
    """Parse a key of `PRESETS` or comma-separated encoders, with an optional ``-adapted`` suffix.

    Examples
    --------
    >>> resolve_preset("whisper-tiny, wav2vec2-base-adapted")
    EncoderPreset(encoders=('whisper-tiny', 'wav2vec2-base'), is_adapted=True)
    """
    if not isinstance(name, str):
        raise SercoreError(f"system must be a name, such as {DEFAULT_SYSTEM!r}, not {name!r}.")
    base_name = name.removesuffix(ADAPTED_SUFFIX)
    encoders = PRESETS.get(base_name) or tuple(dict.fromkeys(map(str.strip, base_name.split(","))))
    return EncoderPreset(encoders, is_adapted=base_name != name)


def is_encoder_name(name: object) -> bool:
    """Return whether `name` is a key of `PRESETS`, or has the form of a single encoder's name.

    Nothing is downloaded, so a Hub repository or a layer range may still turn out not to exist.

    Examples
    --------
    >>> [*map(is_encoder_name, ["fast", "whisper-tiny:2", "microsoft/wavlm-base@main:3-6"])]
    [True, True, True]
    >>> [*map(is_encoder_name, ["resnet34", "fast-adapted", "whisper-tiny:two", ""])]
    [False, False, False, False]
    """
    if not isinstance(name, str):
        return False
    reference = re.sub(r":(\d+-)?\d+\Z", "", name)
    if name in PRESETS or reference in PINNED_CHECKPOINTS:
        return True
    sources = {reference, reference.rpartition("@")[0]} - {""}
    return any(
        re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)
        or Path(source, "config.json").expanduser().is_file()
        for source in sources
    )
