"""Conversions and checks for the arrays that users pass."""

import warnings
from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from deap_nets.errors import InputError

Array = NDArray[Any]
CHUNK_ELEMENT_COUNT = 2**22


def to_numpy(values: Any) -> Array:
    """Return `values` as an array, without a copy where it is one."""
    if isinstance(values, torch.Tensor):
        return values.numpy(force=True)
    try:
        return np.asarray(values)
    except ValueError as error:
        raise InputError(f"The rows do not all have the same shape: {error}") from error


def iter_row_chunks(x: Array | torch.Tensor) -> Iterator[slice]:
    """Yield slices of rows that are small enough to copy temporarily."""
    step = max(1, CHUNK_ELEMENT_COUNT // max(1, prod(x.shape[1:])))
    return (slice(start, start + step) for start in range(0, len(x), step))


def to_features(values: Any, name: str = "x", dtype: Any = np.float32) -> torch.Tensor:
    """Return finite rows as a tensor, without a copy where they already have the right type."""
    raw = to_numpy(values)
    if raw.ndim < 2 or raw.size == 0:
        raise InputError(
            f"{name} must have the shape (rows, features, ...) and hold data, got {raw.shape}. "
            "For one feature, use x.reshape(-1, 1); for one row, x.reshape(1, -1)."
        )
    if raw.dtype.kind not in "biufO":
        raise InputError(f"{name} holds {raw.dtype}, not real numbers. Pass text as a DataFrame.")
    try:
        with np.errstate(over="ignore"):
            x = np.ascontiguousarray(raw, dtype=dtype)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must hold numbers: {error}. Pass text as a DataFrame.") from error
    for rows in iter_row_chunks(x):
        finite = np.isfinite(x[rows])
        if not finite.all():
            row, *column = np.argwhere(~finite)[0].tolist()
            location = ", ".join(map(str, [row + rows.start, *column]))
            raise InputError(f"{name}[{location}] is NaN, infinite or too large for float32.")
    if x.flags.writeable:  # catch_warnings is not thread-safe, so avoid it where possible
        return torch.from_numpy(x)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # read-only is fine
        return torch.from_numpy(x)


def compute_column_moments(x: Array) -> tuple[Array, Array]:
    """Return each column's mean and standard deviation, with 1 for that of a constant column."""
    mean = x.mean(axis=0, dtype=np.float64)
    std = np.sqrt(
        sum(np.square(x[rows] - mean).sum(axis=0) for rows in iter_row_chunks(x)) / len(x)
    )
    return mean, np.where(std > 1e-14 * np.abs(mean), std, 1.0)
