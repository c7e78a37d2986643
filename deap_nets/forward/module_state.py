"""The state that calls leave in a module's attributes, and one copy of it for each candidate."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn

from deap_nets.forward.candidate_weights import ParameterSlots
from deap_nets.forward.copying import copy_module
from deap_nets.forward.row_axes import select_rows
from deap_nets.forward.trees import iterate_leaves, list_tensors, map_tensors

# torch's own bookkeeping. Buffers are visited separately.
_INTERNAL_ATTRIBUTES = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"} - {"training"}


def iterate_state(module: nn.Module) -> Iterator[tuple[dict[str, Any], str, str]]:
    """Yield the dict, key and qualified name of each attribute and buffer of each submodule."""
    for prefix, part in module.named_modules():
        for holder in (vars(part), part._buffers):
            for key in list(holder):
                if key not in _INTERNAL_ATTRIBUTES:
                    yield holder, key, f"{prefix}.{key}"


def list_state(module: nn.Module) -> list[Any]:
    """Return the value of each attribute and buffer of each submodule."""
    return [holder[key] for holder, key, _ in iterate_state(module)]


class Snapshot:
    """Detects assignments and in-place writes within a tree of values."""

    def __init__(self, tree: Any) -> None:
        # Holding the leaves prevents the reuse of their ids.
        self._leaves = list(iterate_leaves(tree))
        self._fingerprints = list(map(_compute_fingerprint, self._leaves))

    def is_modified(self, tree: Any) -> bool:
        """Tell whether `tree` differs from the tree that was recorded."""
        return self._fingerprints != list(map(_compute_fingerprint, iterate_leaves(tree)))

    def is_reassigned(self, tree: Any) -> bool:
        """Tell whether `tree` differs by more than in-place writes to its tensors."""
        return list(map(id, self._leaves)) != list(map(id, iterate_leaves(tree)))


def _compute_fingerprint(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return id(leaf), 0 if leaf.is_inference() else leaf._version
    if isinstance(leaf, np.ndarray):
        return leaf.tobytes()
    if isinstance(leaf, deque | set):
        return list(map(_compute_fingerprint, leaf))
    return repr(leaf) if isinstance(leaf, int | float | str) else id(leaf)


def get_state_shapes(module: nn.Module) -> dict[str, list[Any]]:
    """Return the shapes of the tensors in each attribute and buffer."""
    return {
        name: [tensor.shape for tensor in list_tensors(holder[key])]
        for holder, key, name in iterate_state(module)
    }


def map_row_state(
    function: Callable[[Tensor, int], Tensor],
    module: nn.Module,
    previous_shapes: dict[str, Any],
    row_count: int,
) -> None:
    """Replace each tensor that was stored for `row_count` rows by `function(tensor, row_axis)`.

    Attributes that still have their `previous_shapes` are constants, and stay as they are.
    """

    def map_tensor(tensor: Tensor) -> Tensor:
        has_rows = row_count in tensor.shape
        return function(tensor, tensor.shape.index(row_count)) if has_rows else tensor

    shapes = get_state_shapes(module)
    for holder, key, name in iterate_state(module):
        if shapes[name] and shapes[name] != previous_shapes.get(name):
            holder[key] = map_tensors(map_tensor, holder[key])


class Replica:
    """One candidate's copy of a module's state. It shares the module's parameters.

    Args:
        module: The module to copy, whose state may cover the rows of all candidates.
        initial_shapes: `get_state_shapes` of the module before any call.
        index: The index of the candidate.
        candidate_count: The number of candidates.
    """

    def __init__(
        self, module: nn.Module, initial_shapes: dict[str, Any], index: int, candidate_count: int
    ) -> None:
        self.module = copy_module(module, share_parameters=True)
        self.slots = ParameterSlots(self.module)
        self.index, self.candidate_count = index, candidate_count
        # The shapes from before the state was last set for all rows, until it is narrowed.
        self._previous_shapes: dict[str, Any] | None = initial_shapes

    def prepare_shared_update(self) -> None:
        """Announce an update that covers the rows of all candidates, such as `reset(row_count)`."""
        if self._previous_shapes is None:
            self._previous_shapes = get_state_shapes(self.module)

    def narrow_state(self, row_count: int) -> None:
        """Keep this candidate's rows of the state that was set for all `row_count` rows."""

        def narrow_tensor(tensor: Tensor, axis: int) -> Tensor:
            return select_rows(tensor, axis, self.index, self.candidate_count).clone()

        if self._previous_shapes is not None:
            map_row_state(narrow_tensor, self.module, self._previous_shapes, row_count)
            self._previous_shapes = None
