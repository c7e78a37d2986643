"""Which axis of each input and output holds the rows that are split among the candidates."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from deap_nets.errors import InputError
from deap_nets.forward.trees import iterate_leaves, list_tensors, map_leaves, replace_tensors

# The most assignments of input axes that are tried for one call.
MAX_AXIS_ASSIGNMENTS = 16


class OutputAxis(NamedTuple):
    """The axis on which candidates' outputs are concatenated, or stacked if it `is_new`."""

    axis: int
    is_new: bool


@dataclass(frozen=True)
class RowAxes:
    """The row axis of each input tensor (None if it is shared) and of each output."""

    candidate_count: int
    inputs: Sequence[int | None]
    # One for each tensor or `torch.Size` among the outputs.
    outputs: Sequence[OutputAxis] = ()

    def select_inputs(self, arguments: Any, index: int) -> Any:
        """Return the arguments of one candidate."""
        tensors = [
            tensor if axis is None else select_rows(tensor, axis, index, self.candidate_count)
            for tensor, axis in zip(list_tensors(arguments), self.inputs, strict=True)
        ]
        return replace_tensors(arguments, tensors)

    def merge_outputs(self, template: Any, stacked: Sequence[Tensor]) -> Any:
        """Join the candidates' outputs.

        `template` is one candidate's output, and `stacked` holds each of its tensors for all
        candidates, along a leading axis.
        """
        tensors, axes = iter(stacked), iter(self.outputs)

        def merge_leaf(leaf: Any) -> Any:
            if not isinstance(leaf, (Tensor, torch.Size)):
                return leaf
            axis, is_new = next(axes, OutputAxis(0, False))
            if isinstance(leaf, Tensor):
                merged = next(tensors).movedim(0, axis)
                return merged if is_new else merged.flatten(axis, axis + 1)
            if is_new:  # the shape of something without rows, such as an event shape
                return leaf
            return torch.Size([*leaf[:axis], leaf[axis] * self.candidate_count, *leaf[axis + 1 :]])

        return map_leaves(merge_leaf, template)


def select_rows(tensor: Tensor, axis: int, index: int, candidate_count: int) -> Tensor:
    """Return a view of one candidate's share of an axis."""
    size = tensor.shape[axis] // candidate_count
    return tensor.narrow(axis, index * size, size)


def propose_input_axes(
    tensors: Sequence[Tensor], first_axis: int, candidate_count: int
) -> Iterator[list[int | None]]:
    """Yield the possible row axes of the inputs, starting with the first axis of each.

    A recurrent state has its rows on axis 1, and a causal mask has none. Inputs after the first
    get the same axis if they have the same shape and data type.
    """
    row_count, options = tensors[0].shape[first_axis], {}
    for tensor in tensors[1:]:
        axes: list[int | None] = [i for i, size in enumerate(tensor.shape) if size == row_count]
        if tensor.ndim and len(tensor) % candidate_count == 0 and 0 not in axes:
            axes.append(0)
        options[tensor.shape, tensor.dtype] = [*axes, None]
    for choice in islice(product(*options.values()), MAX_AXIS_ASSIGNMENTS):
        chosen = dict(zip(options, choice, strict=True))
        yield [first_axis, *(chosen[tensor.shape, tensor.dtype] for tensor in tensors[1:])]


def list_shapes(outputs: Any) -> list[torch.Size]:
    """Return the shapes of the leaves that `RowAxes.outputs` describes."""
    leaves = [leaf for leaf in iterate_leaves(outputs) if isinstance(leaf, (Tensor, torch.Size))]
    return [leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in leaves]


def find_output_axis(whole: torch.Size, part: torch.Size, candidate_count: int) -> OutputAxis:
    """Compare an output's shape for all rows with its shape for one candidate's rows."""
    for axis, size in enumerate(whole):
        if len(whole) == len(part) and size == part[axis] * candidate_count:
            return OutputAxis(axis, False)
        if size == candidate_count and whole[:axis] + whole[axis + 1 :] == part:
            return OutputAxis(axis, True)  # the module squeezed a single row
    return OutputAxis(0, whole == part or not part)


def stack_outputs(outputs: Sequence[Any], padding_value: int | None) -> list[Tensor]:
    """Stack each tensor of the candidates' outputs. Shorter token sequences are padded.

    Raises:
        InputError: If the outputs differ in anything but the values of their tensors.
    """
    descriptions = {
        repr([leaf.ndim if isinstance(leaf, Tensor) else leaf for leaf in iterate_leaves(each)])
        for each in outputs
    }
    if len(descriptions) > 1:
        raise InputError(
            "The candidates' outputs cannot be joined, since they differ in structure or in "
            "values that are not tensors. Return tensors only."
        )
    stacked = []
    for parts in zip(*map(list_tensors, outputs), strict=True):
        if padding_value is not None and parts[0].dtype == torch.int64 and parts[0].ndim == 2:
            length = max(part.shape[1] for part in parts)
            parts = tuple(F.pad(p, (0, length - p.shape[1]), value=padding_value) for p in parts)
        stacked.append(torch.stack(parts))
    return stacked
