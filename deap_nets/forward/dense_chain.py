"""Linear layers and activations in sequence, for many calls with few rows per candidate."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from deap_nets.forward.candidate_weights import Factors, Weight, Weights, count_candidates
from deap_nets.forward.compiled_chain import bind_compiled_chain
from deap_nets.forward.interception import apply_linear
from deap_nets.forward.stacked import ELEMENTWISE_LAYERS, IDENTITY_LAYERS
from deap_nets.forward.tracing import Chain, trace_chain

Forward = Callable[[Tensor], Tensor]


def trace_dense_chain(module: nn.Module) -> Chain | None:
    """Return the module's layers if they are linear or elementwise, else None.

    The chain is for inputs of two dimensions, which `nn.Flatten()` leaves unchanged.
    """
    layers = [
        layer
        for layer in trace_chain(module) or []
        if (layer.training or type(layer) not in IDENTITY_LAYERS)
        and not (type(layer) is nn.Flatten and layer.start_dim == 1)
    ]
    is_supported = all(type(layer) in (nn.Linear, *ELEMENTWISE_LAYERS) for layer in layers)
    return layers if layers and is_supported else None


def bind_dense_chain(chain: Chain, weights: Weights, row_count: int) -> Forward:
    """Return the function from inputs (row_count, features) to the outputs of all candidates."""
    candidate_count = count_candidates(weights)
    if row_count == candidate_count and (compiled := bind_compiled_chain(chain, weights)):
        return compiled
    steps = [
        _bind_linear(
            weights.get(id(layer.weight), layer.weight), weights.get(id(layer.bias), layer.bias)
        )
        if isinstance(layer, nn.Linear)
        else layer.forward
        for layer in chain
    ]
    rows_per_candidate = row_count // candidate_count

    def forward(x: Tensor) -> Tensor:
        x = x.reshape(candidate_count, rows_per_candidate, -1)
        for step in steps:
            x = step(x)
        return x.flatten(0, 1)

    return forward


def _bind_linear(weight: Weight, bias: Any) -> Forward:
    if isinstance(weight, Factors) or weight.ndim == 2 or bias is None:
        return partial(apply_linear, weight=weight, bias=bias)
    matrices, offsets = weight.mT.contiguous(), bias.unsqueeze(-2).contiguous()
    return lambda x: torch.baddbmm(offsets, x, matrices)
