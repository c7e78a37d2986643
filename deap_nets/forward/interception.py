"""Run a module once on the rows of all candidates, and intercept each use of an evolving weight.

This suits code that `vmap` cannot run, such as `generate` or a module that keeps its state in an
attribute. It assumes that the first axis of each layer's input is ordered by candidate, which
`path_selection` verifies.
"""

import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import vmap
from torch.overrides import TorchFunctionMode

from deap_nets.errors import InputError
from deap_nets.forward.candidate_weights import (
    Factors,
    Weight,
    Weights,
    count_candidates,
    densify_weight,
    transpose_weight,
)
from deap_nets.forward.decomposition import FUSED_FUNCTIONS, call_decomposed
from deap_nets.forward.trees import list_tensors
from deap_nets.forward.vectorization import (
    MATMUL_FUNCTIONS,
    METADATA_FUNCTIONS,
    TRANSPOSE_FUNCTIONS,
    contains_any,
)
from deap_nets.system.products import apply_large_linear, matmul_transposed

# Functions that treat each row of their first argument separately.
_ROW_WISE_FUNCTIONS = frozenset(
    [
        *(F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
        *(F.layer_norm, F.rms_norm, F.group_norm, F.batch_norm, F.instance_norm, F.prelu),
    ]
)
_ARITHMETIC_FUNCTIONS = frozenset(
    getattr(owner, name)
    for operation in ("add", "sub", "mul", "div", "truediv")
    for name in (operation, f"{operation}_", f"__{operation}__", f"__r{operation}__")
    for owner in (torch, Tensor)
    if hasattr(owner, name)
)
# Through these, one candidate's values can select the code that runs for the others.
_HOST_READS = frozenset(
    [
        *(Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__, Tensor.__array__),
        *(Tensor.item, Tensor.tolist, Tensor.numpy, torch.equal, torch.allclose),
        *(Tensor.equal, Tensor.allclose, torch._pack_padded_sequence),
    ]
)


class UnsupportedCallError(InputError):
    """A call cannot be made for all candidates at once."""


def apply_linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    """Return `F.linear` of inputs (candidates, rows, features) with each candidate's weights.

    A `weight` with two axes, or a `bias` with one, is shared by the candidates.
    """
    if isinstance(weight, Factors):
        # oneDNN takes up to twice as long as torch on a transposed matrix, such as GPT-2's.
        multiply = matmul_transposed if weight.mean.is_contiguous() else F.linear
        outputs = multiply(x.flatten(0, 1), weight.mean).unflatten(0, x.shape[:2])
        outputs.addcmul_(x.bmm(weight.right.unsqueeze(2)), weight.left.unsqueeze(1))
    else:
        outputs = x @ weight.mT
    return outputs if bias is None else outputs.add_(bias.unsqueeze(-2))


class WeightInterceptor(TorchFunctionMode):
    """Within the block, each use of an evolving parameter takes the weights of the row's candidate.

    Args:
        weights: The candidates' weights.
        row_count: The rows of all candidates together. With 0, every use of a weight is refused.
        allows_host_reads: Whether the module may branch on tensor values.
    """

    def __init__(self, weights: Weights, row_count: int, allows_host_reads: bool) -> None:
        super().__init__()
        self.weights, self.candidate_count = dict(weights), count_candidates(weights)
        self.row_count, self.allows_host_reads = row_count, allows_host_reads

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in METADATA_FUNCTIONS:
            return function(*args, **kwargs)
        if contains_any((*args, *kwargs.values()), self.weights):
            if function in FUSED_FUNCTIONS:
                with self:
                    return call_decomposed(function, types, args, kwargs)
            result = self._apply_weights(function, args, kwargs) if self.row_count else None
            if result is None:
                raise _build_unsupported_error(function)
            return result
        if function in _HOST_READS and not self.allows_host_reads:
            raise _build_unsupported_error(function)
        if function is F.linear:  # a frozen layer, such as a language model's output layer
            return apply_large_linear(*args, **kwargs)
        result = function(*args, **kwargs)
        # torch.distributions branches on this only to reject invalid arguments.
        return bool(result) if function in (torch._is_all_true, Tensor._is_all_true) else result

    def check_outputs(self, outputs: Any) -> None:
        """Raise `UnsupportedCallError` if `outputs` holds a weight, which has no row axis."""
        if contains_any(list_tensors(outputs), self.weights):
            raise UnsupportedCallError("The call returns a weight that differs by candidate.")

    def _apply_weights(self, function: Any, args: Any, kwargs: Any) -> Tensor | None:
        """Return the result of a call that uses a weight, or None if there is no rule for it."""
        weights = self.weights
        if not args:
            return None
        if id(args[0]) in weights and len(list_tensors((args, kwargs))) == 1:
            return self._derive_weight(function, args, kwargs)
        if function in _ARITHMETIC_FUNCTIONS and len(args) == 2:
            return self._apply_arithmetic(function, args, kwargs)
        if function is torch.addmm and not kwargs and args[0].ndim == 1:
            bias, x, weight = args
            return self._apply_linear(x, transpose_weight(weights.get(id(weight), weight)), bias)
        if function is F.linear and len(args) > 1 and args[1].ndim == 2:
            bias = args[2] if len(args) > 2 else kwargs.get("bias")
            return self._apply_linear(args[0], weights.get(id(args[1]), args[1]), bias)
        if function in MATMUL_FUNCTIONS and id(args[-1]) in weights and args[-1].ndim == 2:
            return self._apply_linear(args[0], transpose_weight(weights[id(args[1])]), None)
        if function is F.embedding and kwargs.get("max_norm") is None:
            return self._apply_embedding(args[0], weights[id(args[1])])
        if function in _ROW_WISE_FUNCTIONS:
            return self._call_vectorized(function, args, kwargs, self._split_rows(args[0]))
        return None

    def _split_rows(self, x: Tensor) -> Tensor:
        """View `x` as (candidates, rows, ...). One row, such as position ids, is broadcast."""
        size = len(x) if x.ndim and id(x) not in self.weights else -1
        if size == 1:
            x = x.expand(self.row_count, *x.shape[1:])
        elif size < 0 or size % self.row_count:
            raise UnsupportedCallError(
                f"A layer's input of shape {tuple(x.shape)} does not start with the "
                f"{self.row_count} rows of the call."
            )
        return x.unflatten(0, (self.candidate_count, -1))

    def _apply_linear(self, x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor | None:
        if x.ndim < 2:
            return None
        inputs = self._split_rows(x)
        bias = None if bias is None else densify_weight(self.weights.get(id(bias), bias))
        outputs = apply_linear(inputs.flatten(1, -2), weight, bias)
        return outputs.reshape(-1, *x.shape[1:-1], outputs.shape[-1])

    def _apply_embedding(self, ids: Tensor, weight: Weight) -> Tensor:
        indices = self._split_rows(ids).flatten(1).long()
        if isinstance(weight, Factors):
            scales = weight.left.gather(1, indices).unsqueeze(2)
            outputs = F.embedding(indices, weight.mean).addcmul_(scales, weight.right.unsqueeze(1))
        else:
            outputs = weight.gather(1, indices.unsqueeze(2).expand(-1, -1, weight.shape[2]))
        return outputs.view(-1, *ids.shape[1:], outputs.shape[-1])

    def _apply_arithmetic(self, function: Any, args: Any, kwargs: Any) -> Tensor | None:
        weight_index = int(id(args[1]) in self.weights)
        parameter, x = args[weight_index], args[1 - weight_index]
        if not isinstance(x, Tensor) or parameter.ndim > x.ndim:
            return None
        shape = (1,) * (x.ndim - parameter.ndim) + parameter.shape
        if shape[:1] != (1,):
            return None
        weight = densify_weight(self.weights[id(parameter)]).reshape(-1, *shape)
        operands = (self._split_rows(x), weight)
        return function(*operands[:: 1 if weight_index else -1], **kwargs).flatten(0, 1)

    def _derive_weight(self, function: Any, args: Any, kwargs: Any) -> Tensor | None:
        """Track a function of one weight alone, such as `weight.T` or `1 + weight`, as a weight."""
        weight, name = self.weights[id(args[0])], getattr(function, "__name__", "")
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        result = None if is_in_place else function(*args, **kwargs)
        if not isinstance(result, Tensor):
            return None
        if result is not args[0]:
            self.weights[id(result)] = (
                transpose_weight(weight)
                if function in TRANSPOSE_FUNCTIONS and result.ndim == 2
                else self._call_vectorized(function, args, kwargs)
            )
            weakref.finalize(result, self.weights.pop, id(result))
        return result

    def _call_vectorized(
        self, function: Any, args: Any, kwargs: Any, rows: Tensor | None = None
    ) -> Tensor:
        """Call `function` under `vmap`. If given, `rows` replaces the first argument."""
        arguments = (*args, *kwargs.values())
        batched = {
            index: densify_weight(self.weights[id(argument)])
            for index, argument in enumerate(arguments)
            if id(argument) in self.weights
        }

        def call_candidate(own: dict[int, Tensor]) -> Tensor:
            values = [own.get(index, argument) for index, argument in enumerate(arguments)]
            keywords = dict(zip(kwargs, values[len(args) :], strict=True))
            return function(*values[: len(args)], **keywords)

        if rows is None:
            return vmap(call_candidate)(batched)
        return vmap(call_candidate)(batched | {0: rows}).flatten(0, 1)


def _build_unsupported_error(function: Any) -> UnsupportedCallError:
    name = getattr(function, "__name__", function)
    return UnsupportedCallError(f"{name}() cannot run for all candidates at once in this model.")
