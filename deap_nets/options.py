"""The options that all algorithms share.

These classes validate keyword arguments, and their docstrings are the text of the command line's
help and of docs/options.md. Each algorithm declares its own options as its dataclass fields.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from os import PathLike
from typing import Annotated, Any, Literal, TypedDict, cast

from pydantic import Field, TypeAdapter, ValidationError

from deap_nets.errors import InputError, build_unknown_name_error

Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Probability = Annotated[float, Field(ge=0, le=1)]
Finite = Annotated[float, Field(allow_inf_nan=False)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
# An operator that follows DEAP's conventions. The command line cannot pass one.
Operator = Callable[..., Any]


class DeviceOptions(TypedDict, total=False):
    """The device that holds the data and evaluates the candidates."""

    device: str
    """The torch device: cpu, cuda, cuda:N or mps. Default: cpu."""


class GenomeOptions(TypedDict, total=False):
    """What is optimised, and how genes represent the model's weights."""

    objectives: Sequence[str | Any]
    """The scores to optimise: loss, softmax-l2, accuracy, balanced-accuracy, f1, auc,
    squared-error, scaled-error, mae, sum-of-squares, nonzeros or, in Python, an Objective."""
    batch_size: Count | Literal["all"] | None
    """The number of rows or episodes on which each candidate is evaluated in a generation."""
    bounds: (
        tuple[Finite, Finite]
        | tuple[float | list[float], float | list[float]]
        | dict[str, tuple[float, float]]
        | None
    )
    """The lowest and the highest value of a gene. Default: no bounds."""
    init: Literal["fresh", "uniform", "model"] | Annotated[list[list[Finite]], Field(min_length=1)]
    """The initial weights: drawn as the layers draw them, drawn uniformly within the bounds, or the
    model's own. Default: model for a trained module, and otherwise fresh."""
    parameters: Sequence[str]
    """The parameters to evolve, by name, submodule or pattern. Default: all trainable ones."""
    conditioning: bool
    """Whether to optimise as if inputs were whitened and targets standardised. Default: on for a
    data set, unless there are bounds, a mask or your own operators."""
    memory_budget: Positive
    """The megabytes of working memory for evaluating one block of candidates. Default: 256."""
    encoding: Literal["real", "binary", "gray", "mask"]
    """The representation of a gene. binary and gray cross and flip bits, and need bounds. mask
    prunes a trained model. Default: real."""
    bits: Count
    """The number of bits for each gene in the binary and gray encodings. Default: 16."""


class OperatorOptions(TypedDict, total=False):
    """The operators of a toolbox, and of the textbook GAs."""

    parents: Literal["roulette", "tournament", "truncation"] | Operator
    """The selection that chooses parents. Default: tournament."""
    crossover: Literal["sbx", "uniform", "none"] | Operator
    """The operator that combines two parents. Default: sbx."""
    crossover_eta: NonNegative
    """The distribution index of SBX. A larger one keeps offspring nearer their parents.
    Default: 20."""
    mutation: Literal["polynomial", "gaussian", "masked"] | Operator
    """The operator that mutates a child. Default: polynomial with bounds, and otherwise
    gaussian."""
    mutation_probability: Probability
    """The probability that a gene mutates. Default: 0.01, or 0.05 under conditioning, and at least
    one gene in each child on average."""
    mutation_size: Positive
    """The standard deviation of gaussian mutation, or the half-width of masked mutation."""
    mutation_eta: NonNegative
    """The distribution index of polynomial mutation. A larger one makes smaller steps.
    Default: 20."""


class ModelOptions(TypedDict, total=False):
    """A model that is given by name, and the frozen backbone below any model."""

    hidden: Sequence[Count]
    """The sizes of the hidden layers of mlp and heaviside, or the channels of cnn."""
    weights: str
    """The path of a safetensors or torch state-dict file with the initial weights."""
    backbone: Any
    """A frozen feature extractor: cnn, autoencoder, a Hugging Face model's name or directory or, in
    Python, a module. none removes a preset's backbone."""
    input_size: Count
    """The side in pixels to which images are resized for a Hugging Face backbone. Default: the
    backbone's own."""
    pretrain_epochs: Count
    """The number of epochs that pre-train the cnn or autoencoder backbone. Default: 8."""
    augmentation: Literal["paper", "shift", "translate", "none"]
    """The augmentation in pre-training. paper flips both ways and converts to greyscale, shift
    mirrors and translates, and translate only translates. Default: shift, or translate if mirroring
    raises the validation loss of a short trial."""
    last_block: bool
    """Whether the last block of the cnn backbone evolves together with the head."""


