"""Settings of the C libraries under PyTorch, whose defaults slow a network down on a CPU."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

# oneDNN compiles each convolution for each batch size, and clips of several windows vary that size.
# One Emoception overflows both caches' default capacity of 1,024. They read it at their first use.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "4096")
os.environ.setdefault("LRU_CACHE_CAPACITY", "4096")

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
"""Parameters of `mallopt`, from glibc's malloc.h."""


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Make glibc reuse freed memory in the block, and return it to the system afterwards.

    By default glibc unmaps each large tensor when it is freed, so that every batch page-faults on
    all of its activations again. With another C library this does nothing.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)  # Disables trimming.
    # NumPy requests transparent huge pages for a large array. This one is freed untouched, so it
    # uses no RAM, and leaves the heap an address range with 512 times fewer page faults.
    with suppress(MemoryError):
        np.empty(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2, np.uint8)
    try:
        yield
    finally:
        # `mallopt` ends glibc's adaptation of the thresholds, so set their adaptive maxima.
        libc.mallopt(_M_MMAP_MAX, 2**16)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**26)
        libc.malloc_trim(0)
