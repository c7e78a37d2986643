"""Minibatches as a function of their index, so that any process or resumed run can select one."""

from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

from deap_nets.genomes.individual import Array


class Batch(NamedTuple):
    """Batch `number` in the endless stream of batches of `size` rows or episodes for `seed`."""

    size: int
    seed: int
    number: int = 0

    def advance(self, steps: int = 1) -> Batch:
        """Return the batch that comes `steps` after this one."""
        return Batch(self.size, self.seed, self.number + steps)

    def rows(self, row_count: int) -> Array:
        """Return the row indices. Each epoch is shuffled anew, and its last batch wraps around."""
        epoch, index = divmod(self.number, count_batches_per_epoch(row_count, self.size))
        start = index * self.size
        return _shuffle_rows(row_count, self.size, self.seed, epoch)[start : start + self.size]


# What candidates are evaluated on: a batch, the validation data, or for None all training data.
BatchSpec = Batch | Literal["validation"] | None


def count_batches_per_epoch(row_count: int, batch_size: int) -> int:
    """Return how many batches it takes to cover every row."""
    return -(-row_count // batch_size)


@lru_cache(maxsize=4)
def _shuffle_rows(row_count: int, batch_size: int, seed: int, epoch: int) -> Array:
    order = np.random.default_rng([seed, epoch]).permutation(row_count)
    return np.concatenate([order, order[:batch_size]])
