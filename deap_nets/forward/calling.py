"""One call of a module's method for a block of candidates, on each of the execution paths."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from deap_nets.forward.candidate_weights import Weights, select_candidate
from deap_nets.forward.interception import WeightInterceptor
from deap_nets.forward.module_state import Replica
from deap_nets.forward.row_axes import RowAxes, stack_outputs
from deap_nets.forward.trees import list_tensors, replace_tensors
from deap_nets.forward.vectorization import VectorizedModule

# The positional and the keyword arguments of a call.
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Method:
    """A method of the submodule with the qualified name `submodule`."""

    submodule: str
    name: str

    def call(self, module: nn.Module, arguments: Arguments) -> Any:
        """Call the method on `module`, with the weights that it holds."""
        args, kwargs = arguments
        return getattr(module.get_submodule(self.submodule), self.name)(*args, **kwargs)

    def call_vectorized(
        self, module: VectorizedModule, weights: Weights, arguments: Arguments, axes: RowAxes
    ) -> Any:
        """Return the outputs of all candidates, computed under `vmap`."""
        templates = []

        def call_candidate(*tensors: Tensor) -> list[Tensor]:
            templates.append(self.call(module.module, replace_tensors(arguments, tensors)))
            return list_tensors(templates[0])

        inputs = [
            tensor if axis is None else tensor.unflatten(axis, (axes.candidate_count, -1))
            for tensor, axis in zip(list_tensors(arguments), axes.inputs, strict=True)
        ]
        stacked = module.call(call_candidate, weights, inputs, axes.inputs)
        return axes.merge_outputs(templates[0], stacked)

    def call_intercepted(
        self, module: nn.Module, arguments: Arguments, interceptor: WeightInterceptor
    ) -> Any:
        """Return the outputs of all candidates, computed in one call on all rows."""
        with interceptor:
            outputs = self.call(module, arguments)
        interceptor.check_outputs(outputs)
        return outputs

    def call_replica(
        self, replica: Replica, weights: Weights, arguments: Arguments, axes: RowAxes
    ) -> Any:
        """Return the outputs of one candidate on its own rows."""
        replica.narrow_state(list_tensors(arguments)[0].shape[axes.inputs[0] or 0])
        with replica.slots.substitute(select_candidate(weights, replica.index)):
            return self.call(replica.module, axes.select_inputs(arguments, replica.index))

    def call_replicas(
        self, replicas: Sequence[Replica], weights: Weights, arguments: Arguments, axes: RowAxes
    ) -> Any:
        """Return the outputs of all candidates, computed one candidate at a time."""
        outputs = [self.call_replica(replica, weights, arguments, axes) for replica in replicas]
        padding_value = self._find_padding_token(replicas[0].module, arguments[1])
        return axes.merge_outputs(outputs[0], stack_outputs(outputs, padding_value))

    def _find_padding_token(self, module: nn.Module, kwargs: dict[str, Any]) -> int | None:
        """Return the token that Hugging Face's `generate` appends to finished sequences."""
        if self.name != "generate":
            return None
        owners = kwargs.get("generation_config"), getattr(module, "generation_config", None)
        sources = [kwargs, *(vars(owner) for owner in owners if owner is not None)]
        for key in ("pad_token_id", "eos_token_id"):
            for source in sources:
                if (token := source.get(key)) is not None:
                    return token[0] if isinstance(token, list) else int(token)
        return None
