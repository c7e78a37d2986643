"""Copies of modules, and the state that a module's `forward` leaves on it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy, deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from deap_nets.errors import InputError
from deap_nets.genomes.layout import is_selected

HALF_DTYPES = (torch.bfloat16, torch.float16)


def copy_module[Module: nn.Module](module: Module, share_parameters: bool = False) -> Module:
    """Return a deep copy. `deepcopy` refuses pruned weights, stored activations and lazy buffers.

    With `share_parameters`, the copy refers to the original's parameter objects.
    """
    shared = module.parameters() if share_parameters else ()
    return _copy_with_parameters(module, {id(parameter): parameter for parameter in shared})


def copy_with_values[Module: nn.Module](module: Module, values: Mapping[str, Tensor]) -> Module:
    """Return a copy in which the named parameters use the memory of `values`."""
    originals = {name: module.get_parameter(name) for name in values}
    replacements = {
        id(original): nn.Parameter(values[name].detach(), original.requires_grad)
        for name, original in originals.items()
    }
    return _copy_with_parameters(module, replacements)


def copy_evolving_part[Module: nn.Module](module: Module, patterns: Sequence[str] | None) -> Module:
    """Return a copy that shares the memory of the parameters that `patterns` leaves frozen.

    The copy may be moved or cast, but nothing may write to those parameters.
    """
    frozen = {
        name: parameter
        for name, parameter in get_shareable_parameters(module).items()
        if not (parameter.requires_grad and is_selected(name, patterns))
    }
    return copy_with_values(module, frozen)


def copy_to_cpu[Module: nn.Module](
    module: Module,
    values: Mapping[str, Tensor],
    dtypes: Mapping[str, torch.dtype],
    is_independent: bool,
) -> Module:
    """Return a copy on the CPU, without an intermediate copy on the module's device.

    Args:
        module: The module to copy.
        values: New values for some parameters.
        dtypes: New types for some parameters and buffers, as from `upcast_half_precision`.
        is_independent: Whether to copy even the parameters that need no conversion.
    """
    copies = {
        name: values.get(name, each)
        .detach()
        .to("cpu", dtypes.get(name, each.dtype), copy=is_independent)
        for name, each in module.named_parameters()
        if name in values or type(each) is nn.Parameter
    }
    duplicate = copy_with_values(module, copies).cpu()
    for name, buffer in duplicate.named_buffers():
        buffer.data = buffer.to(dtypes.get(name, buffer.dtype))
    return duplicate


def get_shareable_parameters(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters that are plain tensors, and so not lazy or quantised ones."""
    return {
        name: parameter
        for name, parameter in module.named_parameters()
        if type(parameter) is nn.Parameter and not parameter.is_inference()
    }


def upcast_half_precision(module: nn.Module) -> dict[str, torch.dtype]:
    """Convert 16-bit parameters and buffers to float32, and return their former types by name."""
    dtypes = {}
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if tensor.dtype in HALF_DTYPES:
            dtypes[name], tensor.data = tensor.dtype, tensor.data.float()
    return dtypes


def _copy_with_parameters[Module: nn.Module](module: Module, memo: Mapping[int, Tensor]) -> Module:
    """Return a deep copy in which `memo` replaces parameters by their `id`."""
    values = [
        value for container in _iterate_containers(module) for _, value in _list_items(container)
    ]
    computed = {
        id(value): value.detach().clone()
        for value in values
        if isinstance(value, Tensor) and not value.is_leaf
    }
    computed |= {
        id(value): nn.UninitializedBuffer()
        for value in module.buffers()
        if isinstance(value, nn.UninitializedBuffer)
    }
    computed |= memo
    try:
        with torch.inference_mode(False), torch.no_grad():
            duplicate = deepcopy(module, computed)
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"The model cannot be copied ({str(error).splitlines()[0]:.200}). "
            "Remove the attribute that copy.deepcopy refuses."
        ) from error
    for part in duplicate.modules():
        # snntorch resets only the neurons that are registered in `instances`.
        if hasattr(part, "reset_mem") and hasattr(part, "instances"):
            part.instances.append(part)  # type: ignore[operator, union-attr]
            part.reset_mem()  # type: ignore[operator]
    return duplicate


@torch.no_grad()
def refresh_weights(module: nn.Module) -> None:
    """Compute the `weight` of pruned and normalised layers without waiting for a call."""
    for part in module.modules():
        for hook in part._forward_pre_hooks.values():
            if isinstance(hook, BasePruningMethod | WeightNorm | SpectralNorm):
                hook(part, ())


@contextmanager
def preserve_state(module: nn.Module) -> Iterator[None]:
    """Undo whatever the block does to the module's attributes and buffers."""
    snapshots = [(container, copy(container)) for container in _iterate_containers(module)]
    try:
        for container, contents in snapshots:
            for key, value in _list_items(contents):
                if type(value) is Tensor:  # it may be written to in place
                    container[key] = value.clone()
        yield
    finally:
        for container, contents in snapshots:
            if isinstance(container, list):
                container[:] = contents
            else:
                for key in container.keys() - contents.keys():
                    del container[key]
                container.update(contents)


def list_state_versions(module: nn.Module) -> list[tuple[Any, int]]:
    """Return each value that the module holds, with its version counter if it is a tensor."""
    values = [
        value for container in _iterate_containers(module) for _, value in _list_items(container)
    ]
    return [(value, value._version if type(value) is Tensor else 0) for value in values]


def _iterate_containers(module: nn.Module) -> Iterator[Any]:
    """Yield each dict and list in which a submodule may keep state."""
    for part in module.modules():
        yield vars(part)
        # Running statistics change only during calibration, whose result must persist.
        skipped = ["_parameters", "_modules", *["_buffers"] * isinstance(part, _BatchNorm)]
        for name, value in list(vars(part).items()):
            if type(value) in (list, dict) and name not in skipped:
                yield value


def _list_items(container: Any) -> list[tuple[Any, Any]]:
    return list(enumerate(container) if isinstance(container, list) else container.items())
