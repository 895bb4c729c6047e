"""Exception types and argument validation."""

from collections.abc import Collection
from numbers import Integral


class SercoreError(ValueError):
    """Invalid input or settings. The message names the cause."""


class UnavailableError(SercoreError):
    """A corpus or pretrained weights are not installed, and could not be downloaded."""


class AudioError(SercoreError):
    """An audio file that cannot be decoded or is invalid, with its `path` and the `reason`."""

    def __init__(self, path: object, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"Cannot use {self.path}: {self.reason}."


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise `SercoreError` unless `value`, of the parameter `name`, is in `choices`.

    Examples
    --------
    >>> require_choice("profile", "quik", ["smoke", "quick"])
    Traceback (most recent call last):
    sercore.errors.SercoreError: Unknown profile 'quik'. Choose from: smoke, quick.
    """
    if not isinstance(value, str) or value not in choices:
        raise SercoreError(f"Unknown {name} {value!r}. Choose from: {', '.join(choices)}.")


def require_integer(name: str, value: object, *, minimum: int) -> None:
    """Raise `SercoreError` unless `value` is an integer (not a bool) of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise SercoreError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
