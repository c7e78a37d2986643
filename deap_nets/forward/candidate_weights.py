"""The weights of a block of candidates, and their temporary substitution into a module."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from deap_nets.genomes.noise import RankOne

# Each evolving parameter by name, with a leading candidate axis.
Parameters = Mapping[str, Tensor | RankOne]


class Factors(NamedTuple):
    """The matrices `mean + outer(left, right)`. Both vectors may have a leading candidate axis."""

    mean: Tensor
    left: Tensor
    right: Tensor


Weight = Tensor | Factors
# The weights that replace each evolving parameter, keyed by that parameter's `id`.
Weights = dict[int, Weight]


def convert_parameters(module: nn.Module, parameters: Parameters) -> Weights:
    """Cast `parameters` to the module's data types, and give each candidate its own factors."""
    weights: Weights = {}
    for name, value in parameters.items():
        original = module.get_parameter(name)
        if isinstance(value, RankOne):
            parts = value.mean, value.left, value.right[value.right_indices]
            weights[id(original)] = Factors(*(part.to(original.dtype) for part in parts))
        else:
            weights[id(original)] = value.to(original.dtype)
    return weights


def count_candidates(weights: Mapping[Any, Any]) -> int:
    """Return the size of the leading axis of `Parameters` or `Weights`."""
    first = next(iter(weights.values()))
    return len(first if isinstance(first, Tensor) else first.left)


def densify_weight(weight: Weight) -> Tensor:
    """Return a weight as one tensor."""
    if isinstance(weight, Tensor):
        return weight
    return weight.mean + weight.left.unsqueeze(-1) * weight.right.unsqueeze(-2)


def transpose_weight(weight: Weight) -> Weight:
    """Swap the last two axes of a weight."""
    if isinstance(weight, Tensor):
        return weight.mT
    return Factors(weight.mean.T, weight.right, weight.left)


def select_candidate(weights: Weights, index: int) -> dict[int, Tensor]:
    """Return the dense weights of one candidate."""
    return {
        key: weight[index]
        if isinstance(weight, Tensor)
        else torch.addr(weight.mean, weight.left[index], weight.right[index])
        for key, weight in weights.items()
    }


def iterate_candidates(weights: Weights) -> Iterator[dict[int, Tensor]]:
    """Yield the dense weights of each candidate in turn."""
    # The gradient of `unbind` is one tensor, and that of indexing is one for each candidate.
    columns = [
        weight.unbind()
        if isinstance(weight, Tensor)
        else map(weight.mean.addr, weight.left, weight.right, strict=True)
        for weight in weights.values()
    ]
    for values in zip(*columns, strict=True):
        yield dict(zip(weights, values, strict=True))


class ParameterSlots:
    """Every reference of a module and its submodules to a parameter, tied ones included."""

    def __init__(self, module: nn.Module) -> None:
        # A module may also refer to a parameter from a plain list or dict.
        holders: list[Any] = [
            value
            for owner in module.modules()
            for name, value in vars(owner).items()
            if isinstance(value, list | dict) and name != "_flat_weights"
        ]
        self._slots = [
            (holder, key, value)
            for holder in holders
            for key, value in (enumerate(holder) if isinstance(holder, list) else holder.items())
            if isinstance(value, nn.Parameter)
        ]
        self._recurrent_layers = [part for part in module.modules() if isinstance(part, nn.RNNBase)]

    @contextmanager
    def substitute(self, values: Mapping[int, Tensor]) -> Iterator[None]:
        """Replace parameters by `id` within the block.

        `torch.func.functional_call` is slower, and does not restore a layer that is used twice.
        """
        try:
            for layer in self._recurrent_layers:  # on a GPU, this would move the substitutes
                vars(layer)["flatten_parameters"] = lambda: None
            for holder, key, original in self._slots:
                holder[key] = values.get(id(original), original)
            yield
        finally:
            for holder, key, original in self._slots:
                holder[key] = original
            for layer in self._recurrent_layers:
                layer._update_flat_weights()
                del vars(layer)["flatten_parameters"]
