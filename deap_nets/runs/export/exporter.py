"""The steps of an export: build the pipeline, trace it, verify the serialized model, write it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from deap_nets.data.targets import Target
from deap_nets.data.transforms import Transform
from deap_nets.errors import DeapNetsError, InputError
from deap_nets.forward.copying import copy_module
from deap_nets.forward.tiling import HALF_DTYPES
from deap_nets.problems.supervised.outputs import Link
from deap_nets.runs.export import formats
from deap_nets.runs.export.black_box import EXAMPLE_INPUTS_HINT, BlackBoxPipeline
from deap_nets.runs.export.pipeline import Pipeline
from deap_nets.runs.export.signature import ModelSignature, TensorSpec
from deap_nets.runs.export.state import ExplicitStatePipeline, find_state_layout
from deap_nets.runs.export.supervised import SupervisedPipeline
from deap_nets.system.devices import seed_torch_temporarily
from deap_nets.system.files import write_atomically
from deap_nets.system.randomness import GLOBAL_RNG_LOCK

TRACED_BATCH_SIZE = 3
VERIFIED_BATCH_SIZES = (1, 7)
# A recurrent model is verified on this many consecutive steps.
VERIFIED_STEP_COUNT = 4
# The allowed difference in a floating-point output, relative to its largest magnitude.
RELATIVE_TOLERANCE = 1e-3


class TrainedModel(Protocol):
    """The attributes of a `Result` that an export reads."""

    transform: Transform
    target: Target
    link: Link

    @property
    def model(self) -> nn.Module: ...


def export_model(
    result: TrainedModel, path: str | Path, example_inputs: Any = None
) -> ModelSignature:
    """Write a result's model with its preprocessing and postprocessing, for any batch size.

    Args:
        result: The result of a run.
        path: A file name that ends in ".onnx", or in ".pt2" for `torch.export.load`.
        example_inputs: For the model of a black box: a batch of inputs, or a tuple of batches. The
            default is a batch of vectors with the input size of the model's first layer.

    Returns:
        The names, types and shapes of the file's inputs and outputs.

    Raises:
        InputError: The model cannot be traced, or the serialized model's outputs differ from the
            model's. No file is written in either case.
    """
    path = Path(path).expanduser()
    file_format = formats.get_file_format(path.suffix)
    with GLOBAL_RNG_LOCK, seed_torch_temporarily(0), torch.no_grad(), formats.silence_exporters():
        pipeline = _create_pipeline(result, example_inputs)
        hint = EXAMPLE_INPUTS_HINT if isinstance(pipeline, BlackBoxPipeline) else ""
        with _report_failure("The model must accept a batch of any size, but it raised", hint):
            layout = find_state_layout(pipeline)
            inputs = pipeline.sample_inputs(TRACED_BATCH_SIZE)
            signature = _describe_pipeline(pipeline, inputs)
        module: nn.Module = pipeline
        initial_state = None
        if layout.tensors:
            module = ExplicitStatePipeline(pipeline, layout)
            initial_state = module.create_initial_state(1)
            inputs.append(module.create_initial_state(TRACED_BATCH_SIZE))
            signature = _add_state(signature, initial_state)
        with _report_failure(f"The model cannot be exported as {path.suffix}:"):
            program = formats.trace_module(copy_module(module), inputs, signature)
            signature = _fix_static_axes(signature, formats.get_input_shapes(program))
            content = file_format.serialize(program, signature)
            runner = file_format.load(content)
            for row_count in VERIFIED_BATCH_SIZES:
                _verify_outputs(runner, pipeline, row_count, initial_state)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)
    return signature


def _create_pipeline(result: TrainedModel, example_inputs: Any) -> Pipeline:
    model = copy_module(result.model).cpu().eval().requires_grad_(False)
    if any(parameter.dtype in HALF_DTYPES for parameter in model.parameters()):
        model = model.float()
    is_policy = getattr(result, "is_policy", None)
    if is_policy is False:
        return BlackBoxPipeline(model, example_inputs)
    if example_inputs is not None:
        raise InputError(
            "example_inputs (--input-shape) is only for the model of a black box. "
            "This run has recorded the shape of its inputs."
        )
    if is_policy:
        from deap_nets.runs.export.policy import PolicyPipeline  # needs the extra `control`

        return PolicyPipeline(model)  # type: ignore[arg-type]
    return SupervisedPipeline(model, result.transform, result.target, result.link)


def _describe_pipeline(pipeline: Pipeline, inputs: Sequence[Tensor]) -> ModelSignature:
    outputs = copy_module(pipeline)(*map(torch.clone, inputs))
    descriptions = pipeline.describe_outputs(len(outputs))
    output_specs = [
        TensorSpec.from_example(name, output, description)
        for (name, description), output in zip(descriptions.items(), outputs, strict=True)
    ]
    return ModelSignature(pipeline.input_specs, output_specs)


def _add_state(signature: ModelSignature, state: Tensor) -> ModelSignature:
    description = "Zeros at the start of an episode, and then the previous next_state."
    return ModelSignature(
        [*signature.inputs, TensorSpec.from_example("state", state, description)],
        [*signature.outputs, TensorSpec.from_example("next_state", state, "The recurrent state.")],
    )


def _fix_static_axes(signature: ModelSignature, shapes: Sequence[Any]) -> ModelSignature:
    """Replace the name of each input axis whose size the trace has fixed by that size."""
    inputs = [
        spec._replace(
            shape=tuple(
                traced if isinstance(traced, int) else declared
                for traced, declared in zip(shape, spec.shape, strict=True)
            )
        )
        for spec, shape in zip(signature.inputs, shapes, strict=True)
    ]
    return ModelSignature(inputs, signature.outputs)


def _verify_outputs(
    runner: formats.Runner, pipeline: Pipeline, row_count: int, initial_state: Tensor | None
) -> None:
    """Compare consecutive calls of the serialized model with those of the pipeline."""
    pipeline = copy_module(pipeline)
    state = [] if initial_state is None else [initial_state.repeat(row_count, 1)]
    for step in range(VERIFIED_STEP_COUNT):
        inputs = pipeline.sample_inputs(row_count)
        outputs = runner(*map(torch.clone, inputs), *state)
        expected_outputs = pipeline(*inputs)
        state = list(outputs[len(expected_outputs) :])
        for actual, expected in zip(outputs, expected_outputs, strict=False):
            if not _is_close(actual, expected):
                raise InputError(
                    f"The exported model differs from the model in call {step + 1} on a batch of "
                    f"{row_count}, so no file was written. The model may draw random numbers, or "
                    "keep state outside the attributes of its modules."
                )


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape or not expected.is_floating_point():
        return torch.equal(actual, expected)
    magnitude = max(float(expected.nan_to_num(0, 0, 0).abs().max()), 1e-2)
    return actual.allclose(expected, 0, RELATIVE_TOLERANCE * magnitude, equal_nan=True)


@contextmanager
def _report_failure(message: str, hint: str = "") -> Iterator[None]:
    """Convert any exception to an `InputError` that quotes the first line of its root cause."""
    try:
        yield
    except DeapNetsError:
        raise
    except Exception as error:  # the user's module and the exporters raise many types
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"{message} {type(cause).__name__}: {reason:.400}. {hint}".strip()
        ) from error
