"""Each `Transform` as a torch module, so that an exported model takes raw inputs."""

import json
from typing import Any

import torch
from torch import Tensor, nn

from deap_nets.data import transforms
from deap_nets.data.dates import CYCLE_FEATURE_COUNTS, DAYS_PER_YEAR, Cycle
from deap_nets.data.inputs import pack_inputs
from deap_nets.runs.export.pipeline import encode_one_hot, sample_tensor
from deap_nets.runs.export.signature import BATCH_AXIS, LENGTH_AXIS, TensorSpec


class Preprocessor(nn.Module):
    """Converts raw inputs to a model's inputs. This base class passes them unchanged."""

    def __init__(self, transform: Any) -> None:
        super().__init__()
        self.transform = transform

    def describe_inputs(self) -> list[TensorSpec]:
        """Return the positional arguments of `forward`."""
        return [self._describe_rows("float32", self.transform.shape, "Rows as in training.")]

    def forward(self, *inputs: Tensor) -> Any:
        return inputs[0]

    def sample_inputs(self, row_count: int) -> list[Tensor]:
        """Return random valid inputs."""
        return [sample_tensor(spec, row_count) for spec in self.describe_inputs()]

    def _describe_rows(self, dtype: str, shape: Any, description: str) -> TensorSpec:
        return TensorSpec("input", dtype, (BATCH_AXIS, *shape), description)


class IntegerPreprocessor(Preprocessor):
    """Rows of tokens, of any length that the model accepts."""

    def describe_inputs(self) -> list[TensorSpec]:
        shape = (LENGTH_AXIS, *self.transform.shape[1:]) if self.transform.shape else ()
        return [self._describe_rows("int64", shape, "Integers as in training.")]

    def sample_inputs(self, row_count: int) -> list[Tensor]:
        return [sample_tensor(self.describe_inputs()[0], row_count, self.transform.shape)]


class MultiInputPreprocessor(Preprocessor):
    """One input for each member of a tuple or dict."""

    def describe_inputs(self) -> list[TensorSpec]:
        return [
            TensorSpec(
                f"input.{part.name or index}",
                part.dtype,
                (BATCH_AXIS, *part.shape),
                "Rows as in training.",
            )
            for index, part in enumerate(self.transform.parts)
        ]

    def forward(self, *inputs: Tensor) -> Any:
        if self.transform.as_matrix:
            return torch.cat([part.reshape(part.shape[0], -1).float() for part in inputs], dim=1)
        return pack_inputs(list(inputs), self.transform.parts)


class StandardizingPreprocessor(Preprocessor):
    """Standardizes in float64, as in training."""

    def __init__(self, transform: transforms.Standardize) -> None:
        super().__init__(transform)
        self.mean = nn.Buffer(torch.tensor(transform.mean, dtype=torch.float64))
        self.scale = nn.Buffer(torch.tensor(transform.scale, dtype=torch.float64))

    def describe_inputs(self) -> list[TensorSpec]:
        return [self._describe_rows("float64", self.transform.shape, "Rows in their raw units.")]

    def forward(self, *inputs: Tensor) -> Tensor:
        return ((inputs[0] - self.mean) / self.scale).float()

    def sample_inputs(self, row_count: int) -> list[Tensor]:
        return [self.mean + self.scale * super().sample_inputs(row_count)[0]]


class PixelPreprocessor(Preprocessor):
    """Images with their channels last, as image libraries return them."""

    def describe_inputs(self) -> list[TensorSpec]:
        channels, height, width = self.transform.image
        description = f"Pixels from 0 to {self.transform.brightest:g}, with the channels last."
        return [self._describe_rows("float32", (height, width, channels), description)]

    def forward(self, *inputs: Tensor) -> Tensor:
        pixels = inputs[0].permute(0, 3, 1, 2).contiguous().view(-1, *self.transform.shape)
        return pixels / (self.transform.brightest / 2) - 1

    def sample_inputs(self, row_count: int) -> list[Tensor]:
        return [super().sample_inputs(row_count)[0].sigmoid() * self.transform.brightest]


