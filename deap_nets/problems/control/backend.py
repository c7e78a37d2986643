"""The array library and the device of a vector environment's observations."""

from collections.abc import Callable, Mapping
from math import isnan
from types import ModuleType
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from deap_nets.genomes.individual import Array

# On these devices, Python can read a value without waiting for a queue of operations.
HOST_DEVICE_TYPES = ("cpu",)


class Backend:
    """Keeps a rollout's arithmetic in the environment's own array library. This class is NumPy's.

    Attributes:
        xp: The array module.
        device: The device of the arrays.
        is_host: Whether a rollout may read values at every step.
        float_dtype: The dtype that holds the observations.
    """

    xp: ClassVar[ModuleType] = np

    def __init__(self, float_dtype: str, device: Any = "cpu") -> None:
        self.float_dtype, self.device = self.get_dtype(float_dtype), device
        self.is_host = torch.device(device).type in HOST_DEVICE_TYPES

    def get_dtype(self, name: object) -> Any:
        """Return the library's dtype for a NumPy dtype or its name."""
        return getattr(self.xp, str(name))

    def convert(self, values: Any, dtype: Any = None) -> Any:
        """Return values as an array of this backend, without a copy if possible."""
        return np.asarray(to_numpy(values), dtype)

    def to_tensor(self, values: Any) -> Tensor:
        """Return an array of this backend as a tensor that shares its memory."""
        return torch.from_numpy(values)

    def standardize(self, values: Any, factor: Any, offset: Any, limit: float) -> Any:
        """Return `values * factor + offset`, clipped at the magnitude `limit`."""
        return np.minimum(np.maximum(values * factor + offset, -limit), limit)  # faster than clip

    def copy(self, values: Any) -> Any:
        """Return a copy of values as an array of this backend."""
        return to_numpy(values).copy()

    def contains_true(self, mask: Any) -> bool:
        """Return whether any entry of a mask is set. On a GPU, this waits for the device."""
        return bool(np.count_nonzero(mask))

    def contains_nan(self, values: Any) -> bool:
        """Return whether any value is NaN. On a GPU, this waits for the device."""
        return isnan(np.vdot(values, values))

    def create_zeros(self, shape: tuple[int, ...], dtype: Any) -> Any:
        """Return an array of zeros on the device."""
        return self.xp.zeros(shape, dtype=dtype, device=self.device)

    def repeat_rows(self, row: Any, row_count: int, dtype: Any) -> Any:
        """Return copies of a row. Arithmetic with them is faster than broadcasting the row."""
        return self.create_zeros((row_count, *row.shape), dtype) + self.convert(row, dtype)

    def flatten_observations(self, space: spaces.Space, batch: Any) -> Any:
        """Return a batch of observations in the layout of `stack_observations`, as floats."""
        if type(space) is spaces.Box and space.shape:
            return self.convert(batch, self.float_dtype)
        if isinstance(space, spaces.Dict | spaces.Tuple):
            items = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
            parts = [self.flatten_observations(subspace, batch[key]) for key, subspace in items]
            return self.xp.concatenate([part.reshape(len(part), -1) for part in parts], 1)
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
            columns = self.convert(batch).reshape(len(batch), -1).T
            ranges = zip(np.ravel(space.start).tolist(), np.ravel(sizes).tolist(), strict=True)
            indicators = [
                column[:, None] == self.xp.arange(start, start + size, device=self.device)
                for column, (start, size) in zip(columns, ranges, strict=True)
            ]
            return self.convert(self.xp.concatenate(indicators, 1), self.float_dtype)
        return self.convert(batch, self.float_dtype).reshape(len(batch), -1)


class TorchBackend(Backend):
    """The backend of an environment whose observations are tensors."""

    xp: ClassVar[ModuleType] = torch

    def convert(self, values: Any, dtype: Any = None) -> Tensor:
        if (
            type(values) is Tensor
            and dtype in (None, values.dtype)
            and values.device == self.device
        ):
            return values
        return torch.as_tensor(values, dtype=dtype, device=self.device)

    def to_tensor(self, values: Tensor) -> Tensor:
        return values

    def standardize(self, values: Tensor, factor: Tensor, offset: Tensor, limit: float) -> Tensor:
        return torch.addcmul(offset, values, factor).clamp_(-limit, limit)

    def copy(self, values: Any) -> Tensor:
        return self.convert(values).clone()

    def contains_true(self, mask: Tensor) -> bool:
        return bool(torch.any(mask))

    def contains_nan(self, values: Tensor) -> bool:
        return not torch.equal(values, values)


def detect_backend(observations: Any) -> Backend:
    """Return the backend of a batch. Arrays other than tensors are converted to NumPy."""
    leaves: list[Any] = []
    map_leaves(leaves.append, observations)
    is_wide = any(to_numpy(leaf).dtype.itemsize > 4 for leaf in leaves)
    float_dtype = "float64" if is_wide else "float32"
    if isinstance(leaves[0], Tensor):
        return TorchBackend(float_dtype, leaves[0].device)
    return Backend(float_dtype)


def map_leaves(function: Callable[..., Any], *trees: Any) -> Any:
    """Apply `function` to the corresponding arrays of nested dicts and tuples."""
    if isinstance(first := trees[0], Mapping):
        return {key: map_leaves(function, *(tree[key] for tree in trees)) for key in first}
    if isinstance(first, tuple):
        return tuple(map_leaves(function, *parts) for parts in zip(*trees, strict=True))
    return function(*trees)


def to_numpy(values: Any) -> Array:
    """Return an array or a tensor on any device as a NumPy array."""
    if type(values) is np.ndarray:  # the test for a tensor is slow
        return values
    return values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)
