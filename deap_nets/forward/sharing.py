"""Cache the product of a first layer's mean and its inputs, which all blocks share."""

from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from deap_nets.system.products import matmul_transposed

MAX_CACHED_VALUES = 2**24


class MeanProductCache:
    """`dot_rows(mean, x)`, cached for the latest mean and for the lifetime of the storage of `x`.

    Both are identified by address, since each block creates new views. `x` must not be modified.
    """

    def __init__(self) -> None:
        self._mean: Tensor | None = None
        self._version = 0
        self._tiles: WeakKeyDictionary[Any, dict[Any, Tensor]] = WeakKeyDictionary()

    def __call__(self, mean: Tensor, x: Tensor) -> Tensor:
        if mean.is_inference():  # it has no version counter to reveal an in-place update
            return matmul_transposed(mean, x)
        is_same = self._mean is not None and self._mean.data_ptr() == mean.data_ptr()
        if not is_same or self._version != mean._version:
            self._mean, self._version = mean, mean._version
            self._tiles.clear()
        cached, tile = self._tiles.setdefault(x.untyped_storage(), {}), (x.data_ptr(), len(x))
        if (product := cached.get(tile)) is None:
            product = matmul_transposed(mean, x)
            if (len(cached) + 1) * product.numel() <= MAX_CACHED_VALUES:
                cached[tile] = product
        return product

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()
