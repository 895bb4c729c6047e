"""Progress bars: widgets in JupyterLab, and text in terminals and headless runs."""

import os
from collections.abc import Iterable

import tqdm.auto

HEADLESS_VARIABLE = "SERCORE_HEADLESS"


def track_progress[T](items: Iterable[T], label: str, *, total: int | None = None) -> Iterable[T]:
    """Wrap `items` in a progress bar, which appears after 1 s and is cleared on completion."""
    progress_bar = tqdm.tqdm if os.environ.get(HEADLESS_VARIABLE) else tqdm.auto.tqdm
    return progress_bar(items, desc=label, total=total, leave=False, delay=1, mininterval=0.5)
