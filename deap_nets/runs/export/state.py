"""Turn the state that a pipeline keeps between calls into one explicit input and output."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from deap_nets.errors import InputError
from deap_nets.forward.copying import copy_module
from deap_nets.forward.module_state import Snapshot, iterate_state
from deap_nets.forward.trees import list_tensors, map_tensors, replace_tensors
from deap_nets.runs.export.pipeline import Pipeline

# An axis of a state tensor is its batch axis if it has each of these sizes in turn.
PROBE_BATCH_SIZES = (3, 5)
PROBE_STEP_COUNT = 8


class TensorLayout(NamedTuple):
    """The batch axis of a state tensor, and the sizes of its other axes."""

    batch_axis: int
    row_shape: tuple[int, ...]


class StateLayout(NamedTuple):
    """The attributes that calls modify, by qualified name.

    Attributes:
        modified: All of them, including those that only the first call modifies.
        tensors: For those that depend on the inputs, the layout of each tensor that they hold.
    """

    modified: set[str]
    tensors: dict[str, list[TensorLayout]]


class ExplicitStatePipeline(nn.Module):
    """Called as `*outputs, next_state = module(*inputs, state)`, without side effects.

    The state is one matrix with a row for each input row. Its first column is 0 at the start of an
    episode and 1 afterwards, and the other columns hold the pipeline's flattened state tensors.
    A row of zeros therefore restarts that row, whatever the model's own initial state is.
    """

    def __init__(self, pipeline: Pipeline, layout: StateLayout) -> None:
        super().__init__()
        self.pipeline, self.modified_names = pipeline, layout.modified
        self.state_names = list(layout.tensors)
        self.tensor_layouts = [each for layouts in layout.tensors.values() for each in layouts]
        self.column_counts = [1, *(prod(each.row_shape) for each in self.tensor_layouts)]

    def create_initial_state(self, row_count: int) -> Tensor:
        """Return the state at the start of an episode."""
        dtype = next(self.pipeline.parameters()).dtype
        return torch.zeros(row_count, sum(self.column_counts), dtype=dtype)

    def forward(self, *arguments: Tensor) -> tuple[Tensor, ...]:
        *inputs, state = arguments
        slots = {name: (holder, key) for holder, key, name in iterate_state(self.pipeline)}
        originals = {name: holder[key] for name, (holder, key) in slots.items()}
        try:
            for name in self.modified_names & slots.keys():
                holder, key = slots[name]
                holder[key] = map_tensors(torch.clone, holder[key])
            # A traced graph cannot branch on the first column, so it computes both cases.
            first_step = self._run_step(inputs, state.dtype)
            self._write_state(state)
            later_step = self._run_step(inputs, state.dtype)
        finally:
            for holder, key, name in list(iterate_state(self.pipeline)):
                if name in originals:
                    holder[key] = originals[name]
                else:
                    del holder[key]
        return tuple(
            _select_rows(state[:, 0] > 0, later, first)
            for later, first in zip(later_step, first_step, strict=True)
        )

    def _run_step(self, inputs: Sequence[Tensor], state_dtype: torch.dtype) -> list[Tensor]:
        outputs = [output.clone() for output in self.pipeline(*map(torch.clone, inputs))]
        values = _read_attributes(self.pipeline)
        tensors = list_tensors([values[name] for name in self.state_names])
        row_count = inputs[0].shape[0]
        columns = [
            tensor.movedim(layout.batch_axis, 0).reshape(row_count, -1).to(state_dtype)
            for tensor, layout in zip(tensors, self.tensor_layouts, strict=True)
        ]
        return [*outputs, torch.cat([torch.ones(row_count, 1, dtype=state_dtype), *columns], dim=1)]

    def _write_state(self, state: Tensor) -> None:
        """Replace the tensors in the attributes that the first step has created."""
        slots = {name: (holder, key) for holder, key, name in iterate_state(self.pipeline)}
        values = [holder[key] for holder, key in map(slots.__getitem__, self.state_names)]
        _, *parts = state.split(self.column_counts, dim=1)
        tensors = [
            part.reshape(-1, *layout.row_shape)
            .movedim(0, layout.batch_axis)
            .to(previous.dtype)
            .clone(memory_format=torch.contiguous_format)
            for part, layout, previous in zip(
                parts, self.tensor_layouts, list_tensors(values), strict=True
            )
        ]
        for name, value in zip(self.state_names, replace_tensors(values, tensors), strict=True):
            holder, key = slots[name]
            holder[key] = value


def find_state_layout(pipeline: Pipeline) -> StateLayout:
    """Run copies of the pipeline, and find the attributes that its calls modify.

    Raises:
        InputError: If the state is not made of tensors with a fixed size for each row.
    """
    small_batch, large_batch = (_probe_state(pipeline, size) for size in PROBE_BATCH_SIZES)
    tensors = {}
    for name, value in small_batch.items():
        pairs = list(zip(list_tensors(value), list_tensors(large_batch[name]), strict=True))
        if not all(torch.equal(*pair) for pair in pairs):  # otherwise, it is a constant
            tensors[name] = [_find_batch_axis(name, *pair) for pair in pairs]
    return StateLayout(set(small_batch), tensors)


def _probe_state(pipeline: Pipeline, row_count: int) -> dict[str, Any]:
    """Return the attributes that the first call modifies. Later calls must keep their structure."""
    pipeline = copy_module(pipeline)
    first_values = map_tensors(torch.clone, _run_and_read_modified(pipeline, row_count))
    first_structures = _snapshot_attributes(map_tensors(_format_shape, first_values))
    for _ in range(PROBE_STEP_COUNT):
        for name, value in _run_and_read_modified(pipeline, row_count).items():
            structure = first_structures.get(name)
            if structure is None or structure.is_modified(map_tensors(_format_shape, value)):
                raise _build_state_error(name)
            for first, current in zip(*map(list_tensors, (first_values[name], value)), strict=True):
                if row_count not in first.shape and not torch.equal(first, current):
                    raise _build_state_error(name)
    return first_values


def _run_and_read_modified(pipeline: Pipeline, row_count: int) -> dict[str, Any]:
    snapshots = _snapshot_attributes(_read_attributes(pipeline))
    pipeline(*pipeline.sample_inputs(row_count))
    return {
        name: value
        for name, value in _read_attributes(pipeline).items()
        if name not in snapshots or snapshots[name].is_modified(value)
    }


def _read_attributes(module: nn.Module) -> dict[str, Any]:
    return {name: holder[key] for holder, key, name in iterate_state(module)}


def _snapshot_attributes(attributes: dict[str, Any]) -> dict[str, Snapshot]:
    return {name: Snapshot(value) for name, value in attributes.items()}


def _format_shape(tensor: Tensor) -> str:
    return str(tensor.shape)


def _find_batch_axis(name: str, small_batch: Tensor, large_batch: Tensor) -> TensorLayout:
    sizes = list(zip(small_batch.shape, large_batch.shape, strict=False))
    if [(small, large) for small, large in sizes if small != large] != [PROBE_BATCH_SIZES]:
        raise _build_state_error(name)
    row_shape = tuple(small for small, large in sizes if small == large)
    return TensorLayout(sizes.index(PROBE_BATCH_SIZES), row_shape)


def _select_rows(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """Like `torch.where` on rows. ONNX Runtime lacks that operator for bool and small integers."""
    dtype = if_true.dtype if if_true.is_floating_point() else torch.int64
    condition = condition.view(-1, *[1] * (if_true.ndim - 1))
    return torch.where(condition, if_true.to(dtype), if_false.to(dtype)).to(if_true.dtype)


def _build_state_error(name: str) -> InputError:
    return InputError(
        f"The model changes its attribute {name.rpartition('.')[2]!r} between calls, and that "
        "state cannot be exported. Recurrent state must consist of tensors with a fixed shape and "
        "one batch axis, not of Python numbers, NumPy arrays or containers that grow."
    )
