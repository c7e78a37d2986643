"""Run all candidates under `vmap`, with rank-one noise applied to activations, not to weights.

`vmap` keeps candidates apart whatever the module computes. It cannot run code that reads tensor
values on the host or keeps tensors between calls.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import vmap
from torch.overrides import TorchFunctionMode

from deap_nets.forward.candidate_weights import (
    Factors,
    ParameterSlots,
    Weights,
    densify_weight,
    transpose_weight,
)
from deap_nets.forward.decomposition import FUSED_FUNCTIONS, call_decomposed
from deap_nets.forward.trees import map_tensors

_FUSED_LAYERS = (nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)
_METADATA_ATTRIBUTES = ("shape", "dtype", "device", "ndim", "requires_grad", "is_cuda", "is_cpu")
# Functions that read none of a tensor's values.
METADATA_FUNCTIONS = frozenset(
    [
        *(getattr(Tensor, name).__get__ for name in _METADATA_ATTRIBUTES),
        *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point),
        *(Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.new_empty, Tensor.new_tensor),
    ]
)
MATMUL_FUNCTIONS = frozenset([torch.matmul, Tensor.matmul, Tensor.__matmul__])
TRANSPOSE_FUNCTIONS = frozenset([Tensor.t, torch.t, Tensor.T.__get__])  # type: ignore[attr-defined]


class VectorizedModule:
    """Applies functions of a module once for each candidate, under `vmap`."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.slots = module, ParameterSlots(module)
        self.has_fused_layers = any(isinstance(part, _FUSED_LAYERS) for part in module.modules())

    def call(
        self,
        function: Callable[..., Any],
        weights: Weights,
        inputs: Sequence[Tensor],
        candidate_axes: Sequence[int | None],
    ) -> Any:
        """Return the tensors of `function(*inputs)`, each with a leading candidate axis.

        `candidate_axes` holds the candidate axis of each input, or None for a shared input.
        """
        means = {key: each.mean for key, each in weights.items() if isinstance(each, Factors)}

        def call_candidate(*tensors: Tensor) -> Any:
            remaining = iter(tensors)
            pairs = zip(inputs, candidate_axes, strict=True)
            arguments = [shared if axis is None else next(remaining) for shared, axis in pairs]
            values, factors = {}, {}
            for key in weights:
                if key in means:
                    values[key] = mean = means[key]
                    factors[id(mean)] = Factors(mean, next(remaining), next(remaining))
                else:
                    values[key] = next(remaining)
            mode = _RankOneMode(factors) if factors or self.has_fused_layers else nullcontext()
            with self.slots.substitute(values), mode:
                outputs = function(*arguments)
            return _densify_tensors(outputs, factors) if factors else outputs

        # `vmap` is slower to set up if it is given an axis for each tensor.
        batched = [
            tensor.movedim(axis, 0)
            for tensor, axis in zip(inputs, candidate_axes, strict=True)
            if axis is not None
        ]
        for weight in weights.values():
            batched += weight[1:] if isinstance(weight, Factors) else [weight]
        return vmap(call_candidate, randomness="different")(*batched)


class _RankOneMode(TorchFunctionMode):
    """Adds one candidate's rank-one term wherever the module uses the mean of a matrix."""

    def __init__(self, factors: dict[int, Factors]) -> None:
        super().__init__()
        self.factors = factors

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, factors = kwargs or {}, self.factors
        if function in FUSED_FUNCTIONS:
            with self:
                return call_decomposed(function, types, args, kwargs)
        if function is F.scaled_dot_product_attention:
            return _compute_attention(*args, **kwargs)
        if function in METADATA_FUNCTIONS or not contains_any((*args, *kwargs.values()), factors):
            return function(*args, **kwargs)
        if (result := self._apply_factors(function, args, kwargs)) is not None:
            return result
        args, kwargs = _densify_tensors((args, kwargs), factors)
        return function(*args, **kwargs)

    def _apply_factors(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Return the result without a dense matrix, or None if there is no rule for the call."""
        match [self.factors.get(id(argument), argument) for argument in args]:
            case [Tensor() as x, Factors(mean, left, right), *rest] if function is F.linear:
                return F.linear(x, mean, *rest, **kwargs) + (x @ right).unsqueeze(-1) * left
            case [Tensor() as x, Factors(mean, left, right)] if function in MATMUL_FUNCTIONS:
                return x @ mean + (x @ left).unsqueeze(-1) * right
            case [Tensor() as bias, Tensor() as x, Factors(mean, left, right)] if (
                function is torch.addmm and not kwargs
            ):
                return bias + x @ mean + (x @ left).unsqueeze(-1) * right
            case [Tensor() as ids, Factors(mean, left, right)] if (
                function is F.embedding and kwargs.get("max_norm") is None
            ):
                return F.embedding(ids, mean) + F.embedding(ids, left.unsqueeze(-1)) * right
            case [Factors() as weight] if function in TRANSPOSE_FUNCTIONS:
                return self._register(transpose_weight(weight))
            case [Factors(mean, left, right), sizes] if function in (
                Tensor.split,
                Tensor.chunk,
            ) and not kwargs.get("dim"):
                pairs = zip(function(mean, sizes), function(left, sizes), strict=True)
                return tuple(self._register(Factors(*pair, right)) for pair in pairs)
        return None

    def _register(self, weight: Any) -> Tensor:
        self.factors[id(weight.mean)] = weight
        return weight.mean


def _compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Use torch's unfused attention, since its CPU kernel has no batching rule."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    return torch._scaled_dot_product_attention_math(query, key, value, attn_mask, *args, **kwargs)[
        0
    ]


def contains_any(arguments: Sequence[Any], ids: dict[int, Any]) -> bool:
    """Tell whether one of `ids` identifies an argument, or an item of a list or tuple argument."""
    for argument in arguments:
        if id(argument) in ids or (type(argument) in (list, tuple) and contains_any(argument, ids)):
            return True
    return False


def _densify_tensors(tree: Any, factors: dict[int, Factors]) -> Any:
    return map_tensors(lambda tensor: densify_weight(factors.get(id(tensor), tensor)), tree)
