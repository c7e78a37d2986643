"""The typed records that hold a split or a minibatch of a data set."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# The number of rows on which user code is probed before a run.
PROBE_ROW_COUNT = 64


@dataclass(frozen=True, eq=False, slots=True)
class Targets:
    """Everything that an objective reads about some rows, other than the model's outputs.

    Attributes:
        values: The class indices, label flags or regression targets.
        sample_weights: The user's weight for each row, if the data set has any.
        outlier_weights: Each row's factor in an unbounded loss, if any row is an outlier.
        raw_inputs: The data set's unprocessed inputs, if an objective has an `inputs` parameter.
    """

    values: Tensor
    sample_weights: Tensor | None = None
    outlier_weights: Tensor | None = None
    raw_inputs: Tensor | None = None

    def __len__(self) -> int:
        return self.values.shape[0]

    def __getitem__(self, rows: slice | Tensor) -> Targets:
        optional = self.sample_weights, self.outlier_weights, self.raw_inputs
        selected = (None if field is None else field[rows] for field in optional)
        return Targets(self.values[rows], *selected)


class Samples(NamedTuple):
    """Rows of inputs `x`, with their targets and weights `y`."""

    x: Tensor
    y: Targets

    def select_rows(self, indices: Tensor) -> Samples:
        """Return a copy of the rows at `indices`."""
        indices = indices.to(self.x.device)
        return Samples(self.x.index_select(0, indices), self.y[indices])


def select_probe_rows(targets: Tensor) -> Tensor:
    """Return the indices of up to `PROBE_ROW_COUNT` rows, in ascending order of their targets.

    The sample is seeded, and weighted by inverse frequency so that it includes rare classes.
    """
    values = targets.cpu().reshape(len(targets), -1)[:, 0]
    _, value_indices, counts = values.unique(return_inverse=True, return_counts=True)
    keys = torch.empty(len(values)).exponential_(generator=torch.Generator().manual_seed(0))
    row_count = min(PROBE_ROW_COUNT, len(values))
    rows = (keys * counts[value_indices]).topk(row_count, largest=False).indices
    return rows[values[rows].argsort(stable=True)]
