"""Decorators that compile functions with numba."""

from collections.abc import Callable
from typing import Any

from numba import njit

Function = Callable[..., Any]


def compile_kernel(function: Function) -> Function:
    """Compile on first use, and cache the result beside the source or in the user's cache."""
    options = {"fastmath": {"contract"}, "error_model": "numpy", "nogil": True}
    try:
        return njit(cache=True, **options)(function)
    except RuntimeError:  # no cache directory is writable, so compile once in each process
        return njit(**options)(function)


inline_kernel = njit(forceinline=True, fastmath={"contract"}, error_model="numpy")
