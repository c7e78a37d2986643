"""The pipeline of a model that was evolved on a black box, which does not define its inputs."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from deap_nets.errors import InputError
from deap_nets.forward.trees import list_tensors
from deap_nets.runs.export.pipeline import Pipeline
from deap_nets.runs.export.signature import TensorSpec
from deap_nets.system.signatures import get_signature

EXAMPLE_INPUTS_HINT = (
    "Pass example_inputs (--input-shape): a batch as the model takes it, or a tuple of batches."
)


class BlackBoxPipeline(Pipeline):
    """Calls the model as it is. A model called as `outputs, state = model(x, state)` is recurrent.

    Args:
        model: The trained model.
        example_inputs: A batch, or a tuple of batches. The default is a batch of vectors with the
            input size of the model's first layer.
    """

    def __init__(self, model: nn.Module, example_inputs: Any) -> None:
        super().__init__()
        self.model = model
        if example_inputs is None:
            example_inputs = torch.randn(16, _get_input_size(model))
        parts = example_inputs if isinstance(example_inputs, tuple) else (example_inputs,)
        self.examples = [_convert_example(part, next(model.parameters()).dtype) for part in parts]
        self.input_specs = [
            TensorSpec.from_example(name, example, "As the model takes it.")
            for name, example in zip(_number_names("input", len(parts)), self.examples, strict=True)
        ]
        self.state_parameter = _find_state_parameter(model, len(parts))
        self.may_omit_parameter = isinstance(example_inputs, tuple)
        self.state: Any = None
        _reset_state(model)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        parameter = self.state_parameter
        passes_state = parameter and (
            self.state is not None or parameter.default is parameter.empty
        )
        outputs = self.model(*inputs, self.state) if passes_state else self.model(*inputs)
        if parameter and isinstance(outputs, tuple):
            outputs, self.state = outputs[0], outputs[1] if len(outputs) == 2 else outputs[1:]
        elif parameter and not self.may_omit_parameter:
            raise InputError(
                f"The parameter {parameter.name!r} of the model's forward may be a recurrent "
                f"state. Pass example_inputs=(x, {parameter.name}) to make it an input, or "
                "example_inputs=(x,) to omit it."
            )
        return tuple(list_tensors(outputs))

    def describe_outputs(self, output_count: int) -> dict[str, str]:
        return dict.fromkeys(_number_names("output", output_count), "As the model returns it.")

    def sample_inputs(self, row_count: int) -> list[Tensor]:
        indices = torch.randint(len(self.examples[0]), (row_count,))
        return [example[indices] for example in self.examples]


def _reset_state(model: nn.Module) -> None:
    """Call each `reset` method that needs no argument, and undo its changes to parameters."""
    parameters = {name: parameter.clone() for name, parameter in model.named_parameters()}
    for module in model.modules():
        if callable(reset := getattr(module, "reset", None)):
            with suppress(TypeError):
                reset()
    model.load_state_dict(parameters, strict=False)


def _get_input_size(model: nn.Module) -> int:
    first_layer = next(part for part in model.modules() if list(part.parameters(recurse=False)))
    if size := getattr(first_layer, "in_features", getattr(first_layer, "input_size", None)):
        return size
    raise InputError(f"The shape of the model's inputs is unknown. {EXAMPLE_INPUTS_HINT}")


def _convert_example(example: Any, float_dtype: torch.dtype) -> Tensor:
    try:
        tensor = example if torch.is_tensor(example) else torch.tensor(np.asarray(example))
        tensor[0]
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(
            f"example_inputs must be a non-empty batch or a tuple of batches, got {example!r:.60}."
        ) from error
    return tensor.detach().to("cpu", float_dtype if tensor.is_floating_point() else None)


def _find_state_parameter(model: nn.Module, input_count: int) -> Any:
    """Return the parameter of `forward` that follows the inputs, unless it is an option."""
    for parameter in list(get_signature(model.forward).parameters.values())[input_count:][:1]:
        is_option = isinstance(parameter.default, bool | str) or (
            isinstance(parameter.default, int | float) and parameter.default
        )
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and not is_option:
            return parameter
    return None


def _number_names(prefix: str, count: int) -> list[str]:
    return [prefix] if count == 1 else [f"{prefix}.{index}" for index in range(count)]
