"""Max pooling without the indices of the maxima, which make torch's kernel many times slower."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_SIZE_TWO = (2, (2, 2))


def max_pool(input: Tensor, kernel_size: Any, stride: Any = None, **settings: Any) -> Tensor:
    """Return `F.max_pool2d` of the same arguments."""
    if input.requires_grad or not (input.is_cpu and _is_two_by_two(kernel_size, stride, settings)):
        return F.max_pool2d(input, kernel_size, stride, **settings)
    height, width = (side - side % 2 for side in input.shape[-2:])
    x = torch.maximum(input[..., 0:height:2, :], input[..., 1:height:2, :])
    return torch.maximum(x[..., 0:width:2], x[..., 1:width:2])


def get_pool_settings(layer: Any) -> dict[str, Any]:
    """Return a pooling layer's keywords for `max_pool`."""
    return {name: getattr(layer, name) for name in ("padding", "dilation", "ceil_mode")}


def is_two_by_two_layer(layer: nn.Module) -> bool:
    """Tell whether a layer takes the maximum of adjacent 2 x 2 windows, without padding."""
    return type(layer) is nn.MaxPool2d and _is_two_by_two(
        layer.kernel_size, layer.stride, get_pool_settings(layer)
    )


def _is_two_by_two(kernel_size: Any, stride: Any, settings: dict[str, Any]) -> bool:
    return (
        kernel_size in _SIZE_TWO
        and stride in (None, *_SIZE_TWO)
        and settings.get("dilation", 1) == 1
        and not any(settings[name] for name in settings.keys() - {"dilation"})
    )
