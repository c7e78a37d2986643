"""Built-in models by name, and the user's models by import path."""

import importlib
import sys
from collections.abc import Sequence
from itertools import pairwise
from math import prod
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from deap_nets.config import Config
from deap_nets.errors import InputError, build_unknown_name_error
from deap_nets.forward.copying import copy_module
from deap_nets.forward.layers import Heaviside, Reshape
from deap_nets.system.devices import seed_torch_temporarily
from deap_nets.system.memory import require_memory

DEFAULT_HIDDEN = {"linear": (), "mlp": (64,), "heaviside": (128,), "cnn": (8, 16)}


def require_known(name: str) -> None:
    """Raise an error for a name that `build_model` does not know."""
    if name not in DEFAULT_HIDDEN:
        raise build_unknown_name_error("model", name, [*DEFAULT_HIDDEN, "package.module:factory"])


def require_buildable(model: nn.Module | str, config: Config) -> None:
    """Raise an error for an unknown name, or for `hidden` with the user's own model."""
    if config.hidden and (not isinstance(model, str) or ":" in model):
        raise InputError("hidden sets the sizes of mlp, heaviside or cnn, not of your own model.")
    if isinstance(model, str) and ":" not in model:
        require_known(model)


def resolve_model(
    model: nn.Module | str, data: Any, config: Config, shape: Any = None
) -> nn.Module:
    """Return the module that a user names or passes, with the `weights` in the options.

    A built-in model has `data.outputs` outputs, and inputs of `shape` or else of `data.shape`.
    """
    require_buildable(model, config)
    with seed_torch_temporarily(config.seed):
        if not isinstance(model, str):
            built = copy_module(model) if config.weights else model
        elif ":" in model:
            built = import_model(model)
        else:
            image, hidden = getattr(data.transform, "image", None), config.hidden
            built = build_model(model, shape or data.shape, data.outputs, hidden, image)
    if config.weights:
        load_weights(built, Path(config.weights).expanduser())
    return built


def build_model(
    name: str,
    shape: tuple[int, ...],
    outputs: int,
    hidden: Sequence[int] | None = None,
    image: tuple[int, int, int] | None = None,
) -> nn.Sequential:
    """Build linear, mlp, heaviside or cnn for rows of `shape`.

    >>> [type(layer).__name__ for layer in build_model("heaviside", (64,), 10)]
    ['Flatten', 'Linear', 'Heaviside', 'Linear']

    Args:
        name: "linear", "mlp", "heaviside" or "cnn".
        shape: The shape of one row of inputs.
        outputs: The number of outputs.
        hidden: The width of each hidden layer, or the channels of each block of "cnn".
        image: The channels, height and width as which "cnn" reads flat rows.

    Returns:
        The untrained model.

    Raises:
        InputError: The name is unknown, or the sizes suit neither the model nor the memory.
    """
    require_known(name)
    if name == "linear" and hidden:
        raise InputError("The linear model has no hidden layers. Use mlp, or leave hidden out.")
    hidden = hidden or DEFAULT_HIDDEN[name]
    widths = [image[0] if name == "cnn" and image else prod(shape), *hidden]
    weights = sum(a * b for a, b in pairwise([*widths, outputs])) * (25 if name == "cnn" else 1)
    require_memory(weights * 16, f"A model of about {weights:,} weights", "Use smaller layers.")
    if name == "cnn":
        return _build_cnn(shape, image or shape, hidden, outputs)
    layers: list[nn.Module] = [nn.Flatten()]
    for input_size, output_size in pairwise(widths):
        layers += [nn.Linear(input_size, output_size), nn.ReLU() if name == "mlp" else Heaviside()]
    return nn.Sequential(*layers, nn.Linear(widths[-1], outputs))


def _build_cnn(
    shape: tuple[int, ...], image: tuple[int, ...], channels: Sequence[int], outputs: int
) -> nn.Sequential:
    if len(image) != 3 or min(image[1:]) < 2 ** len(channels):
        raise InputError(
            f"This cnn needs images of (channels, height, width), at least {2 ** len(channels)} "
            f"pixels a side; rows have the shape {shape}."
        )
    layers: list[nn.Module] = [] if shape == image else [Reshape(image)]
    height, width = image[1:]
    for block, (input_size, output_size) in enumerate(pairwise([image[0], *channels])):
        # Small images keep their size through a padded 3 x 3 kernel.
        is_large = min(height, width) - 4 >= 2 ** (len(channels) - block + 1)
        convolution = (
            nn.Conv2d(input_size, output_size, 5)
            if is_large
            else nn.Conv2d(input_size, output_size, 3, 1, 1)
        )
        layers += [convolution, nn.ReLU(), nn.MaxPool2d(2)]
        height, width = (height - 4 * is_large) // 2, (width - 4 * is_large) // 2
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels[-1] * height * width, outputs))


def import_model(path: str) -> nn.Module:
    """Call the factory "package.module:factory", from sys.path or the working directory."""
    module_name, _, factory_name = path.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        model = getattr(importlib.import_module(module_name), factory_name)()
    except Exception as error:  # the user's code may raise anything
        raise InputError(
            f"Cannot build the model {path}: {type(error).__name__}: {error}"
        ) from error
    if not isinstance(model, nn.Module):
        raise InputError(f"{path} returned a {type(model).__name__}, not a torch.nn.Module.")
    return model


def load_weights(model: nn.Module, *paths: Path) -> None:
    """Load the state dict that safetensors or `torch.save` files hold together, running no code."""
    try:
        state: dict[str, torch.Tensor] = {}
        for path in paths:
            if path.suffix.lower() == ".safetensors":
                state |= safetensors.torch.load_file(path)
            else:
                state |= torch.load(path, map_location="cpu", weights_only=True)
        _load_tied_state_dict(model, state)
    except Exception as error:  # torch and safetensors raise many types for a wrong file
        files, reason = " with ".join(map(str, paths)), " ".join(str(error).split())[:300]
        raise InputError(f"{files} is not a state dict of this model: {reason}") from error


def _load_tied_state_dict(model: nn.Module, state: dict[str, torch.Tensor]) -> None:
    """Load a state dict that may hold tied weights under only one of their names."""
    missing, unexpected = model.load_state_dict(state, strict=False)
    tensors = {
        name: tensor for name, tensor in model.state_dict().items() if torch.is_tensor(tensor)
    }
    storages = {name: (tensor.data_ptr(), tensor.numel()) for name, tensor in tensors.items()}
    filled = {storages[name] for name in storages.keys() & state}
    missing = [name for name in missing if storages.get(name) not in filled]
    mismatches = {"Missing": missing, "Unexpected": unexpected}
    if missing or unexpected:
        raise ValueError(" ".join(f"{k} keys: {', '.join(v)}." for k, v in mismatches.items() if v))
