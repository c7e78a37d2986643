"""Conversion of network outputs to valid actions.

`xp` is the array module: torch in a `Policy`, and NumPy during training, where an operation on a
small array costs a tenth as much.
"""

from itertools import pairwise
from types import ModuleType
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Space, flatdim

from deap_nets.errors import InputError
from deap_nets.genomes.individual import Array

# A bound of at least this magnitude, such as the largest float32, is treated as infinite.
INFINITE_BOUND = 1e12
# The same for an integer `Box`. Gymnasium stores an infinite bound as the limit of the dtype.
INFINITE_INTEGER_BOUND = np.iinfo(np.int32).max - 2
# Integer actions are clipped here, so that the cast from float64 to int64 cannot overflow.
MAX_INTEGER_ACTION = 2.0**62


def count_outputs(space: Space) -> int:
    """Return the number of network outputs: one per value, or per choice of a discrete space."""
    if not isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
        raise InputError(
            f"A policy cannot act in a {type(space).__name__} space. Convert it to a Box or a "
            "MultiDiscrete, for example with gymnasium.wrappers.TransformAction."
        )
    return flatdim(space)


def find_unbounded_dimensions(space: Space) -> list[int]:
    """Return the flat indices of the values of a `Box` that lack a lower or an upper bound."""
    if not isinstance(space, Box):
        return []
    threshold = INFINITE_BOUND if space.dtype.kind == "f" else INFINITE_INTEGER_BOUND
    magnitude = np.maximum(-space.low.astype(float), space.high.astype(float))
    return np.flatnonzero((magnitude >= threshold) | ~space.bounded_above).tolist()


def compute_action_limits(space: Space) -> Array:
    """Return the rows (offset, scale, low, high), with a column for each value of a `Box`.

    The outputs -1 and 1 map to the bounds. An unbounded value has the scale 1, and its offset is
    the valid action nearest to 0.
    """
    if not isinstance(space, Box):
        return np.zeros((4, 0))
    low, high = (bound.ravel().astype(float) for bound in (space.low, space.high))
    if space.dtype.kind != "f":
        low, high = np.clip([low, high], -MAX_INTEGER_ACTION, MAX_INTEGER_ACTION)
    start, end, unbounded = low.copy(), high.copy(), find_unbounded_dimensions(space)
    nearest_to_zero = np.clip(0, low, high)[unbounded]
    start[unbounded], end[unbounded] = nearest_to_zero - 1, nearest_to_zero + 1
    return np.array([(start + end) / 2, (end - start) / 2, low, high])


def decode_actions(space: Any, outputs: Any, limits: Any, xp: ModuleType) -> Any:
    """Return a batch of actions for a batch of flat network outputs.

    In `limits`, from `compute_action_limits`, an offset and a scale of None stand for 0 and 1.
    """
    if type(space) is Discrete:
        choices = outputs.argmax(1)
        return choices + int(space.start) if space.start else choices
    if isinstance(space, Box):
        offset, scale, low, high = limits
        actions = outputs if scale is None else outputs * scale + offset
        actions = xp.fmin(xp.fmax(actions, low), high)  # fmax also replaces NaN
        actions = actions if space.dtype.kind == "f" else actions.round()
    elif isinstance(space, MultiBinary):
        actions = outputs > 0
    else:
        segments = zip(pairwise([0, *space.nvec.cumsum()]), space.start.flat, strict=True)
        choices = [outputs[:, begin:end].argmax(1) + int(start) for (begin, end), start in segments]
        actions = xp.stack(choices, 1)
    return actions if len(space.shape) == 1 else actions.reshape(-1, *space.shape)


def cast_actions(space: Space, actions: Array) -> Any:
    """Return a batch of actions in the type that `step` expects."""
    return actions.tolist() if type(space) is Discrete else actions.astype(space.dtype)
