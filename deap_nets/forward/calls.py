"""Intercept the linear operations in any module's `forward`, whatever code surrounds them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from deap_nets.forward.decomposition import FUSED_FUNCTIONS, call_decomposed
from deap_nets.forward.pooling import max_pool
from deap_nets.system.products import matmul_transposed

_CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d)
_ADDITIONS = (torch.add, Tensor.add)


class Call(NamedTuple):
    """One call of `F.linear`, `F.embedding` or a convolution, with torch's arguments.

    An embedding is a linear layer whose inputs are one-hot vectors, given by their indices. The
    addition of a parameter, such as a positional encoding, is a call of `torch.add`.
    """

    function: Callable[..., Tensor]
    input: Tensor
    weight: Tensor
    bias: Tensor | None = None
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: int = 1
    # For an addition, the view of `weight` that is added to the input.
    addend: Tensor | None = None

    def output(self) -> Tensor:
        """Execute the call."""
        if self.addend is not None:
            return self.input + self.addend
        if self.function is F.embedding:
            return F.embedding(self.input, self.weight)
        if self.function is not F.linear:
            return self.function(*self[1:-1])
        output = matmul_transposed(_to_matrix(self.input), self.weight)
        output = output if self.bias is None else output.add_(self.bias)
        return output.view(*self.input.shape[:-1], len(self.weight))

    def compute_weight_gradient(self, output_gradient: Tensor) -> Tensor:
        """Return the weight gradient: `output_gradient` times the input, summed over rows."""
        if self.function is F.linear:
            return matmul_transposed(_to_matrix(output_gradient).T, _to_matrix(self.input).T)
        if (addend := self.addend) is not None:
            gradient = self.weight.new_zeros(self.weight.shape)
            offset = addend.storage_offset() - self.weight.storage_offset()
            view = gradient.as_strided(addend.shape, addend.stride(), offset)
            view.copy_(output_gradient.sum_to_size(addend.shape))
            return gradient
        if self.function is F.embedding:
            gradient = torch.zeros_like(self.weight)
            return gradient.index_add_(0, self.input.flatten(), _to_matrix(output_gradient))
        # With rows as channels, a convolution sums those products over rows and positions.
        inputs, filters = self.input.transpose(0, 1), output_gradient.transpose(0, 1)
        sums = self.function(inputs, filters, None, self.dilation, self._get_padding(), self.stride)
        return sums.transpose(0, 1)[tuple(map(slice, self.weight.shape))]

    def to_channel_matrix(self, values: Tensor) -> Tensor:
        """Reshape `values`, shaped like the output, to one column for each entry of the bias."""
        return _to_matrix(values.movedim(1, -1) if self.is_convolution else values)

    def _get_padding(self) -> Any:
        if self.padding != "same":
            return 0 if self.padding == "valid" else self.padding
        return [side // 2 for side in self.weight.shape[2:]]

    @property
    def is_convolution(self) -> bool:
        """Whether the function is a convolution."""
        return self.function in _CONVOLUTIONS

    @property
    def is_supported(self) -> bool:
        """Whether the methods of this class are correct for these arguments."""
        if not self.is_convolution:
            return self.weight.ndim == 2
        is_undilated = self.dilation in (1, (1,) * (self.weight.ndim - 2))
        has_odd_kernel = all(side % 2 for side in self.weight.shape[2:])
        is_symmetric = self.padding != "same" or (is_undilated and has_odd_kernel)
        return self.groups == 1 and self.input.ndim == self.weight.ndim and is_symmetric


class LinearInterceptor(TorchFunctionMode):
    """A context in which `handler` executes each supported call.

    Unlike a module hook, this finds `F.linear` in a user's own layer, and changes no module.

    Args:
        handler: Returns the output of a `Call`.
        observer: Receives the arguments and the result of every other torch function.
    """

    def __init__(
        self, handler: Callable[[Call], Tensor], observer: Callable[[Any, Any], None] | None = None
    ) -> None:
        super().__init__()
        self.handler, self.observer = handler, observer
        # During an attention call, the length of its batched query.
        self._query_length: int | None = None

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in FUSED_FUNCTIONS:
            return self._call_fused(function, types, args, kwargs)
        if function is F.embedding and kwargs.get("max_norm") is None:
            return self.handler(Call(function, *args[:2]))
        if function is F.embedding_bag and _is_fixed_length_bag(args[0], **kwargs):
            with self:
                return _pool_embeddings(*args, **kwargs)
        if function in _ADDITIONS and not kwargs and (addition := _match_parameter_addition(args)):
            return self.handler(addition)
        is_linear = function is F.linear or function in _CONVOLUTIONS
        if is_linear and (call := Call(function, *args, **kwargs)).is_supported:
            if self._query_length and call.input.ndim == 2:
                # Attention flattens (steps, rows) before its output projection.
                inputs = call.input.unflatten(0, (self._query_length, -1))
                return self.handler(call._replace(input=inputs)).flatten(0, 1)
            return self.handler(call)
        result = (max_pool if function is F.max_pool2d else function)(*args, **kwargs)
        if self.observer:
            self.observer((args, kwargs), result)
        return result

    def _call_fused(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        is_batched_attention = function is F.multi_head_attention_forward and args[0].ndim == 3
        self._query_length = len(args[0]) if is_batched_attention else None
        try:
            with self:
                return call_decomposed(function, types, args, kwargs)
        finally:
            self._query_length = None


def get_base(tensor: Any) -> Any:
    """Return the tensor that `tensor` is a view of, or `tensor` itself."""
    return base if (base := getattr(tensor, "_base", None)) is not None else tensor


def _match_parameter_addition(operands: tuple[Any, ...]) -> Call | None:
    """Return the call that adds a parameter, or a view of one, to another tensor."""
    for other, addend in (operands, operands[::-1]) if len(operands) == 2 else ():
        if isinstance(weight := get_base(addend), nn.Parameter) and isinstance(other, Tensor):
            # In an expanded view, several entries are one parameter value.
            return None if 0 in addend.stride() else Call(torch.add, other, weight, addend=addend)
    return None


def _is_fixed_length_bag(indices: Tensor, **options: Any) -> bool:
    """Return whether `_pool_embeddings` is equivalent to this call of `F.embedding_bag`."""
    uses_defaults = options.get("max_norm") is None and options.get("per_sample_weights") is None
    return indices.ndim == 2 and uses_defaults and options.get("mode") in ("sum", "mean")


def _pool_embeddings(
    indices: Tensor, weight: Tensor, *, mode: str, padding_idx: int | None = None, **_: Any
) -> Tensor:
    """Compute `F.embedding_bag` for (rows, tokens) `indices` from a call of `F.embedding`."""
    padding_index = -1 if padding_idx is None else padding_idx % len(weight)
    is_token = (indices != padding_index)[..., None]
    sums = (F.embedding(indices, weight) * is_token).sum(dim=1)
    return sums if mode == "sum" else sums / is_token.sum(dim=1).clamp(min=1)


def _to_matrix(values: Tensor) -> Tensor:
    return values.reshape(-1, values.shape[-1])
