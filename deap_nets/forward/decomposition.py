"""Run torch's fused recurrent and attention calls as plain `F.linear` calls.

A `TorchFunctionMode` sees `nn.LSTM` as one opaque call. To see its linear maps instead, start
`__torch_function__` with:

    if function in FUSED_FUNCTIONS:
        with self:
            return call_decomposed(function, types, args, kwargs)

The fast paths of `nn.MultiheadAttention` and the transformer layers turn themselves off under any
such mode. Recurrent layers pass batch-first inputs to `F.linear`. Attention passes time-first
inputs, and cross-attention passes row slices of `in_proj_weight` and `in_proj_bias`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.overrides import redispatch_function

# The hidden state, followed by the cell state in an LSTM.
State = tuple[Tensor, ...]
# Maps the projected input, the projected hidden state and the state to the next state.
Cell = Callable[[Tensor, Tensor, State], State]


def call_decomposed(function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Return the result of one of `FUSED_FUNCTIONS`, computed from unfused calls."""
    if function is F.multi_head_attention_forward:
        return redispatch_function(function, types, args, kwargs or {})
    return _RECURRENT_FUNCTIONS[function](*args, **(kwargs or {}))


def _step_tanh(from_input: Tensor, from_hidden: Tensor, _state: State) -> State:
    return ((from_input + from_hidden).tanh(),)


def _step_relu(from_input: Tensor, from_hidden: Tensor, _state: State) -> State:
    return ((from_input + from_hidden).relu(),)


def _step_gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    input_reset, input_update, input_new = from_input.chunk(3, dim=-1)
    hidden_reset, hidden_update, hidden_new = from_hidden.chunk(3, dim=-1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return (new + (input_update + hidden_update).sigmoid() * (state[0] - new),)


def _step_lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    input_gate, forget_gate, new, output_gate = (from_input + from_hidden).chunk(4, dim=-1)
    cell_state = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * new.tanh()
    return output_gate.sigmoid() * cell_state.tanh(), cell_state


def _run_cell(
    cell: Cell,
    input: Tensor,
    hx: Tensor | State,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Tensor | State:
    """Compute one step. The parameters are named as in `torch.lstm_cell`."""
    state = (hx,) if isinstance(hx, Tensor) else tuple(hx)
    state = cell(F.linear(input, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
    return state[0] if isinstance(hx, Tensor) else state


def _run_sequence(cell: Cell, x: Tensor, *args: Any) -> State:
    """Dispatch between the padded and the packed overload of `torch.lstm` and its relatives."""
    if isinstance(args[2], bool):
        *settings, batch_first = args
        x, *states = _run_layers(cell, x if batch_first else x.transpose(0, 1), None, *settings)
        return (x if batch_first else x.transpose(0, 1).contiguous(), *states)
    batch_sizes, *settings = args
    x, lengths = pad_packed_sequence(PackedSequence(x, batch_sizes), batch_first=True)
    is_valid = (torch.arange(x.shape[1]) < lengths[:, None]).to(x.device)
    x, *states = _run_layers(cell, x, is_valid, *settings)
    return (pack_padded_sequence(x, lengths, batch_first=True).data, *states)


def _run_layers(
    cell: Cell,
    x: Tensor,
    is_valid: Tensor | None,
    initial_states: Tensor | State,
    parameters: Sequence[Tensor],
    has_biases: bool,
    layer_count: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
) -> State:
    """Return the outputs for inputs (rows, steps, features), followed by the final states."""
    initial = (initial_states,) if isinstance(initial_states, Tensor) else initial_states
    direction_count = 2 if bidirectional else 1
    group_size = len(parameters) // (layer_count * direction_count)
    final_states = []
    for layer in range(layer_count):
        x = F.dropout(x, dropout) if layer and training and dropout else x
        outputs = []
        for direction in range(direction_count):
            index = layer * direction_count + direction
            group: list[Any] = list(parameters[index * group_size : (index + 1) * group_size])
            if not has_biases:
                group[2:2] = None, None
            state = tuple(part[index] for part in initial)
            output, state = _run_direction(cell, x, is_valid, state, direction == 1, *group)
            outputs.append(output)
            final_states.append(state)
        x = torch.cat(outputs, dim=-1) if bidirectional else outputs[0]
    return (x, *(torch.stack(parts) for parts in zip(*final_states, strict=True)))


def _run_direction(
    cell: Cell,
    x: Tensor,
    is_valid: Tensor | None,
    state: State,
    reverse: bool,
    input_weight: Tensor,
    hidden_weight: Tensor,
    input_bias: Tensor | None,
    hidden_bias: Tensor | None,
    projection_weight: Tensor | None = None,
) -> tuple[Tensor, State]:
    """Run one layer in one direction. A row keeps its state at steps where `is_valid` is false."""
    steps = list(enumerate(F.linear(x, input_weight, input_bias).unbind(1)))
    outputs = []
    for step, from_input in reversed(steps) if reverse else steps:
        updated = cell(from_input, F.linear(state[0], hidden_weight, hidden_bias), state)
        if projection_weight is not None:
            updated = (F.linear(updated[0], projection_weight), *updated[1:])
        if is_valid is not None:
            pairs = zip(updated, state, strict=True)
            updated = tuple(torch.where(is_valid[:, step, None], *pair) for pair in pairs)
        state = updated
        outputs.append(state[0])
    return torch.stack(outputs[::-1] if reverse else outputs, dim=1), state


_CELLS = {"rnn_tanh": _step_tanh, "rnn_relu": _step_relu, "gru": _step_gru, "lstm": _step_lstm}
_RECURRENT_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    getattr(torch, name + suffix): partial(run, cell)
    for name, cell in _CELLS.items()
    for suffix, run in (("", _run_sequence), ("_cell", _run_cell))
}
FUSED_FUNCTIONS = frozenset([*_RECURRENT_FUNCTIONS, F.multi_head_attention_forward])
