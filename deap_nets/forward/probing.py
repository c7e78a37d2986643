"""Measure a module's properties by running it on a few rows."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from deap_nets.errors import InputError
from deap_nets.forward.adapting import report_input_errors
from deap_nets.system.devices import use_exact_cudnn

Call = Callable[[Tensor], Tensor]


def probe_module(module: nn.Module, sample: Tensor, call: Call | None = None) -> tuple[Tensor, int]:
    """Return the outputs on a few rows, and the largest output size of a layer for one row.

    `call` replaces the direct call of a module that needs an `Adapter`.
    """
    sizes = [len(sample)]

    def measure(_layer: nn.Module, _inputs: object, output: object) -> None:
        sizes.append(output.numel() if isinstance(output, Tensor) else 0)

    hooks = [layer.register_forward_hook(measure) for layer in module.modules()]
    try:
        with torch.no_grad(), use_exact_cudnn(sample.device), report_input_errors(sample):
            outputs = (call or module)(sample.clone())
    finally:
        for hook in hooks:
            hook.remove()
    if not isinstance(outputs, Tensor) or outputs.shape[:1] != sample.shape[:1]:
        got = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
        raise InputError(f"For {len(sample)} rows the model must return as many; it gave {got}.")
    return outputs, max(sizes) // len(sample)


def mixes_rows(
    module: nn.Module, sample: Tensor, outputs: Tensor, call: Call | None = None
) -> bool:
    """Tell whether a row's output depends on the other rows, so that tiles would change it."""
    return len(sample) > 2 and not outputs_match(
        probe_module(module, sample[:2], call)[0], outputs[:2], 1e-2
    )


def has_embedding(module: nn.Module) -> bool:
    """Tell whether the module has an embedding layer."""
    return any(isinstance(part, nn.Embedding | nn.EmbeddingBag) for part in module.modules())


def outputs_match(actual: Tensor, expected: Tensor, tolerance: float = 1e-4) -> bool:
    """Tell whether two outputs differ by at most `tolerance` times the largest magnitude."""
    limit = tolerance * expected.abs().max()
    return actual.shape == expected.shape and bool((actual - expected).abs().max() <= limit)
