"""Conversion of Gymnasium spaces to and from JSON, and of observations to arrays."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Space
from gymnasium.vector.utils import batch_space, iterate

from deap_nets.errors import InputError
from deap_nets.genomes.individual import Array


def serialize_space(space: Space) -> dict[str, Any]:
    """Return a space as JSON, without the bounds of a `Box`: a policy stores those as a buffer."""
    match space:
        case Box():
            return {"kind": "Box", "shape": list(space.shape), "dtype": str(space.dtype)}
        case Discrete():
            return {"kind": "Discrete", "n": int(space.n), "start": int(space.start)}
        case MultiDiscrete():
            return {
                "kind": "MultiDiscrete",
                "n": space.nvec.tolist(),
                "start": space.start.tolist(),
            }
        case MultiBinary():
            return {"kind": "MultiBinary", "shape": list(space.shape)}
        case spaces.Dict():
            parts = [[key, serialize_space(subspace)] for key, subspace in space.items()]
            return {"kind": "Dict", "parts": parts}
        case spaces.Tuple():
            return {"kind": "Tuple", "parts": list(map(serialize_space, space))}
    raise InputError(
        f"A policy cannot use a {type(space).__name__} space. Convert it to numbers of a fixed "
        "shape, for example with gymnasium.wrappers.TransformObservation."
    )


def deserialize_space(saved: Mapping[str, Any]) -> Space:
    """Invert `serialize_space`. An optional "dtype" key also applies to discrete spaces."""
    dtype = np.dtype(saved.get("dtype", "int64")).type
    match saved["kind"]:
        case "Box":
            return Box(0, 1, tuple(saved["shape"]), dtype)
        case "Discrete":
            return Discrete(saved["n"], start=saved["start"], dtype=dtype)
        case "MultiDiscrete":
            return MultiDiscrete(saved["n"], start=saved["start"], dtype=dtype)
        case "MultiBinary":
            return MultiBinary(saved["shape"])
        case "Dict":
            return spaces.Dict([(key, deserialize_space(part)) for key, part in saved["parts"]])
        case "Tuple":
            return spaces.Tuple(map(deserialize_space, saved["parts"]))
    raise ValueError(f"unknown space {saved['kind']!r}")


def is_discrete(space: Space) -> bool:
    """Return whether a space contains no `Box`."""
    return not any(isinstance(leaf, Box) for leaf in _iterate_leaves(space))


def get_input_shape(space: Space) -> tuple[int, ...]:
    """Return the shape of one observation in the array from `stack_observations`."""
    return space.shape if _keeps_shape(space) else (spaces.flatdim(space),)  # type: ignore[return-value]


def stack_observations(space: Space, observations: Sequence[Any]) -> Array:
    """Stack observations as float64. Spaces other than `Box` are flattened and one-hot encoded."""
    if not _keeps_shape(space):
        observations = [spaces.flatten(space, observation) for observation in observations]
    return np.array(observations, float)


def validate_observations(space: Space, batch: Any) -> Array:
    """Check and stack a list of observations, or the batch of a vector environment."""
    try:
        if isinstance(space, spaces.Dict | spaces.Tuple) and isinstance(batch, Mapping | tuple):
            batch = list(iterate(batch_space(space), batch))
        stacked = stack_observations(space, batch)
        if stacked.shape[1:] != get_input_shape(space):
            raise ValueError(f"it has the shape {stacked.shape}")
    except (ValueError, TypeError, LookupError) as error:
        raise InputError(
            f"Expected a batch of observations like {serialize_space(space)}, but {error}. "
            "Put a single observation in a list."
        ) from error
    return stacked


def find_one_hot_slices(space: Space) -> list[slice]:
    """Return the slice of a flattened observation that each one-hot subspace occupies."""
    leaves = list(_iterate_leaves(space))
    boundaries = pairwise(accumulate(map(spaces.flatdim, leaves), initial=0))
    return [
        slice(*ends)
        for leaf, ends in zip(leaves, boundaries, strict=True)
        if isinstance(leaf, Discrete | MultiDiscrete)
    ]


def _keeps_shape(space: Space) -> bool:
    return type(space) is Box and bool(space.shape)


def _iterate_leaves(space: Space) -> Iterator[Space]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for subspace in space.values() if isinstance(space, spaces.Dict) else space:
            yield from _iterate_leaves(subspace)
    else:
        yield space