class TablePreprocessor(Preprocessor):
    """A table as one float64 matrix: its columns of numbers and dates, then its text columns."""

    def __init__(self, transform: transforms.Columns) -> None:
        super().__init__(transform)
        self.column_names = [*transform.numbers, *transform.categories]
        moments = torch.tensor(list(transform.numbers.values()), dtype=torch.float64).view(-1, 2)
        self.mean, self.scale = (nn.Buffer(moment.clone()) for moment in moments.T)
        fills = [transform.fills.get(name, mean) for name, (mean, _) in transform.numbers.items()]
        fills += [
            known.index(str(transform.fills[name])) if name in transform.fills else -1
            for name, known in transform.categories.items()
        ]
        self.fills = nn.Buffer(torch.tensor(fills, dtype=torch.float64))

    def describe_inputs(self) -> list[TensorSpec]:
        meanings = dict.fromkeys(self.transform.numbers, "number")
        meanings |= dict.fromkeys(self.transform.dates, "days since 1970-01-01 UTC")
        for name, known in self.transform.categories.items():
            meanings[name] = f"index in {json.dumps(known, ensure_ascii=False)}, or -1 for others"
        lines = [f"  {index} {name}: {meanings[name]}" for index, name in enumerate(meanings)]
        description = "\n".join(["These columns, with NaN for a missing value:", *lines])
        return [self._describe_rows("float64", [len(meanings)], description)]

    def forward(self, *inputs: Tensor) -> Tensor:
        schema, get_index = self.transform, self.column_names.index
        is_missing = inputs[0].isnan()
        filled = torch.where(is_missing, self.fills, inputs[0])
        features = [(filled[:, : len(schema.numbers)] - self.mean) / self.scale]
        features += [
            encode_one_hot(filled[:, get_index(name)], len(known))
            for name, known in schema.categories.items()
        ]
        features += [
            _encode_cycle(filled[:, get_index(name)] + _to_double(encoding.utc_offset), cycle)
            for name, encoding in schema.dates.items()
            for cycle in encoding.cycles
        ]
        features += [is_missing[:, get_index(name), None] for name in schema.marked]
        return torch.cat([part.float() for part in features if part.shape[1]], dim=1)

    def sample_inputs(self, row_count: int) -> list[Tensor]:
        numbers = self.mean + self.scale * torch.randn(row_count, len(self.mean))
        categories = self.transform.categories.values()
        indices = [torch.randint(-1, len(known), (row_count, 1)) for known in categories]
        table = torch.cat([numbers, *indices], dim=1)
        return [table.masked_fill(torch.rand(table.shape) < 0.1, torch.nan)]


def create_preprocessor(transform: transforms.Transform) -> Preprocessor:
    """Return the module that computes what `transform` does."""
    classes = {
        transforms.Unchanged: Preprocessor,
        transforms.Integers: IntegerPreprocessor,
        transforms.MultiInputTransform: MultiInputPreprocessor,
        transforms.Standardize: StandardizingPreprocessor,
        transforms.Pixels: PixelPreprocessor,
        transforms.Columns: TablePreprocessor,
    }
    return classes[type(transform)](transform)


def _encode_cycle(days: Tensor, cycle: Cycle) -> Tensor:
    """Return the features of `data.dates.write_cycle_features`."""
    if cycle == "week":
        weekday_count = CYCLE_FEATURE_COUNTS[cycle]
        return encode_one_hot(days.floor().long() % weekday_count, weekday_count)
    periods = days / _to_double(DAYS_PER_YEAR) if cycle == "year" else days
    angle = 2 * torch.pi * (periods - periods.floor()).float()
    return torch.stack([angle.sin(), angle.cos()], dim=1)


def _to_double(value: float) -> Tensor:
    """Return a float64 tensor, because the ONNX exporter rounds a Python float to float32."""
    return torch.tensor(value, dtype=torch.float64)
