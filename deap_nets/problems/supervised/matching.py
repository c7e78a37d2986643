"""Match a data set to a model's inputs and outputs, or say why they do not fit."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, product
from math import prod

import torch
from torch import Tensor, nn

from deap_nets.data.dataset import Dataset, Split
from deap_nets.data.targets import Target
from deap_nets.data.transforms import Integers, MultiInputTransform, Pixels, Standardize, Unchanged
from deap_nets.errors import InputError
from deap_nets.forward.adapting import UnsupportedInputError
from deap_nets.forward.copying import copy_module
from deap_nets.forward.network import Network
from deap_nets.forward.probing import has_embedding
from deap_nets.forward.tiling import run_module
from deap_nets.problems.losses import TorchLoss
from deap_nets.problems.objectives import (
    REGRESSION_OBJECTIVES,
    Objective,
    needs_classes,
    needs_numbers,
)

SAMPLE_ROWS = 7
# A data set holds float32, which represents every integer up to this one.
MAX_EXACT_INTEGER = 2**24
# A model may expect any of its integer inputs as floats. This many combinations are tried.
MAX_DTYPE_COMBINATIONS = 64


def require_dataset(data: object) -> Dataset:
    """Return `data` if it is a Dataset."""
    if not isinstance(data, Dataset):
        raise InputError(f"data must be a Dataset, got {type(data).__name__}. Use load_data(...).")
    return data


def match_inputs(
    model: nn.Module, data: Dataset, device: torch.device, parameters: Sequence[str] | None
) -> tuple[Network, Dataset]:
    """Wrap the model, and return the data in the first form that it can read."""
    errors: list[InputError] = []
    for formatted in _generate_input_formats(model, require_dataset(data)):
        is_multi_input = (
            isinstance(formatted.transform, MultiInputTransform)
            and not formatted.transform.as_matrix
        )
        sample, unpack = formatted.train.x[:SAMPLE_ROWS], formatted.transform.to_model_inputs
        try:
            if is_multi_input or has_embedding(model) or not sample.is_floating_point():
                _check_indices(model, formatted)
            network = Network(
                model, sample.to(device), parameters, unpack if is_multi_input else None
            )
        except InputError as error:
            errors.append(error)
        else:
            return network, formatted
    cause = next(
        (each for each in errors if not isinstance(each, UnsupportedInputError)), errors[0]
    )
    if isinstance(cause, UnsupportedInputError) and has_embedding(model):
        raise InputError(
            f"{cause} An embedding reads whole numbers from 0 to below its size, which have to "
            "come as arrays or in an .npz."
        ) from cause
    raise cause


def reads_integers(model: nn.Module, rows: Tensor) -> bool:
    """Return whether a model reads integer inputs as indices, so that they must not be scaled."""
    model = copy_module(model).cpu().eval()

    def compute_outputs(x: Tensor) -> Tensor | None:
        try:
            return run_module(model, x)
        except InputError:
            return None

    if (exact := compute_outputs(rows.long())) is None:
        return False
    # A model that casts its inputs to integers ignores a fraction.
    shifted = compute_outputs(rows.float() + 0.25)
    return shifted is None or (has_embedding(model) and shifted.equal(exact))


def _generate_input_formats(model: nn.Module, data: Dataset) -> Iterator[Dataset]:
    """Yield the data in each input format that a model may expect, the most likely first."""
    transform = data.transform
    if isinstance(transform, MultiInputTransform):
        choices = [
            [part, *[part.model_copy(update={"dtype": "float32"})] * (part.dtype != "float32")]
            for part in transform.parts
        ]
        for parts in islice(product(*choices), MAX_DTYPE_COMBINATIONS):
            multi_input = MultiInputTransform(
                shape=transform.shape, parts=list(parts), as_matrix=False
            )
            yield data.replace(transform=multi_input)
    elif isinstance(transform, Unchanged | Standardize):
        sample = _recover_integers(data.train.x[:SAMPLE_ROWS], transform)
        # Zeros are valid indices, so invalid ones in the data do not affect the probe.
        if sample is not None and reads_integers(model, sample * 0):
            xs = [_recover_integers(split.x, transform) for split in data.splits.values()]
            if len(integers := [x for x in xs if x is not None]) == len(xs):
                yield data.with_inputs(integers).replace(transform=Integers(shape=data.shape))
                return
    yield data
    if isinstance(transform, Pixels):
        image = transform.image
        yield reshape_inputs(data, (prod(image),) if data.shape == image else image)


def _recover_integers(x: Tensor, transform: Unchanged | Standardize) -> Tensor | None:
    """Return the integers that these rows were before any scaling, or None if they were not."""
    if isinstance(transform, Unchanged):
        return None if x.frac().any() else x.long()
    mean, scale = (x.new_tensor(v, dtype=torch.float64) for v in (transform.mean, transform.scale))
    raw = x * scale + mean
    # Scaled to float32, each value was rounded by half a unit in its last place.
    is_whole = (raw - raw.round()).abs() <= (x * scale).abs() / 2**23 + 1e-6
    return raw.round().long() if is_whole.all() else None


def _check_indices(model: nn.Module, data: Dataset) -> None:
    """Run the model on the CPU with each column's extreme values, to find invalid indices."""
    matrices = [(x, x.flatten(1)) for x, _ in data.splits.values()]
    rows = torch.cat([x[torch.cat([f.argmin(0), f.argmax(0)]).unique()] for x, f in matrices])
    inputs = data.transform.to_model_inputs(rows)
    run_module(copy_module(model).cpu().float().eval(), inputs)
    parts = [inputs] if isinstance(inputs, Tensor) else inputs
    for part in parts.values() if isinstance(parts, dict) else parts:
        if part.dtype == torch.int64 and part.abs().max() >= MAX_EXACT_INTEGER:
            raise InputError(
                f"Integer inputs must be below {MAX_EXACT_INTEGER:,}. Number the values from 0, as "
                "numpy.unique(x, return_inverse=True) does."
            )


