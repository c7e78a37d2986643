"""A convolution and the 2 x 2 max pooling after it, for all candidates in one compiled call.

With few channels, torch's convolution reaches under half of the processor's arithmetic rate, and
pooling has to read its outputs again. Here a window's four sums stay in registers, and only their
maximum is written to memory.
"""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deap_nets.forward.pooling import is_two_by_two_layer
from deap_nets.genomes.individual import Array
from deap_nets.system.jit import compile_kernel
from deap_nets.system.simd import (
    LANE_COUNT,
    load_repeated,
    load_vector,
    maximum,
    multiply_add,
    store_vector,
)

# 16 filters of this size fill a first-level cache. On larger ones, torch is efficient.
MAX_FILTER_SIZE = 512


def can_fuse(layer: nn.Module, next_layer: nn.Module) -> bool:
    """Tell whether `bind_pooled_convolution` supports these two consecutive layers."""
    return (
        type(layer) is nn.Conv2d
        and layer.weight.is_cpu
        and layer.groups == 1
        and not isinstance(layer.padding, str)
        and prod(layer.weight.shape[1:]) <= MAX_FILTER_SIZE
        and is_two_by_two_layer(next_layer)
    )


def bind_pooled_convolution(
    layer: Any, input_shape: tuple[int, ...], weight: Tensor, bias: Tensor | None
) -> Callable[[Tensor], Tensor]:
    """Return the function that convolves and pools images. It has no gradient.

    Args:
        layer: The convolution, for its stride, padding and dilation.
        input_shape: The channels, height and width that one group reads.
        weight: The filters, as (groups, output channels, input channels, height, width). Each
            group reads its own channels of the images.
        bias: The biases, as (groups, output channels).
    """
    group_count, channel_count = weight.shape[:2]
    bias = weight.new_zeros(group_count, channel_count) if bias is None else bias
    filters = _split_into_vectors(torch.cat([weight.flatten(2), bias[:, :, None]], dim=2))
    padded_size = np.add(input_shape[1:], np.multiply(2, layer.padding))
    filter_span = np.multiply(layer.dilation, np.subtract(layer.kernel_size, 1)) + 1
    pooled_size = ((padded_size - filter_span) // layer.stride + 1) // 2
    # The distances between neighbouring rows and columns of an image, whose channels are last.
    strides = np.array([padded_size[1], 1]) * group_count * input_shape[0]
    tap_offsets = _list_offsets(weight.shape[2:], (1, *strides * layer.dilation))
    window_offsets = _list_offsets(pooled_size, 2 * strides * layer.stride)
    down, right = strides * layer.stride
    expected_shape = (group_count * input_shape[0], *input_shape[1:])

    def forward(x: Tensor) -> Tensor:
        if x.shape[1:] != expected_shape or x.dtype != torch.float32:  # the kernel checks no bounds
            raise RuntimeError(f"Expected float32 images of shape {expected_shape}, got {x.shape}.")
        if any(layer.padding):
            x = F.pad(x, [layer.padding[1]] * 2 + [layer.padding[0]] * 2)
        images = x.permute(0, 2, 3, 1).contiguous().view(len(x), -1).numpy()
        outputs = x.new_empty(len(x), *pooled_size, group_count, filters.shape[1] * LANE_COUNT)
        offsets = input_shape[0], tap_offsets, window_offsets, down, right
        _convolve_and_pool(images, filters, *offsets, outputs.view(len(x), -1).numpy())
        return outputs[..., :channel_count].flatten(3).permute(0, 3, 1, 2)

    return forward


def _split_into_vectors(filters: Tensor) -> Array:
    """Arrange (groups, channels, taps) as (groups, vectors, taps * 16), padded with zeros."""
    padded = F.pad(filters, (0, 0, 0, -filters.shape[1] % LANE_COUNT))
    return padded.unflatten(1, (-1, LANE_COUNT)).mT.flatten(2).contiguous().numpy()


def _list_offsets(shape: Any, strides: Any) -> Array:
    """Return the offset of each element of an array with this shape and these strides."""
    return np.asarray(strides) @ np.indices(shape).reshape(len(shape), -1)


@compile_kernel
def _convolve_and_pool(
    images: Array,
    filters: Array,
    input_channel_count: int,
    tap_offsets: Array,
    window_offsets: Array,
    down: int,
    right: int,
    outputs: Array,
) -> None:
    """Fill `outputs`. Each filter's last tap is its bias."""
    group_count, vector_count, _ = filters.shape
    window_size = group_count * vector_count * LANE_COUNT
    for row in range(len(images)):
        image, output = images[row], outputs[row]
        for vector in range(group_count * vector_count):
            group = vector // vector_count
            taps = filters[group, vector % vector_count]
            for window in range(len(window_offsets)):
                start = window_offsets[window] + group * input_channel_count
                a = b = c = d = load_vector(taps, len(tap_offsets) * LANE_COUNT)
                for tap in range(len(tap_offsets)):
                    weights, index = load_vector(taps, tap * LANE_COUNT), start + tap_offsets[tap]
                    a = multiply_add(weights, load_repeated(image, index), a)
                    b = multiply_add(weights, load_repeated(image, index + right), b)
                    c = multiply_add(weights, load_repeated(image, index + down), c)
                    d = multiply_add(weights, load_repeated(image, index + down + right), d)
                largest = maximum(maximum(a, b), maximum(c, d))
                store_vector(output, window * window_size + vector * LANE_COUNT, largest)
