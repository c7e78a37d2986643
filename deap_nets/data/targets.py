"""What a model predicts: classes with their original labels, or numbers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from deap_nets.data.arrays import Array, to_features, to_numpy
from deap_nets.data.options import Task
from deap_nets.data.tasks import MAX_CLASSES, get_class_limit, infer_task
from deap_nets.errors import InputError


@dataclass(frozen=True)
class Target:
    """The meaning of a model's outputs.

    Attributes:
        classes: The label that each output scores, or None for regression.
        offset: A regression output `o` means `o * scale + offset`. A list has one for each output.
        scale: See `offset`.
        names: The display name of each integer label, or the column of each regression output.
        is_multilabel: Whether a row has any number of classes, with a target of 0 or 1 for each.
    """

    classes: list[Any] | None = None
    offset: float | list[float] = 0.0
    scale: float | list[float] = 1.0
    names: list[str] | None = None
    is_multilabel: bool = False

    def get_class_names(self) -> list[str]:
        """Return the display name of each class."""
        names = dict(enumerate(self.names or ()))
        return [names.get(label, str(label)) for label in self.classes or ()]

    def encode(self, y: Array) -> torch.Tensor:
        """Convert labels to output indices, or numbers to the model's units."""
        if self.classes is None:
            return torch.from_numpy(((y - self.offset) / self.scale).astype(np.float32))
        if y.ndim == 2:
            return torch.from_numpy(y.astype(np.int64) if self.is_multilabel else y.argmax(axis=1))
        indices = {label: index for index, label in enumerate(self.classes)}
        labels, codes = np.unique(y, return_inverse=True)
        encoded = np.array([indices[label] for label in labels.tolist()], np.int64)
        return torch.from_numpy(encoded[codes])

    def decode(self, outputs: torch.Tensor) -> Array:
        """Convert a model's outputs to the original labels or numbers."""
        if self.is_multilabel:
            return (outputs > 0).long().numpy(force=True)
        if self.classes is not None:
            return np.array(self.classes)[outputs.argmax(dim=1).numpy(force=True)]
        if isinstance(self.scale, list):
            outputs = outputs.flatten(1)
        numbers = outputs.double().numpy(force=True) * self.scale + self.offset
        return numbers[:, 0] if numbers.shape[1:] == (1,) else numbers

    def compute_probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        """Convert a logit for each class to its probability."""
        return logits.sigmoid() if self.is_multilabel else logits.softmax(dim=1)


def to_targets(values: Any, row_count: int, name: str = "y") -> Array:
    """Return one checked target for each of `row_count` rows."""
    y = to_numpy(values)
    if y.ndim == 0 or len(y) != row_count:
        raise InputError(f"Expected {row_count} rows in {name}, as in x; its shape is {y.shape}.")
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    if y.dtype == object:
        for row, label in enumerate(y.ravel()):
            if not isinstance(label, str | int | float | np.generic) or label != label:
                raise InputError(f"{name}[{row}] is missing or is not a label: {label!r}.")
        y = np.array(y.tolist())
    if y.dtype.kind == "f":
        to_features(y.reshape(row_count, -1), name)
    return y.astype(str) if y.dtype.kind == "S" else y


def fit_target(y: Array, task: Task | None, title: str = "") -> Target:
    """Find the classes in `y`, or that it holds measurements. `title` is its column's name."""
    if task is None and y.dtype.kind in "iuf":
        task = _infer_numeric_task(y, title)
    if task == "regression":
        if y.dtype.kind not in "biuf":
            raise InputError(f"Regression needs a numeric target, got {y.ravel()[0].item()!r}.")
        return Target()
    if y.ndim != 1 or task == "multilabel":
        return _fit_indicator_target(y, task)
    classes = np.unique(y)
    if len(classes) > get_class_limit(len(y)):
        raise InputError(
            f"The target has {len(classes):,} classes in {len(y):,} rows; the limit is half the "
            f"rows, and {MAX_CLASSES:,}. If it is a measurement, set task to 'regression'."
        )
    return Target(classes.tolist())


def _fit_indicator_target(y: Array, task: Task | None) -> Target:
    """Read columns of 0 and 1 as classes if each row has exactly one, and else as labels."""
    if y.ndim != 2 or y.dtype.kind not in "biuf" or not np.isin(y, (0, 1)).all():
        raise InputError(
            f"Expected one label for each row, or a column of 0 and 1 for each label; got the "
            f"shape {y.shape}. For measurements, set task to 'regression'."
        )
    is_one_hot = task != "multilabel" and bool((y.sum(axis=1) == 1).all())
    return Target(list(range(y.shape[1])), is_multilabel=not is_one_hot)


def _infer_numeric_task(y: Array, title: str) -> Task:
    if y.dtype.kind == "f" and (y.ndim > 2 or (y != y.round()).any()):
        return "regression"
    if y.ndim > 1:
        return "classification" if np.isin(y, (0, 1)).all() else "regression"
    return infer_task(y, title)