def reshape_inputs(data: Dataset, shape: tuple[int, ...]) -> Dataset:
    """Return a view of the data with rows of another shape."""
    data = data.with_inputs(split.x.view(-1, *shape) for split in data.splits.values())
    return data.replace(transform=data.transform.model_copy(update={"shape": shape}))


def match_targets(
    data: Dataset, shape: tuple[int, ...], objectives: Sequence[Objective]
) -> Dataset:
    """Return the data with targets that suit outputs of `shape` a row."""
    classes = data.classes
    class_objective_names = [objective.name for objective in objectives if needs_classes(objective)]
    if classes is None and class_objective_names:
        raise InputError(
            f"The objective {class_objective_names[0]} needs class labels, and the target is a "
            "measurement. Use squared-error, or load the data with task set to 'classification'."
        )
    numeric_names = [objective.name for objective in objectives if needs_numbers(objective)]
    has_output_per_class = classes is not None and shape == (len(classes),)
    if (
        has_output_per_class
        and not class_objective_names
        and set(objectives) & set(REGRESSION_OBJECTIVES)
    ):
        return data.with_numeric_targets()
    if data.target.is_multilabel:
        return _validate_multilabel_outputs(data, shape, objectives)
    if has_output_per_class and not set(objectives) & set(REGRESSION_OBJECTIVES):
        return data
    if classes is not None:
        if (
            len(classes) == 2
            and shape in ((), (1,))
            and (class_objective_names or not numeric_names)
        ):
            return data
        if class_objective_names or (len(shape) == 1 and shape[0] > 1 and not numeric_names):
            return _match_class_outputs(data, classes, shape)
        is_number = not isinstance(classes[0], str)
        values = torch.tensor(classes if is_number else range(len(classes)), dtype=torch.float32)
        data = _relabel(data, values, Target())
    count = prod(data.train.y.shape[1:])
    numeric_names += [each.name for each in objectives if isinstance(each.fn, TorchLoss)]
    if numeric_names and prod(shape) != count:
        raise InputError(
            f"{numeric_names[0]} needs {count} output(s) a row, and the model gives {shape}."
        )
    return data


def _validate_multilabel_outputs(
    data: Dataset, shape: tuple[int, ...], objectives: Sequence[Objective]
) -> Dataset:
    if shape != (data.outputs,):
        raise InputError(
            f"The data has {data.outputs} labels, and the model's outputs have the shape {shape} "
            "a row. It needs one output for each label."
        )
    if unsupported := [each.name for each in objectives if each.per_row and needs_classes(each)]:
        raise InputError(
            f"{unsupported[0]} needs one class for each row. Use nn.BCEWithLogitsLoss()."
        )
    return data


def _match_class_outputs(data: Dataset, classes: list, shape: tuple[int, ...]) -> Dataset:
    if shape == (len(classes),):
        return data
    # Labels such as 3, 5 and 8 keep their own outputs in a model that has ten.
    if len(shape) == 1 and shape[0] > 1 and all(label in range(shape[0]) for label in classes):
        target = replace(data.target, classes=list(range(shape[0])))
        return _relabel(data, torch.tensor(classes).long(), target)
    raise InputError(
        f"The data has {len(classes)} classes, from {classes[0]!r} to {classes[-1]!r}, and the "
        f"model's outputs have the shape {shape} a row. It needs one output for each label. "
        "If the target is a measurement, load the data with task set to 'regression'."
    )


def _relabel(data: Dataset, values: torch.Tensor, target: Target) -> Dataset:
    splits = {name: Split(split.x, values[split.y]) for name, split in data.splits.items()}
    return data.replace(splits=splits, target=target)
