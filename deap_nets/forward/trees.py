"""Traverse nested arguments, outputs and module state.

Unlike torch's pytrees, these functions also enter unregistered objects, such as a distribution or
a key-value cache.
"""

from collections.abc import Callable, Iterable, Iterator
from copy import copy
from enum import Enum
from types import ModuleType
from typing import Any

import torch
from torch import Tensor


def iterate_leaves(tree: Any, ancestors: tuple[int, ...] = ()) -> Iterator[Any]:
    """Yield each value that is not a container, in the order that `map_leaves` visits them."""
    children = _get_children(tree)
    if children is None or id(tree) in ancestors:
        yield tree
        return
    for _, child in children:
        yield from iterate_leaves(child, (*ancestors, id(tree)))


def list_tensors(tree: Any) -> list[Tensor]:
    """Return the leaves that are tensors."""
    return [leaf for leaf in iterate_leaves(tree) if isinstance(leaf, Tensor)]


def map_leaves(function: Callable[[Any], Any], tree: Any, ancestors: tuple[int, ...] = ()) -> Any:
    """Return a copy of the containers in `tree`, with `function` applied to each leaf."""
    children = _get_children(tree)
    if children is None or id(tree) in ancestors:
        return function(tree)
    mapped = {key: map_leaves(function, child, (*ancestors, id(tree))) for key, child in children}
    if isinstance(tree, tuple):
        return getattr(type(tree), "_make", type(tree))(list(mapped.values()))
    result = copy(tree)
    contents = result if isinstance(tree, list | dict) else vars(result)
    for key, value in mapped.items():
        contents[key] = value
    return result


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Return a copy of the containers in `tree`, with `function` applied to each tensor."""
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def replace_tensors(tree: Any, tensors: Iterable[Tensor]) -> Any:
    """Return a copy of `tree` that holds `tensors`, in the order of `list_tensors`."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), tree)


def _get_children(tree: Any) -> Iterable[tuple[Any, Any]] | None:
    """Return a container's keys and values, or None for a leaf."""
    if isinstance(tree, (Tensor, torch.Size, Enum, ModuleType)):
        return None
    if isinstance(tree, (tuple, list)):
        return enumerate(tree)
    if isinstance(tree, dict):
        return tree.items()
    return vars(tree).items() if hasattr(tree, "__dict__") and not callable(tree) else None
