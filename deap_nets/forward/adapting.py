"""Adapt any module to a stateless function from one tensor to one tensor."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from deap_nets.errors import InputError
from deap_nets.forward.copying import list_state_versions, preserve_state
from deap_nets.system.devices import use_exact_cudnn
from deap_nets.system.signatures import get_signature

# Turns rows into a model's several inputs: a tuple or a dict of tensors.
Unpack = Callable[[Tensor], Any]


class UnsupportedInputError(InputError):
    """The model raised an exception on inputs of this shape and type. It may accept others."""


@contextmanager
def report_input_errors(rows: Any) -> Iterator[None]:
    """Convert an exception of the user's module into an `UnsupportedInputError` about `rows`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the user's code may fail in any way
        raise UnsupportedInputError(
            f"The model cannot read rows of {_describe_inputs(rows)}: {error}"
        ) from error


class Adapter:
    """Calls a module with the inputs that it takes, and picks its main output.

    Each call starts from the state that the module had. Outputs of the shape (steps, rows, units),
    such as a spiking network's, are summed over the steps.
    """

    def __init__(self, module: nn.Module, sample: Tensor, unpack: Unpack | None = None) -> None:
        self.module, self.unpack = module, unpack
        inputs = unpack(sample) if unpack else sample
        self.unpacks_arguments = unpack is not None and _accepts_unpacked(module, inputs)
        with torch.no_grad(), use_exact_cudnn(sample.device), report_input_errors(inputs):
            if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
                self._call_module(sample.clone())
            with torch.inference_mode(False), torch.no_grad(), preserve_state(module):
                before = list_state_versions(module)
                whole = self._call_module(sample.clone())
                after = list_state_versions(module)
            self.has_state = [(id(a), n) for a, n in before] != [(id(a), n) for a, n in after]
            self.sums_steps = False
            outputs = _select_main_output(whole)
            if outputs.ndim == 3 and outputs.shape[1] == len(sample):
                longer = self(torch.cat([sample, sample[:1]]))
                self.sums_steps = longer.shape[:2] == (len(outputs), len(sample) + 1)
        self.is_needed = bool(unpack) or self.has_state or self.sums_steps or outputs is not whole

    def __call__(self, x: Tensor) -> Tensor:
        with preserve_state(self.module) if self.has_state else nullcontext():
            outputs = _select_main_output(self._call_module(x))
        return outputs.sum(dim=0) if self.sums_steps else outputs

    def install(self) -> None:
        """Make calls of the module, and of its copies, go through the adapter if it is needed.

        Unlike a wrapping module, this keeps the names of the parameters and the class of each part.
        """
        if self.is_needed:
            vars(self.module)["_call_impl"] = self

    def _call_module(self, x: Tensor) -> Any:
        call: Any = self.module
        if is_adapted(call):
            call = nn.Module._call_impl.__get__(call)
        inputs = self.unpack(x) if self.unpack else x
        if not self.unpacks_arguments:
            return call(inputs)
        return call(**inputs) if isinstance(inputs, Mapping) else call(*inputs)


def is_adapted(module: nn.Module) -> bool:
    """Tell whether an adapter is installed on the module."""
    return "_call_impl" in vars(module)


def remove_adapter(module: nn.Module) -> None:
    """Restore the module's own signature and outputs."""
    vars(module).pop("_call_impl", None)


def _select_main_output(outputs: Any) -> Tensor:
    """Return the `logits`, or else the first of several outputs."""
    if isinstance(outputs, Tensor):
        return outputs
    if isinstance(outputs, Mapping):
        present = [value for value in outputs.values() if value is not None]
        return _select_main_output(outputs.get("logits", present))
    if hasattr(outputs, "logits"):
        return _select_main_output(outputs.logits)
    if isinstance(outputs, tuple | list) and outputs:
        return _select_main_output(outputs[0])
    raise InputError(
        "The model must return a tensor, a tuple or dict of them, or an object with logits; "
        f"it gave {type(outputs).__name__}."
    )


def _accepts_unpacked(module: nn.Module, inputs: Any) -> bool:
    """Tell whether `forward` takes the inputs as separate arguments, or else as one collection."""
    try:
        bind = get_signature(module.forward).bind
        return bool(bind(**inputs) if isinstance(inputs, Mapping) else bind(*inputs))
    except TypeError:
        return False
    except ValueError:  # compiled code has no signature
        return True


def _describe_inputs(rows: Any) -> str:
    if isinstance(rows, Tensor):
        return f"shape {tuple(rows.shape[1:])}" + (
            "" if rows.is_floating_point() else " (integers)"
        )
    if isinstance(rows, Mapping):
        return " and ".join(f"{name} of {_describe_inputs(part)}" for name, part in rows.items())
    return " and ".join(map(_describe_inputs, rows))
