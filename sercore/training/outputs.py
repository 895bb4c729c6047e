"""A network's probabilities and embeddings of clips."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor

from sercore.audio.windowing import ClipWindows
from sercore.models.base import Classifier, pool_windows
from sercore.models.optimisation import copy_for_inference
from sercore.training.datasets import WindowLoader, hash_rows
from sercore.utils import devices
from sercore.utils.cache import get_or_create_entry, make_cache_key
from sercore.utils.cpu_runtime import retain_freed_memory
from sercore.utils.object_hashing import UncacheableError, hash_object


@dataclass(frozen=True)
class Outputs:
    """A network's outputs, with one row per clip."""

    probabilities: NDArray[np.float32]
    """Shape `(n_clips, n_classes)`."""
    auxiliary: NDArray[np.float32]
    """The auxiliary task's probabilities; no columns if there is none."""
    embeddings: NDArray[np.float32]
    """Penultimate-layer embeddings `(n_clips, n_features)`, averaged over windows."""


def compute_outputs(
    network: Classifier,
    inputs: ClipWindows,
    rows: NDArray[np.int64],
    *,
    device: str | torch.device = "auto",
    row_hashes: Sequence[str] | None = None,
    use_cache: bool = True,
) -> Outputs:
    """Run `network` on all windows of the clips at `rows` of `inputs`, or read the cache.

    Parameters
    ----------
    row_hashes
        As in `Dataset`.
    use_cache
        False suits a network that runs faster than its outputs can be stored. On CUDA every
        network does, so the cache is never used there.
    """
    device = devices.select_device(device)

    def run_network() -> dict[str, Tensor]:
        replica = copy_for_inference(network, device)
        with retain_freed_memory():
            logits, embeddings = run_inference(replica, WindowLoader(inputs, rows, device))
        return {"logits": logits.cpu().contiguous(), "embeddings": embeddings.cpu().contiguous()}

    def read_entry() -> dict[str, Tensor] | None:
        try:
            network_hash = hash_object(network)
        except UncacheableError:
            return None
        key = make_cache_key(
            "outputs", compute_outputs, network_hash, hash_rows(inputs, rows, row_hashes),
            devices.describe_compute_environment(device),
        )  # fmt: skip
        entry = get_or_create_entry(
            f"{key}.safetensors", lambda path: safetensors.torch.save_file(run_network(), path)
        )
        return safetensors.torch.load_file(entry)

    tensors = (read_entry() if use_cache and device.type != "cuda" else None) or run_network()
    main, auxiliary = tensors["logits"].tensor_split([network.num_classes], dim=1)
    return Outputs(
        main.softmax(1).numpy(), auxiliary.softmax(1).numpy(), tensors["embeddings"].numpy()
    )


@torch.no_grad()
def run_inference(network: Classifier, loader: WindowLoader) -> tuple[Tensor, Tensor]:
    """Return the float32 logits and embeddings of `loader`'s clips, on its device."""
    network.eval()
    batch_size = devices.choose_batch_size(loader.device, cpu_batch_size=network.cpu_batch_size)
    with devices.enable_mixed_precision(loader.device):
        batches = [
            network.forward_features(windows).float()
            for windows in loader.iterate_in_order(batch_size)
        ]
        embeddings = pool_windows(torch.cat(batches), loader.window_counts)
        logits = torch.cat([network.forward_head(batch) for batch in embeddings.split(batch_size)])
    return logits.float(), embeddings
