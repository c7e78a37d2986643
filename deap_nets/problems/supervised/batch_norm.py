"""Initialise the running statistics of batch normalisation layers that have none.

Models are scored in evaluation mode, where such a layer would pass its inputs on unscaled.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

MAX_SAMPLE_VALUES = 2**24
MIN_SAMPLE_ROWS = 64


def find_uncalibrated_layers(module: nn.Module) -> list[str]:
    """Return the names of the layers whose running mean and variance are still 0 and 1."""
    return [
        name
        for name, layer in module.named_modules()
        if isinstance(layer, _BatchNorm)
        and layer.running_mean is not None
        and layer.running_var is not None
        and not (layer.num_batches_tracked or layer.running_mean.any())
        and bool((layer.running_var == 1).all())
    ]


def sample_row_indices(row_count: int, width: int) -> Tensor:
    """Return a seeded sample of rows that one pass through layers of `width` values can hold."""
    sample_size = max(MIN_SAMPLE_ROWS, MAX_SAMPLE_VALUES // width)
    order = torch.randperm(row_count, generator=torch.Generator().manual_seed(0))
    return order[:sample_size].sort().values


@torch.no_grad()
def calibrate_layers(module: nn.Module, names: Sequence[str], x: Tensor) -> None:
    """Set the named layers' statistics, in place, to those of their inputs on the rows `x`."""

    def set_statistics(layer: _BatchNorm, inputs: tuple[Tensor, ...]) -> None:
        variance, mean = torch.var_mean(inputs[0].movedim(1, 0).flatten(1), dim=1, correction=0)
        values = mean, torch.where(variance > 0, variance, 1), torch.tensor(1)
        for buffer, value in zip(layer.buffers(), values, strict=True):
            buffer.copy_(value)

    hooks = [module.get_submodule(name).register_forward_pre_hook(set_statistics) for name in names]
    try:
        module(x.clone())
    finally:
        for hook in hooks:
            hook.remove()


def calibrate_unless_worse(
    module: nn.Module, names: Sequence[str], x: Tensor, compute_cost: Callable[[], float]
) -> None:
    """Call `calibrate_layers`, and undo it if it increases `compute_cost()`.

    A model that was trained in evaluation mode depends on the statistics 0 and 1.
    """
    layers = nn.ModuleList(map(module.get_submodule, names))
    initial_cost, initial_state = compute_cost(), deepcopy(layers.state_dict())
    calibrate_layers(module, names, x)
    if compute_cost() > initial_cost:
        layers.load_state_dict(initial_state)
