"""Device selection, mixed precision and seeding."""

import copy
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from sercore.errors import SercoreError, require_choice

logger = logging.getLogger(__name__)


def select_device(name: str | torch.device = "auto") -> torch.device:
    """Return the named device, or for ``"auto"`` the first usable one of CUDA, MPS and the CPU.

    Examples
    --------
    >>> select_device("cpu")
    device(type='cpu')
    """
    if isinstance(name, torch.device):
        return name
    is_available = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    require_choice("device", name, ["auto", *is_available])
    incompatibility = (
        name in ("auto", "cuda") and is_available["cuda"] and describe_missing_kernels()
    )
    if name == "auto":
        is_available["cuda"] &= not incompatibility
        name = next(kind for kind in is_available if is_available[kind])
        if incompatibility:
            _warn_once(f"Using device {name!r}: {incompatibility}")
    elif incompatibility:
        raise SercoreError(f"Device 'cuda' cannot be used: {incompatibility}")
    if not is_available[name]:
        raise SercoreError(f"Device {name!r} is not available to torch on this machine.")
    return torch.device(name)


def describe_missing_kernels(index: int = 0) -> str | None:
    """Return why the installed torch cannot run on CUDA device `index`, or None if it can.

    A binary kernel (`sm_86`) runs on later minor versions of its compute capability, and PTX
    (`compute_86`) on all later versions. With the suffix `a`, either needs an exact match.
    """
    architectures = torch.cuda.get_arch_list()
    targets = re.findall(r"(sm|compute)_(\d+)(\d)([af]?)", " ".join(architectures))
    if not targets:  # A ROCm build lists gfx architectures.
        return None
    capability = torch.cuda.get_device_capability(index)
    for kind, major, minor, suffix in targets:
        target = int(major), int(minor)
        is_portable = (kind, suffix) == ("compute", "") or target[0] == capability[0]
        if target == capability or (target < capability and is_portable and suffix != "a"):
            return None
    return (
        f"torch {torch.__version__} has no kernels for CUDA device {index}, of compute capability "
        f"{capability[0]}.{capability[1]}; it was built for {', '.join(architectures)}. "
        "Install a build of torch that supports this GPU."
    )


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def get_compute_dtype(device: torch.device) -> torch.dtype:
    """Return the half-precision dtype that `device` supports natively, or else float32."""
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bfloat16 else torch.float16
    if device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16"):
        return torch.bfloat16
    return torch.float32


def enable_mixed_precision(device: torch.device) -> torch.autocast:
    """Return an autocast context for `get_compute_dtype(device)`."""
    dtype = get_compute_dtype(device)
    if dtype == torch.float32:
        return torch.autocast("cpu", enabled=False)
    return torch.autocast(device.type, dtype=dtype)


def choose_batch_size(device: torch.device, *, cpu_batch_size: int) -> int:
    """Return the windows per inference batch. On CUDA that is 4 per GiB, from 16 to 256."""
    if device.type == "cuda":
        gibibytes = torch.cuda.get_device_properties(device).total_memory // 2**30
        return min(max(16, 4 * gibibytes), 256)
    return cpu_batch_size if device.type == "cpu" else 32


def copy_to_device[N: torch.nn.Module](network: N, device: torch.device) -> N:
    """Return a deep copy of `network` on `device`, in channels-last memory format."""
    return copy.deepcopy(network).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def describe_compute_environment(device: torch.device) -> str:
    """Return the device type, dtype, thread count and torch version, which affect rounding."""
    threads = f", {torch.get_num_threads()} threads" if device.type == "cpu" else ""
    return f"{device.type}, {get_compute_dtype(device)}{threads}, torch {torch.__version__}"


@contextmanager
def seed_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch and make cuDNN deterministic in the block, then restore the RNG state."""
    accelerators = [] if device.type == "cpu" else [device]
    with (
        torch.random.fork_rng(accelerators, device_type=device.type),
        torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True),
    ):
        torch.manual_seed(seed)
        yield
