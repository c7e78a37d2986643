"""A module that is called as the user's own, and evaluates a block of candidates in one call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from deap_nets.forward.binding import Binding, BoundModule
from deap_nets.forward.candidate_weights import (
    Parameters,
    convert_parameters,
    iterate_candidates,
)
from deap_nets.forward.module_state import get_state_shapes
from deap_nets.forward.path_selection import CallPlan
from deap_nets.forward.vectorization import VectorizedModule
from deap_nets.genomes.layout import Layout


class PopulationModule:
    """Evaluates `module` with the weights of many candidates.

    The first call of each method, for each kind of arguments, selects the first of these paths that
    reproduces the module's own outputs:

    - "chain": linear layers and activations in sequence, without calling the module;
    - "vmap": the module under `torch.func.vmap`;
    - "intercept": one call on all rows, in which each use of a weight is intercepted;
    - "loop": one candidate at a time.

    Args:
        module: The module, in evaluation mode and on the candidates' device. It is not copied, and
            no call leaves a change in it. Do not use it from another thread during a call.
        layout: The parameters that evolve.
    """

    def __init__(self, module: nn.Module, layout: Layout) -> None:
        self.module, self.layout = module, layout
        self.vectorized = VectorizedModule(module)
        self.initial_shapes = get_state_shapes(module)
        # Hugging Face models branch on tensor values, and keep the rows of a batch independent.
        self.allows_host_reads = any(
            type(part).__module__.startswith("transformers.") for part in module.modules()
        )
        self.plans: dict[Any, CallPlan] = {}

    def bind(self, parameters: Parameters) -> Any:
        """Return a `BoundModule` that starts from the module's initial state.

        Args:
            parameters: Each parameter of the layout, with a leading candidate axis, as from
                `Layout.unpack` or `Noise.parameters`. It must not change while it is bound.
        """
        return BoundModule(Binding(self, parameters), "")

    def bind_shared_inputs(
        self, parameters: Parameters, vectorize: bool
    ) -> Callable[[Tensor], Tensor]:
        """Return the function from rows that all candidates share to outputs (candidates, ...).

        The module must map one tensor to one tensor, and keep no state.

        Args:
            parameters: As for `bind`. Gradients flow back to them.
            vectorize: Whether to use `vmap`, or else to run one candidate at a time.
        """
        weights = convert_parameters(self.module, parameters)

        def call_module(x: Tensor) -> Tensor:
            return self.module(x.clone())  # it may write to its input

        def call_in_loop(x: Tensor) -> Tensor:
            outputs = []
            for values in iterate_candidates(weights):
                with self.vectorized.slots.substitute(values):
                    outputs.append(call_module(x))
            return torch.stack(outputs)

        if vectorize:
            return lambda x: self.vectorized.call(call_module, weights, [x], [None])
        return call_in_loop

    @property
    def paths(self) -> set[str]:
        """The paths that calls have selected so far."""
        return {plan.path for plan in self.plans.values()}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module, self.layout)
