"""The training and validation rows on the run's device, with preprocessing cached."""

from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from deap_nets.data.dataset import Dataset, Split
from deap_nets.forward.network import Network
from deap_nets.forward.tiling import apply_in_tiles
from deap_nets.problems.batches import Batch, BatchSpec
from deap_nets.problems.supervised.samples import Samples, Targets

MAX_REALIGNED_BYTES = 2**25
MAX_CACHED_VALUES = 2**28


class SampleStore:
    """Holds the rows that candidates are scored on. It never holds test rows.

    Args:
        data: The data set.
        network: The model. The frozen layers below its first evolving layer are applied once.
        keep_raw_inputs: Whether an objective reads the unprocessed inputs.

    Attributes:
        splits: The "train" and "validation" rows, after the preprocessing that could be cached.
        stem: The preprocessing layers whose outputs are too large to cache. They run on each tile.
    """

    def __init__(self, data: Dataset, network: Network, keep_raw_inputs: bool) -> None:
        self.device = network.device
        self.splits: dict[str, Samples] = {}
        for name in ("train", "validation"):
            x, y = map(self._to_device, data.splits[name])
            weights = data.weights.get(name)
            targets = Targets(
                y,
                sample_weights=None if weights is None else self._to_device(weights.float()),
                raw_inputs=x if keep_raw_inputs else None,
            )
            self.splits[name] = Samples(x, targets)
        self.stem = nn.Sequential()
        # The number of values in a row, at the stem's widest layer and at its output.
        self._max_width = max(network.stem_width, prod(data.shape))
        self._output_width = prod(network.stages[0].shape if network.stages else data.shape)
        self._cached_batch: tuple[Batch, Samples] | None = None
        self.add_preprocessing(*network.stem)

    def get_samples(self, batch: BatchSpec) -> Samples:
        """Return a minibatch, the validation rows, or for None all training rows."""
        if not isinstance(batch, Batch):
            return self.splits[batch or "train"]
        if self._cached_batch is None or self._cached_batch[0] != batch:
            train = self.splits["train"]
            with torch.inference_mode(False):  # a gradient may be computed on the same batch
                indices = torch.from_numpy(batch.rows(len(train.y)))
                self._cached_batch = batch, train.select_rows(indices)
        return self._cached_batch[1]

    def inputs(self, x: Tensor) -> Tensor:
        """Apply the uncached preprocessing to stored rows, giving the evolving layers' inputs."""
        return self.stem(x.clone()) if self.stem else x

    def get_preprocessed_rows(self) -> Split:
        """Return the training rows after all preprocessing, or as many as fit in the cache."""
        x, y = self.splits["train"]
        if not self.stem:
            return Split(x, y.values)
        rows = slice(None, None, -(-len(x) * self._max_width // MAX_CACHED_VALUES))
        return Split(apply_in_tiles(self.stem, x[rows], self._max_width), y.values[rows])

    def add_preprocessing(self, *layers: nn.Module) -> None:
        """Append layers to the stem, and cache its outputs if they are small enough."""
        stem = self.stem = nn.Sequential(*self.stem, *layers)
        is_view = all(type(layer) is nn.Flatten for layer in stem)
        if is_view or len(self.splits["train"].y) * self._output_width <= MAX_CACHED_VALUES:
            for name, (x, y) in self.splits.items():
                outputs = stem(x) if is_view else apply_in_tiles(stem, x, self._max_width)
                self.splits[name] = Samples(outputs, y)
            self.stem = nn.Sequential()

    def _to_device(self, values: Tensor) -> Tensor:
        """Move a tensor to the device, copying a small one whose address is not aligned.

        Rounding depends on alignment, and large arrays are aligned alike in every process.
        """
        is_misaligned = values.data_ptr() % 64 and values.nbytes <= MAX_REALIGNED_BYTES
        return values.to(self.device, copy=bool(is_misaligned) or values.is_inference())

    def __getstate__(self) -> dict[str, Any]:
        # A tensor view pickles its whole storage, and a NumPy array only its own values.
        splits = {}
        for name, (x, y) in self.splits.items():
            tensors = x, y.values, y.sample_weights, y.outlier_weights, y.raw_inputs
            splits[name] = [None if each is None else each.numpy(force=True) for each in tensors]
        return vars(self) | {"splits": splits, "_cached_batch": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, splits={})
        for name, arrays in state["splits"].items():
            tensors: list[Any] = [
                None if each is None else self._to_device(torch.from_numpy(each)) for each in arrays
            ]
            self.splits[name] = Samples(tensors[0], Targets(*tensors[1:]))
