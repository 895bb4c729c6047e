"""The CPU thread count of a notebook, which is part of the cache keys of its networks."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from sercore.methods.experiment import Experiment
from sercore.utils.cache import get_or_create_entry, make_cache_key

logger = logging.getLogger(__name__)


def restore_thread_count(notebook: str, inputs: Mapping[str, Any]) -> int:
    """Limit the threads to those of the first run of `notebook` on `inputs`. Return the count.

    `sercore run` divides the cores among notebooks. With more threads, the same notebook in
    JupyterLab would miss the cache and train again. `OMP_NUM_THREADS` takes precedence.
    """
    current_count = torch.get_num_threads()
    key = make_cache_key("threads", Experiment, notebook, inputs)
    entry = get_or_create_entry(key, lambda path: path.write_text(str(current_count)))
    stored_count = int(entry.read_text())
    if stored_count < current_count and not os.environ.get("OMP_NUM_THREADS"):
        logger.warning(
            "Using %d of %d threads, as in this notebook's cached run. "
            "Set OMP_NUM_THREADS to override that and train again.",
            stored_count,
            current_count,
        )
        threadpool_limits(stored_count)
        torch.set_num_threads(stored_count)
    return torch.get_num_threads()
