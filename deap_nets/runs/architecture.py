"""A model's structure as JSON, so that a run directory opens without running code that it names."""

import inspect
import json
from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from deap_nets.forward.layers import Heaviside, Reshape
from deap_nets.forward.tracing import has_hooks
from deap_nets.models.hub import HubEncoder
from deap_nets.models.recurrent import Elman

Description = dict[str, Any]

_TORCH_MODULE_FILES = (
    *("activation", "batchnorm", "conv", "dropout", "flatten", "linear", "normalization"),
    *("padding", "pooling", "upsampling"),
)
_LAYER_CLASSES: dict[str, Any] = {
    layer_class.__name__: layer_class
    for layer_class in (*vars(nn).values(), Heaviside, Reshape, HubEncoder, Elman)
    if inspect.isclass(layer_class)
    and (
        layer_class.__module__.rpartition(".")[2] in _TORCH_MODULE_FILES
        or "deap_nets" in layer_class.__module__
    )
}


def describe_module(module: nn.Module) -> Description | None:
    """Return JSON that rebuilds a module of stock layers, or None if it has custom code."""
    try:
        description = json.loads(json.dumps(_describe_layer(module)))
        with torch.device("meta"):
            rebuilt = rebuild_module(description)
    except TypeError, AttributeError, ValueError:
        return None
    has_same_shapes = _get_parameter_shapes(rebuilt) == _get_parameter_shapes(module)
    is_same = has_same_shapes and repr(rebuilt) == repr(module)
    return description if is_same and not has_hooks(module) else None


def rebuild_module(description: Description) -> nn.Module:
    """Invert `describe_module`. Raise `ValueError` for a layer that is not in `_LAYER_CLASSES`."""
    name = description["layer"]
    if name == "Sequential":
        parts = description["parts"]
        return nn.Sequential(
            OrderedDict((key, rebuild_module(part)) for key, part in parts.items())
        )
    if name not in _LAYER_CLASSES:
        raise ValueError(f"unknown layer {name!r}")
    keeps_lists = _LAYER_CLASSES[name] is HubEncoder
    arguments = {
        key: tuple(value) if isinstance(value, list) and not keeps_lists else value
        for key, value in description["arguments"].items()
    }
    try:
        return _LAYER_CLASSES[name](**arguments)
    except (TypeError, RuntimeError) as error:
        raise ValueError(f"cannot build {name} from {arguments!r:.120}: {error}") from error


def _describe_layer(module: nn.Module) -> Description:
    layer_class = type(module)
    if layer_class is nn.Sequential:
        parts = {
            key: _describe_layer(part) for key, part in module._modules.items() if part is not None
        }
        return {"layer": "Sequential", "parts": parts}
    if _LAYER_CLASSES.get(layer_class.__name__) is not layer_class:
        raise TypeError(layer_class)
    parameters = inspect.signature(layer_class).parameters
    names = parameters.keys() - {"device", "dtype", "args", "kwargs"}
    arguments = {name: getattr(module, name) for name in sorted(names) if hasattr(module, name)}
    if "bias" in arguments:
        arguments["bias"] = arguments["bias"] is not None
    # Another version of torch may not know an argument, so omit those that have their default.
    explicit = {
        name: value for name, value in arguments.items() if value != parameters[name].default
    }
    return {"layer": layer_class.__name__, "arguments": explicit}


def _get_parameter_shapes(module: nn.Module) -> list[tuple[str, torch.Size]]:
    """Return each parameter's name and shape. Tied parameters appear once, which reveals ties."""
    return [(name, each.shape) for name, each in module.named_parameters()]
