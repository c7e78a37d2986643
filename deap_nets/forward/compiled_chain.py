"""A small multilayer perceptron for all candidates in one compiled call, with one row for each.

For matrices of this size, torch's batched product is a scalar loop. Here the candidates lie on
the fastest axis, so the arithmetic uses SIMD instructions whatever the sizes of the layers.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy import float32
from numpy.polynomial import Polynomial
from torch import Tensor, nn

from deap_nets.forward.candidate_weights import Weights, count_candidates
from deap_nets.forward.layers import Heaviside
from deap_nets.forward.tracing import Chain
from deap_nets.system.jit import compile_kernel, inline_kernel

# For more weights per candidate, torch's batched product is as fast and can use several threads.
MAX_WEIGHT_COUNT = 4096
_IDENTITY, _RELU, _TANH, _HEAVISIDE = range(4)
_ACTIVATIONS: dict[type, int] = {nn.ReLU: _RELU, nn.Tanh: _TANH, Heaviside: _HEAVISIDE}
# Beyond this magnitude, tanh rounds to 1 in float32.
_TANH_LIMIT = float32(9)


def bind_compiled_chain(chain: Chain, weights: Weights) -> Callable[[Tensor], Tensor] | None:
    """Return the function from one row per candidate to their outputs, or None if unsupported."""
    count, layers, parts = count_candidates(weights), [], []
    for layer in chain:
        if isinstance(layer, nn.Linear):
            layers.append([layer.in_features, layer.out_features, _IDENTITY])
            bias = torch.zeros(layer.out_features) if layer.bias is None else layer.bias
            for parameter in (layer.weight, bias):
                part = weights.get(
                    id(parameter), parameter.detach().expand(count, *parameter.shape)
                )
                if not isinstance(part, Tensor) or not _is_supported(part):
                    return None
                parts.append(part)
        elif layers and layers[-1][2] == _IDENTITY and type(layer) in _ACTIVATIONS:
            layers[-1][2] = _ACTIVATIONS[type(layer)]
        else:
            return None
    if sum(part[0].numel() for part in parts) > MAX_WEIGHT_COUNT:
        return None
    values = torch.cat([part.flatten(1).T for part in parts]).contiguous().numpy()
    table = np.array(layers)

    def forward(x: Tensor) -> Tensor:
        # The kernel checks no bounds.
        if x.shape != input_shape or x.dtype != torch.float32:
            raise RuntimeError(f"Expected float32 inputs of shape {input_shape}, got {x.shape}.")
        return torch.from_numpy(_run_layers(x.contiguous().numpy(force=True), values, table))

    input_shape = (count, layers[0][0])
    return forward


def _is_supported(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and not weight.requires_grad


def _compute_tanh_coefficients(depth: int) -> tuple[tuple[Any, ...], ...]:
    """Return `p` and `q` of `tanh(x) = x * p(x**2) / q(x**2)`, by Lambert's continued fraction."""
    square = Polynomial([0, 1])
    numerator, denominator = Polynomial([0]), Polynomial([1])
    for term in range(2 * depth - 1, 0, -2):
        numerator, denominator = denominator, term * denominator + square * numerator
    scale = denominator.coef[0]
    return tuple(
        tuple((each.coef[::-1] / scale).astype(float32)) for each in (numerator, denominator)
    )


_TANH_NUMERATOR, _TANH_DENOMINATOR = _compute_tanh_coefficients(14)


@inline_kernel
def _compute_tanh(x: Any) -> Any:
    """Return tanh to within 1e-6. Unlike a call of the math library, this vectorizes."""
    x = _TANH_LIMIT if x > _TANH_LIMIT else -_TANH_LIMIT if x < -_TANH_LIMIT else x
    square, numerator, denominator = x * x, float32(0), float32(0)
    for index in range(len(_TANH_NUMERATOR)):
        numerator = numerator * square + _TANH_NUMERATOR[index]
    for index in range(len(_TANH_DENOMINATOR)):
        denominator = denominator * square + _TANH_DENOMINATOR[index]
    ratio = x * numerator / denominator
    return float32(1) if ratio > 1 else float32(-1) if ratio < -1 else ratio


@compile_kernel
def _run_layers(inputs: Any, values: Any, layers: Any) -> Any:
    """Apply `layers`, each given as (input size, output size, activation), to `inputs`.

    `values` has a column for each candidate, with each layer's weights followed by its biases.
    """
    count, offset = len(inputs), 0
    x = np.ascontiguousarray(inputs.T)
    for layer in range(len(layers)):
        input_size, output_size, activation = layers[layer, 0], layers[layer, 1], layers[layer, 2]
        outputs = np.empty((output_size, count), float32)
        for unit in range(output_size):
            total, biases = outputs[unit], values[offset + output_size * input_size + unit]
            for index in range(count):
                total[index] = biases[index]
            for feature in range(input_size):
                row = offset + unit * input_size + feature
                for index in range(count):
                    total[index] += values[row, index] * x[feature, index]
        flat = outputs.reshape(-1)
        if activation == _TANH:
            for index in range(flat.size):
                flat[index] = _compute_tanh(flat[index])
        elif activation == _RELU:
            for index in range(flat.size):
                flat[index] = float32(0) if flat[index] < 0 else flat[index]
        elif activation == _HEAVISIDE:
            for index in range(flat.size):
                flat[index] = float32(1) if flat[index] > 0 else float32(0)
        x, offset = outputs, offset + output_size * (input_size + 1)
    return np.ascontiguousarray(x.T)
