"""Run a module on any number of rows in bounded memory, one tile of rows at a time."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from deap_nets.forward.adapting import Adapter, report_input_errors
from deap_nets.forward.copying import HALF_DTYPES
from deap_nets.forward.probing import mixes_rows, probe_module
from deap_nets.forward.trees import map_tensors
from deap_nets.system.devices import use_exact_cudnn

# A tile's widest layer has about this many values, which stay in the cache.
TILE_VALUES = 2**21
MIN_TILE_ROWS = 16


def split_into_tiles(rows: int, width: int, values: int = TILE_VALUES) -> list[slice]:
    """Split rows of `width` values each into tiles of up to `values`. Width 0 gives one tile."""
    size = max(MIN_TILE_ROWS, values // width) if width else rows
    size = rows if size >= rows else 2 ** (size.bit_length() - 1)
    # No tile has a single row, since a model's `squeeze` would drop its row axis.
    return [slice(*pair) for pair in pairwise([0, *range(size, rows - 1, size), rows])]


def apply_in_tiles(function: Callable[[Tensor], Tensor], x: Tensor, width: int) -> Tensor:
    """Run a function whose widest step has `width` values a row, a tile at a time."""
    with torch.no_grad(), use_exact_cudnn(x.device):
        first, *later = split_into_tiles(len(x), width, 2 * TILE_VALUES)
        first_outputs = function(x[first].clone())
        out = first_outputs.new_empty(len(x), *first_outputs.shape[1:])
        out[first] = first_outputs
        for tile in later:
            out[tile] = function(x[tile].clone())
    return out


def run_module(module: nn.Module, inputs: Any) -> Tensor:
    """Return a module's main output for any number of rows of a tensor, or a tuple or dict."""
    dtypes = [each.dtype for each in module.parameters() if each.is_floating_point()]
    is_half = any(dtype in HALF_DTYPES for dtype in dtypes[:1])
    if is_half or set(dtypes) == {torch.float64}:
        inputs = map_tensors(lambda x: x.to(dtypes[0]) if x.is_floating_point() else x, inputs)
    unpack, x = None, inputs
    if not isinstance(inputs, Tensor):  # the tiles are then taken from the row indices
        first = next(iter(inputs.values() if isinstance(inputs, Mapping) else inputs))
        unpack, x = partial(_select_rows, inputs), torch.arange(len(first), device=first.device)
    call = Adapter(module, x[:4], unpack)
    outputs, width = probe_module(module, x[:4], call)
    whole = mixes_rows(module, x[:4], outputs, call)
    with report_input_errors(inputs):
        outputs = apply_in_tiles(call, x, 0 if whole else max(width, x[0].numel()))
    return outputs.float() if outputs.dtype in HALF_DTYPES else outputs


def _select_rows(inputs: Any, rows: Tensor) -> Any:
    if isinstance(inputs, Mapping):
        return {name: part[rows] for name, part in inputs.items()}
    return tuple(part[rows] for part in inputs)
