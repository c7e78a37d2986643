"""Random sign vectors that are as close to orthogonal as their number allows.

With as many directions as dimensions, finite differences give the exact gradient. Independent
samples would leave an error as large as the gradient itself.
"""

from functools import cache

import torch
from scipy.linalg import hadamard
from torch import Tensor


class HadamardDirections:
    """`count` rows of a Hadamard matrix. Each dimension gets a random column and a random sign."""

    def __init__(self, dimensions: int, count: int, generator: torch.Generator) -> None:
        device = generator.device
        self.rows = _get_hadamard_rows(count, device)
        order = torch.randperm(dimensions, generator=generator, device=device)
        self.columns = order % self.rows.shape[1]
        self.signs = torch.randint(2, order.shape, generator=generator, device=device) * 2.0 - 1

    def combine(self, coefficients: Tensor) -> Tensor:
        """Return `coefficients @ directions`, without building the matrix of directions."""
        return (coefficients @ self.rows).index_select(1, self.columns).mul_(self.signs)


def count_directions(dimensions: int, max_count: int) -> int:
    """Return `max_count`, or a smaller number of directions that spans all `dimensions`."""
    return min(max_count, _round_up_to_power_of_two(dimensions))


@cache
def _get_hadamard_rows(count: int, device: torch.device) -> Tensor:
    matrix = hadamard(_round_up_to_power_of_two(count), dtype="float32")
    return torch.tensor(matrix[:count], device=device)


def _round_up_to_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