class WorkerOptions(TypedDict, total=False):
    """The processes that evaluate the candidates."""

    workers: Count
    """The number of workers in a local Dask cluster that the run starts."""
    scheduler: str
    """The address of a Dask scheduler whose workers the run uses."""
    processes: Count
    """The number of processes for islands, black boxes and environments, including the calling
    one. Default: one for each core."""


class BudgetOptions(TypedDict, total=False):
    """When a run stops, and when it writes a checkpoint."""

    generations: Count | None
    """The maximum number of generations: rounds for islands, and epochs for adam. Its default does
    not apply if evaluations or time_limit is given."""
    evaluations: Count | None
    """The number of evaluations after which the current generation is the last. For a black box,
    it is a hard limit on all calls of the function."""
    time_limit: Positive | None
    """The maximum duration in seconds, including set-up and the final report but not the
    preparation of a backbone."""
    patience: Count | None
    """The number of generations without a better validation score after which the run stops."""
    checkpoint_every: NonNegative
    """The seconds between checkpoints. Default: 10, or more if they would take over 2% of the
    time."""


class RunOptions(TypedDict, total=False):
    """The algorithm, the seed and the history of a run."""

    algorithm: Any
    """The algorithm's name or, in Python, an Algorithm. Default: one that suits the problem and
    needs no backpropagation."""
    preset: str
    """A named set of options: blog, paper-{adam,ga,memetic,nsga2,pso} or
    cifar-{ga,memetic,transfer}."""
    seed: Seed | None
    """The seed of all randomness in the run. None draws a seed, which the run directory records.
    Default: 0."""
    log_every: Count
    """The number of generations between validations. Default: an interval that grows during the
    run, or a constant one for noisy scores."""


class ToolboxOptions(GenomeOptions, OperatorOptions, DeviceOptions, total=False):
    """The options of `make_toolbox`."""


class HardwareOptions(DeviceOptions, WorkerOptions, total=False):
    """The device and the processes of a run."""


class ResumeOptions(BudgetOptions, HardwareOptions, total=False):
    """The options that `resume` can change."""


class Options(RunOptions, ResumeOptions, ModelOptions, ToolboxOptions, total=False):
    """The options of `evolve`, apart from the fields of its algorithm."""


# For any other option, None requests the default.
_NULLABLE_OPTIONS = ("batch_size", "bounds", "seed", "backbone")
# These also accept a single value in place of a list.
_LIST_OPTIONS = ("objectives", "parameters", "drop", "hidden")


def validate_options[Schema: Mapping[str, Any]](
    schema: type[Schema], given: Mapping[str, Any]
) -> Schema:
    """Return the options as plain Python values.

    Args:
        schema: A `TypedDict` of the valid options.
        given: The user's keyword arguments.

    Raises:
        InputError: An option is not in `schema`, or has an invalid value.
    """
    values = {}
    for name, value in given.items():
        if name not in schema.__annotations__:
            raise build_unknown_name_error("option", name, sorted(schema.__annotations__))
        value = _to_builtin_types(value)
        if isinstance(value, PathLike) or (name == "device" and value is not None):
            value = str(value)
        if name in _LIST_OPTIONS and value is not None:
            value = list(value) if isinstance(value, list | tuple) else [value]
        if value is not None or name in _NULLABLE_OPTIONS:
            values[name] = value
    try:
        options = _get_type_adapter(schema).validate_python(values)
    except ValidationError as error:
        detail = error.errors()[0]
        name = str(detail["loc"][0])
        raise InputError(f"Cannot use {name}={given[name]!r:.80}. {detail['msg']}.") from None
    return cast(Schema, options)


def _to_builtin_types(value: Any) -> Any:
    """Convert arrays, tensors and individuals to lists, and NumPy scalars to Python numbers."""
    if type(value) in (list, tuple):
        return type(value)(map(_to_builtin_types, value))
    if hasattr(value, "fitness"):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else value


@cache
def _get_type_adapter(schema: type) -> TypeAdapter[Any]:
    return TypeAdapter(schema)
