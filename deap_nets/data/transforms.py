"""The conversion of raw inputs to a model's inputs. A transform is saved as JSON with the model."""

from math import prod
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field

from deap_nets.data import images, inputs, npz
from deap_nets.data.arrays import (
    Array,
    compute_column_moments,
    iter_row_chunks,
    to_features,
    to_numpy,
)
from deap_nets.data.schema import DateEncoding, StoredModel, TableSchema
from deap_nets.errors import InputError
from deap_nets.system.memory import require_memory

# Features whose magnitudes differ by more than this factor have different units.
MAX_MAGNITUDE_RATIO = 100
MAGNITUDE_SAMPLE_ROWS = 1000


class _Transform(StoredModel):
    shape: tuple[int, ...]

    def __call__(self, raw: Any) -> Any:
        """Convert raw rows, or the path of a file of them, to a model's inputs."""
        is_path = isinstance(raw, str | Path)
        return self._convert(self._read(Path(raw).expanduser()) if is_path else raw)

    def to_model_inputs(self, x: torch.Tensor) -> Any:
        """Return rows of a data set as the model takes them."""
        return x

    def _read(self, path: Path) -> Any:
        if path.suffix.lower() in npz.SUFFIXES:
            return npz.read_inputs(path)
        from deap_nets.data import table_files  # pandas is slow to import

        return table_files.read_matrix(path, prod(self.shape)).reshape(-1, *self.shape)

    def _convert(self, raw: Any) -> Any:
        return self._validate_rows(raw)

    def _validate_rows(self, raw: Any, dtype: Any = np.float32) -> torch.Tensor:
        x = to_features(raw, dtype=dtype)
        if x.shape[1:] != self.shape:
            raise InputError(f"Expected rows of shape {self.shape}, got {tuple(x.shape[1:])}.")
        return x


class Unchanged(_Transform):
    """Arrays are used as the user passed them."""

    kind: Literal["unchanged"] = "unchanged"


class Integers(_Transform):
    """Whole numbers for a model that reads them as such. Rows of tokens may have any length."""

    kind: Literal["integers"] = "integers"

    def _convert(self, raw: Any) -> torch.Tensor:
        rows = to_numpy(raw)
        if rows.ndim != len(self.shape) + 1:
            raise InputError(f"Expected rows of shape {self.shape}, got {rows.shape[1:]}.")
        return inputs.convert_input(rows, "int64")


class MultiInputTransform(_Transform):
    """A tuple or dict of inputs, which a data set stores as one matrix.

    With `as_matrix`, the model reads that matrix. Otherwise it reads the separate `parts`.
    """

    kind: Literal["several"] = "several"
    parts: list[inputs.Part]
    as_matrix: bool = True

    @classmethod
    def fit(cls, x: Any) -> MultiInputTransform:
        """Describe the inputs in a tuple or dict."""
        parts = inputs.describe_parts(x)
        return cls(shape=(sum(prod(part.shape) for part in parts),), parts=parts)

    def to_model_inputs(self, x: torch.Tensor) -> Any:
        if self.as_matrix:
            return x
        pairs = zip(self.parts, x.split([prod(p.shape) for p in self.parts], dim=1), strict=True)
        tensors = [
            columns.reshape(len(x), *part.shape).to(getattr(torch, part.dtype)).contiguous()
            for part, columns in pairs
        ]
        return inputs.pack_inputs(tensors, self.parts)

    def _read(self, path: Path) -> Any:
        if path.suffix.lower() != ".npz" or self.parts[0].name is None:
            raise InputError("This model has several inputs. In Python, pass them to predict.")
        return npz.read_arrays(path)

    def _convert(self, raw: Any) -> Any:
        if self.as_matrix:
            return inputs.concatenate_inputs(raw, self.parts)
        pairs = zip(self.parts, inputs.select_inputs(raw, self.parts), strict=True)
        return inputs.pack_inputs(
            [inputs.convert_input(x, part.dtype) for part, x in pairs], self.parts
        )


