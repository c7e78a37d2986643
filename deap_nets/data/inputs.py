"""Several inputs for each row, concatenated into one matrix."""

from collections.abc import Mapping
from math import prod
from typing import Any, Literal

import numpy as np
import torch
from pydantic import BaseModel

from deap_nets.data.arrays import Array, to_features, to_numpy
from deap_nets.errors import InputError


class Part(BaseModel):
    """One of a model's inputs. It has a `name` if it came in a dict."""

    name: str | None
    shape: tuple[int, ...]
    dtype: Literal["float32", "int64", "bool"]


def is_multi_input(x: Any, y: Any) -> bool:
    """Return whether `x` is a dict or tuple of inputs, as opposed to a sequence of rows."""
    if isinstance(x, Mapping):
        return True
    are_arrays = isinstance(x, tuple | list) and x and all(getattr(part, "ndim", 0) for part in x)
    return bool(are_arrays and to_numpy(y).shape[:1] == (len(x[0]),) != (len(x),))


def describe_parts(x: Any) -> list[Part]:
    """Return the name, the shape of a row and the type of each input."""
    dtypes: dict[str, Any] = {"i": "int64", "u": "int64", "b": "bool"}
    names = list(x) if isinstance(x, Mapping) else [None] * len(x)
    return [
        Part(name=name, shape=values.shape[1:], dtype=dtypes.get(values.dtype.kind, "float32"))
        for name, values in zip(names, map(to_numpy, _list_inputs(x)), strict=True)
    ]


def select_inputs(x: Any, parts: list[Part]) -> list[Array]:
    """Return the inputs in the order of `parts`, or raise an error if they do not match."""
    names = [part.name for part in parts if part.name is not None]
    if names and not (isinstance(x, Mapping) and x.keys() >= set(names)):
        raise InputError(f"Expected a dict with the inputs {', '.join(names)}.")
    if not names and not (isinstance(x, tuple | list) and len(x) == len(parts)):
        raise InputError(f"Expected a tuple of {len(parts)} inputs.")
    arrays = [to_numpy(x[key]) for key in names or range(len(parts))]
    if len(lengths := {values.shape[:1] for values in arrays}) != 1 or () in lengths:
        shapes = ", ".join(str(values.shape) for values in arrays)
        raise InputError(f"The inputs must all have the same rows; their shapes are {shapes}.")
    return arrays


def concatenate_inputs(x: Any, parts: list[Part]) -> torch.Tensor:
    """Return one float32 matrix of the inputs."""
    columns = []
    for index, (part, values) in enumerate(zip(parts, select_inputs(x, parts), strict=True)):
        name = f"x[{part.name or index!r}]"
        if values.shape[1:] != part.shape:
            raise InputError(f"Expected rows of shape {part.shape} in {name}: {values.shape[1:]}.")
        columns.append(to_features(values.reshape(len(values), prod(part.shape)), name))
    return torch.cat(columns, dim=1)


def convert_input(values: Array, dtype: str, name: str = "x") -> torch.Tensor:
    """Return finite values as a tensor of that type. Integers must not lose a fraction."""
    flat = to_features(values.reshape(len(values), -1) if values.size else values, name, np.float64)
    if dtype != "float32" and flat.frac().any():
        raise InputError(f"The model reads integers, and {name} holds fractions.")
    return flat.to(getattr(torch, dtype)).view(values.shape)


def pack_inputs(tensors: list[torch.Tensor], parts: list[Part]) -> Any:
    """Return the dict or the tuple that the inputs came in."""
    named = {part.name: tensor for part, tensor in zip(parts, tensors, strict=True)}
    return tuple(tensors) if None in named else named


def _list_inputs(x: Any) -> list[Any]:
    return list(x.values() if isinstance(x, Mapping) else x)
