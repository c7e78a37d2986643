"""A check of the free memory, and the thresholds of glibc's allocator."""

import ctypes
import platform
from functools import cache

from deap_nets.errors import InputError
from deap_nets.system.limits import get_free_memory

# The numbers of two `mallopt` parameters, from malloc.h.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def require_memory(required_bytes: float, subject: str, remedy: str) -> None:
    """Raise an `InputError` that names `subject` and `remedy` if too little memory is free."""
    free_bytes = get_free_memory()
    if required_bytes > free_bytes:
        raise InputError(
            f"{subject} needs about {required_bytes / 1e9:,.1f} GB of memory, "
            f"and {free_bytes / 1e9:,.1f} GB is free. {remedy}"
        )


@cache  # the threshold never falls, and a repeated call would clear 31 MiB
def raise_mmap_threshold() -> None:
    """Allocate and free 31 MiB, which raises glibc's dynamic mmap threshold to that size.

    Otherwise glibc unmaps each freed tile, and allocating the next one causes page faults.
    """
    bytes(31 * 2**20)


def set_malloc_thresholds() -> None:
    """Set the same thresholds explicitly, in a process where they do not adjust dynamically."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 2**25)
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, 2**26)