class Standardize(_Transform):
    """Subtracts the training mean, and divides by the training standard deviation.

    `mean` and `scale` are nested lists that broadcast against one row.
    """

    kind: Literal["standardize"] = "standardize"
    mean: list[Any]
    scale: list[Any]

    @classmethod
    def fit(cls, train: Array) -> Standardize:
        """Fit each column of a matrix. Images and sequences are fitted for each unit they hold."""
        axis = 1 if train.ndim == 2 else _find_feature_axis(train)
        if axis is None:
            mean, scale = compute_column_moments(train.reshape(-1, 1))
        else:
            columns = np.moveaxis(train, axis, -1).reshape(-1, train.shape[axis])
            shape = (-1, *[1] * (train.ndim - 1 - axis))
            mean, scale = (moment.reshape(shape) for moment in compute_column_moments(columns))
        return cls(shape=train.shape[1:], mean=mean.tolist(), scale=scale.tolist())

    def scale_into(self, raw: Array, out: Array) -> None:
        """Scale in float64, which keeps the differences within a column such as a timestamp."""
        mean, scale = np.array(self.mean), np.array(self.scale)
        for rows in iter_row_chunks(raw):
            out[rows] = (raw[rows] - mean) / scale

    def _convert(self, raw: Any) -> torch.Tensor:
        rows = to_numpy(raw)
        rows = self._validate_rows(
            rows, np.float32 if rows.dtype == np.float32 else np.float64
        ).numpy()
        x = np.empty(rows.shape, np.float32)
        self.scale_into(rows, x)
        return torch.from_numpy(x)


class Pixels(_Transform):
    """Pixels from 0 to `brightest` become values from -1 to 1, with channels first.

    Image files are resized to `image`. With `crops`, as in versions up to 0.3.0, they are first
    cropped to its aspect ratio.
    """

    kind: Literal["pixels"] = "pixels"
    image: tuple[int, int, int]
    brightest: float = 255.0
    crops: bool = True

    def _read(self, path: Path) -> Any:
        return (
            images.find_images(path)
            if path.is_dir() or images.is_image(path)
            else super()._read(path)
        )

    def _convert(self, raw: Any) -> torch.Tensor:
        if isinstance(raw, list | tuple) and raw and isinstance(raw[0], images.ImageSource):
            raw = images.read_images(raw, self.image, self.crops) * np.float32(self.brightest / 255)
        pixels = to_numpy(raw)
        channels, height, width = self.image
        if pixels.shape[1:] == (height, width):
            pixels = pixels[..., None]
        if pixels.shape[1:] == (height, width, channels):
            pixels = pixels.transpose(0, 3, 1, 2)
        elif pixels.shape[1:] not in (self.image, (prod(self.image),)):
            raise InputError(
                f"Expected images of shape (rows, {height}, {width}, {channels}), "
                f"got {pixels.shape}."
            )
        require_memory(pixels.size * 4, f"Scaling {len(pixels):,} images", "Use fewer or smaller.")
        x = to_features(np.array(pixels, np.float32, order="C")).view(-1, *self.shape)
        if x.min() < 0 or (x.max() <= 1 and x.frac().any()):
            raise InputError(
                f"Expected raw pixels from 0 to {self.brightest:g}; these look scaled already. "
                "Pass inputs that data.transform has made to the model itself."
            )
        return x.div_(self.brightest / 2).sub_(1)


class Columns(_Transform, TableSchema):
    """A table's columns are matched by name. Numbers are standardised, and text is one-hot."""

    def _read(self, path: Path) -> Any:
        return path

    def _convert(self, raw: Any) -> torch.Tensor:
        from deap_nets.data import table_encoding, table_prediction  # pandas is slow to import

        table = table_prediction.read_prediction_table(self, raw)
        return to_features(table_encoding.encode_table(self, table, validate=True))


Transform = Annotated[
    Unchanged | Integers | MultiInputTransform | Standardize | Pixels | Columns,
    Field(discriminator="kind"),
]


def _find_feature_axis(x: Array) -> int | None:
    """Return the axis whose indices have different units, or None if all values share one.

    An index's magnitude is the mean of its absolute non-zero values, so that the dark border of
    an image has the magnitude of its centre.
    """
    sample = np.abs(x[:: max(1, len(x) // MAGNITUDE_SAMPLE_ROWS)].astype(np.float32))
    ratios = {}
    for axis in range(1, x.ndim):
        other_axes = tuple(set(range(x.ndim)) - {axis})
        counts = np.count_nonzero(sample, axis=other_axes)
        magnitudes = sample.sum(axis=other_axes)[counts > 0] / counts[counts > 0]
        ratios[axis] = magnitudes.max() / magnitudes.min() if len(magnitudes) else 1
    axis = max(ratios, key=ratios.__getitem__)
    return axis if ratios[axis] > MAX_MAGNITUDE_RATIO else None


def __getattr__(name: str) -> Any:
    """Resolve the class names in pickles of version 0.3.0."""
    if renamed := {"Several": MultiInputTransform, "Dates": DateEncoding}.get(name):
        return renamed
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
