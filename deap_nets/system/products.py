"""The matrix products that take most of a run's time.

oneDNN gives the same bits on any number of threads, so scores are equal on every worker.
torch's `mm` does not, though its `bmm` does.
"""

import platform
from functools import cache
from typing import Any

import torch
from torch import Tensor

# The number of multiply-adds below which oneDNN is slower than torch's own product.
_MIN_SIZE_WITH_GRADIENT, _MIN_SIZE_IN_BATCH = 3_000_000, 8_000_000
_MIN_UNCACHED_WEIGHTS = 2**23


def matmul_transposed(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b.T` for two matrices."""
    has_gradient = a.requires_grad or b.requires_grad
    min_size = _MIN_SIZE_WITH_GRADIENT if has_gradient else 1
    if a.numel() * len(b) < min_size or not _can_use_onednn(a):
        return torch.nn.functional.linear(a, b)
    return _OneDnnProduct.apply(a, b) if has_gradient else _multiply_onednn(a, b)


def apply_large_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear`. On a matrix that exceeds the cache, oneDNN is up to twice as fast."""
    is_large = weight.ndim == 2 and weight.numel() >= _MIN_UNCACHED_WEIGHTS
    if not (is_large and weight.is_contiguous() and input.dtype == weight.dtype):
        return torch.nn.functional.linear(input, weight, bias)
    outputs = matmul_transposed(input.reshape(-1, input.shape[-1]), weight)
    outputs = outputs.view(*input.shape[:-1], len(weight))
    return outputs if bias is None else outputs + bias


def matmul_batched(weights: Tensor, x: Tensor) -> Tensor:
    """Return `weights @ x` for two batches of matrices."""
    is_large = len(x) == 1 or weights[0].numel() * x.shape[2] >= _MIN_SIZE_IN_BATCH
    if not (is_large and _can_use_onednn(x)) or weights.requires_grad or x.requires_grad:
        return weights.bmm(x)
    return torch.stack(list(map(_multiply_onednn, weights, x.mT, strict=True)))


def _can_use_onednn(a: Tensor) -> bool:
    return a.is_cpu and a.dtype == torch.float32 and _is_onednn_available()


@cache
def _is_onednn_available() -> bool:
    """Test torch's private oneDNN operator, which uses AVX-512 on AMD processors too."""
    a = torch.arange(12, dtype=torch.float32).view(3, 4)
    try:
        is_x86 = platform.machine().lower() in ("x86_64", "amd64")
        return is_x86 and torch.equal(_multiply_onednn(a, a[1:]), a @ a[1:].T)
    except AttributeError, RuntimeError:
        return False


def _multiply_onednn(a: Tensor, b: Tensor) -> Tensor:
    b = b if b.T.is_contiguous() else b.contiguous()
    return torch.ops.mkldnn._linear_pointwise(a.contiguous(), b, None, "none", [], "")


class _OneDnnProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, a: Tensor, b: Tensor) -> Tensor:
        context.save_for_backward(a, b)
        return _multiply_onednn(a, b)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        a, b = context.saved_tensors
        needs_a, needs_b = context.needs_input_grad
        return (
            _multiply_onednn(gradient, b.T) if needs_a else None,
            _multiply_onednn(gradient.T, a.T) if needs_b else None,
        )
