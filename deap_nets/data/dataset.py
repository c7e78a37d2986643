"""A data set in the form that a model reads."""

import hashlib
from collections.abc import Iterable
from copy import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import one_hot

from deap_nets.data.arrays import to_features
from deap_nets.data.inputs import is_multi_input
from deap_nets.data.options import Task
from deap_nets.data.targets import Target, fit_target, to_targets
from deap_nets.data.tasks import MAX_CLASSES
from deap_nets.data.torch_sources import TORCH_SOURCES, read_torch_source
from deap_nets.data.transforms import MultiInputTransform, Transform, Unchanged
from deap_nets.data.weights import compute_sample_weights
from deap_nets.errors import InputError
from deap_nets.system.pickles import set_public_module

_FINGERPRINTED_FIELDS = {"kind", "mean", "scale", "image", "brightest", "numbers", "categories"}


class Split(NamedTuple):
    """Float32 inputs, and targets: class indices, 0 or 1 for each label, or measurements."""

    x: torch.Tensor
    y: torch.Tensor


@set_public_module
class Dataset:
    """Training, validation and optional test rows, used as given.

    >>> x, y = np.zeros((4, 3)), np.array([0, 1, 0, 1])
    >>> Dataset(train=(x, y), validation=(x, y))
    Dataset(train=4, validation=4, shape=(3,), classes=2)

    A split is `(x, y)`, `(x, y, weights)`, a torch Dataset or a DataLoader, and `x` may be a tuple
    or dict of inputs. Integer labels are the indices of the model's outputs. Text labels are
    numbered in sorted order. `load_data` also makes the splits, and takes any integers.

    Args:
        train: The rows on which candidates are scored.
        validation: The rows that select the returned model.
        test: The rows of the final report.
        task: "classification", "regression" or "multilabel". By default, it is inferred.
        class_weight: A dict of weights by label, or "balanced".
        target: The meaning of the outputs, in place of one that is fitted.
        transform: The conversion that produced the inputs from raw rows.

    Attributes:
        notes: Sentences that report what was imputed, excluded or parsed as dates.
        weights: The sample weights of the splits that have any.
        source: The arguments of `load_data`, if the rows came from a name or a path.
        in_memory: The arguments of `load_data`, if the rows came from Python objects that an
            earlier version may have read differently.

    Raises:
        InputError: A split is malformed, the splits do not match, or the task is ambiguous.
    """

    # Pickles of earlier versions lack these attributes.
    notes: list[str] = []  # noqa: RUF012
    weights: dict[str, torch.Tensor] = {}  # noqa: RUF012
    in_memory: dict[str, Any] | None = None

    def __init__(
        self,
        *,
        train: Any,
        validation: Any,
        test: Any = None,
        task: Task | None = None,
        class_weight: Any = None,
        target: Target | None = None,
        transform: Transform | None = None,
    ) -> None:
        raw_splits = {"train": train, "validation": validation} | (
            {} if test is None else {"test": test}
        )
        xs, ys, multi_input = {}, {}, None
        weights: dict[str, Any] = {}
        for name, split in raw_splits.items():
            pair = read_torch_source(split) if isinstance(split, TORCH_SOURCES) else split
            if not isinstance(pair, tuple | list) or len(pair) not in (2, 3):
                raise InputError(f"{name} must be a pair (x, y), got {type(pair).__name__}.")
            if name == "train" and is_multi_input(*pair[:2]):
                transform = multi_input = MultiInputTransform.fit(pair[0])
            xs[name] = multi_input(pair[0]) if multi_input else to_features(pair[0], f"{name} x")
            weights |= {name: pair[2]} if len(pair) == 3 else {}
            ys[name] = to_targets(pair[1], len(xs[name]), f"{name} y")
            for rows in (xs, ys):
                if rows[name].shape[1:] != rows["train"].shape[1:]:
                    raise InputError(
                        f"Rows of {name} have the shape {tuple(rows[name].shape[1:])}, "
                        f"and rows of train {tuple(rows['train'].shape[1:])}."
                    )
        if len({y.dtype.kind == "U" for y in ys.values()}) > 1:
            raise InputError("Some splits have text labels and others have numbers.")
        self.target = target or _use_labels_as_indices(
            fit_target(np.concatenate(list(ys.values())), task)
        )
        self.splits = {name: Split(xs[name], self.target.encode(ys[name])) for name in raw_splits}
        encoded = {name: split.y for name, split in self.splits.items()}
        self.weights = compute_sample_weights(weights, encoded, self.target, class_weight)
        self.transform = transform or Unchanged(shape=self.shape)
        self.source: dict[str, Any] | None = None
        self.notes = []

    def __getstate__(self) -> dict[str, Any]:
        """Exclude `in_memory`, so that copies and workers do not hold the user's DataFrame."""
        return {name: value for name, value in vars(self).items() if name != "in_memory"}

    @property
    def train(self) -> Split:
        """The rows on which candidates are scored."""
        return self.splits["train"]

    @property
    def validation(self) -> Split:
        """The rows that choose the returned model."""
        return self.splits["validation"]

    @property
    def test(self) -> Split | None:
        """The rows that are read once, for the final figures."""
        return self.splits.get("test")

    @property
    def classes(self) -> list[Any] | None:
        """The original label of each output, or None for regression."""
        return self.target.classes

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one row of inputs."""
        return tuple(self.train.x.shape[1:])

    @property
    def outputs(self) -> int:
        """The number of outputs that a model needs."""
        return len(self.classes) if self.classes else self.train.y[0].numel()

    def replace(self, **attributes: Any) -> Dataset:
        """Return a shallow copy with other `splits`, `target` or `transform`."""
        changed = copy(self)
        vars(changed).update(attributes)
        return changed

    def with_inputs(self, inputs: Iterable[torch.Tensor]) -> Dataset:
        """Return a shallow copy with other inputs for each split."""
        pairs = zip(self.splits.items(), inputs, strict=True)
        return self.replace(splits={name: Split(x, split.y) for (name, split), x in pairs})

    def with_numeric_targets(self) -> Dataset:
        """Return a shallow copy that has a measurement of 0 or 1 for each class."""
        splits = {
            name: Split(x, (y if y.ndim == 2 else one_hot(y, self.outputs)).float())
            for name, (x, y) in self.splits.items()
        }
        return self.replace(splits=splits, target=Target())

    def compute_fingerprint(self) -> str:
        """Return a hash that changes with any value or label."""
        tensors = [tensor.flatten() for split in self.splits.values() for tensor in split]
        tensors += self.weights.values()
        # Scaled values would hide a change of unit, which the transform shows.
        scaling = self.transform.model_dump_json(include=_FINGERPRINTED_FIELDS)
        return compute_digest(tensors, self.classes, self.target.offset, self.target.scale, scaling)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name}={len(split.x)}" for name, split in self.splits.items())
        kind = "regression" if self.classes is None else f"classes={len(self.classes)}"
        return f"Dataset({sizes}, shape={self.shape}, {kind})"


def compute_digest(tensors: Iterable[torch.Tensor], *settings: object) -> str:
    """Return a hash of the values of `tensors` and the `repr` of `settings`."""
    hasher = hashlib.sha256(repr(settings).encode())
    for tensor in tensors:
        hasher.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        hasher.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()[:32]


def _use_labels_as_indices(target: Target) -> Target:
    """Return a target in which each integer label is the index of its output."""
    labels = target.classes
    if labels is None or target.is_multilabel or isinstance(labels[0], str | bool):
        return target
    if labels[0] < 0 or labels[-1] >= MAX_CLASSES or any(label % 1 for label in labels):
        raise InputError(
            f"Labels from {labels[0]} to {labels[-1]} cannot be positions of a model's outputs. "
            "Use load_data((x, y)), which numbers them."
        )
    return Target(list(range(int(labels[-1]) + 1)))
