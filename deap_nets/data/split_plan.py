"""The assignment of rows to splits, and the data set that results from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from deap_nets.data.arrays import Array, compute_column_moments, to_numpy
from deap_nets.data.dataset import Dataset
from deap_nets.data.splitting import split_groups, split_in_order, split_rows
from deap_nets.data.targets import Target, fit_target
from deap_nets.data.transforms import Transform
from deap_nets.data.weights import compute_sample_weights, to_weights
from deap_nets.errors import InputError

DEFAULT_FRACTION = 0.2
# The options that take a column's name, or a value for each row.
ROW_OPTIONS = ("sample_weight", "groups", "order_by")


@dataclass
class SplitPlan:
    """The targets of a source's rows, and the split of each row.

    Attributes:
        y: The target of each row.
        target: The meaning of the model's outputs.
        rows: The row indices of each split.
        labels: The text labels that `y` indexes. Sorting millions of strings would be slow.
        shares_target_scale: Whether several targets have one offset and scale, as in format 1.
        weights: The sample weights of the training and validation rows.
        class_weight: The option of that name.
    """

    y: Array
    target: Target
    rows: dict[str, Array]
    labels: list[str] | None = None
    shares_target_scale: bool = False
    weights: dict[str, Array] = field(default_factory=dict)
    class_weight: Any = None

    def copy_splits(self, x: Array) -> dict[str, Array]:
        """Return a copy of each split's rows of `x`."""
        return {name: x.take(rows, axis=0) for name, rows in self.rows.items()}

    def get_order(self) -> Array:
        """Return the row indices of all splits, concatenated."""
        return np.concatenate(list(self.rows.values()))

    def slice_splits(self, x: Array) -> dict[str, Array]:
        """Return a view of each split in `x`, whose rows are in the order of `get_order`."""
        boundaries = np.cumsum([len(rows) for rows in self.rows.values()])[:-1]
        return dict(zip(self.rows, np.split(x, boundaries), strict=True))

    def build_dataset(
        self, xs: dict[str, Any], transform: Transform | None, **ys: Array
    ) -> Dataset:
        """Pair each split's inputs with its targets.

        Regression targets are standardised if the inputs have a `transform`. `ys` holds the
        targets of the splits that the source itself provides.
        """
        ys |= self.copy_splits(self.y)
        target = self.target
        if transform is not None and target.classes is None:
            if ys["train"].ndim == 2 and not self.shares_target_scale:
                mean, scale = compute_column_moments(ys["train"])
                target = replace(target, offset=mean.tolist(), scale=scale.tolist())
            else:
                mean, scale = compute_column_moments(ys["train"].reshape(-1, 1))
                target = replace(target, offset=mean.item(), scale=scale.item())
        splits: dict[str, Any] = {name: (xs[name], ys[name]) for name in xs}
        data = Dataset(**splits, target=target, transform=transform)
        if self.labels:
            data.target = replace(target, classes=self.labels)
        encoded = {name: split.y for name, split in data.splits.items()}
        data.weights = compute_sample_weights(self.weights, encoded, data.target, self.class_weight)
        return data


def build_split_plan(
    y: Array,
    options: Mapping[str, Any],
    predefined: dict[str, Array] | None = None,
    *,
    title: str = "",
    labels: list[str] | None = None,
) -> SplitPlan:
    """Infer the task, and assign the rows of `y` to splits.

    Args:
        y: The target of each row.
        options: The options of `load_data`, with values in place of column names.
        predefined: The targets of the splits that the source itself provides.
        title: The name of the target's column.
        labels: The text labels that `y` indexes.
    """
    predefined = predefined or {}
    target = fit_target(np.concatenate([y, *predefined.values()]), options.get("task"), title)
    if target.classes is not None and len(target.classes) < 2:
        only_label = (labels or target.classes)[0]
        raise InputError(f"Every row has the label {only_label!r}; two classes are needed.")
    fractions = {
        name: fraction
        for name in ("validation", "test")
        if name not in predefined and (fraction := options.get(name, DEFAULT_FRACTION))
    }
    stratify = target.classes is not None and not target.is_multilabel
    strata = y.argmax(axis=1) if stratify and y.ndim == 2 else y
    seed = options.get("split_seed", 0)
    groups, order_keys = (
        to_row_values(options[name], len(y), name) if name in options else None
        for name in ("groups", "order_by")
    )
    if order_keys is not None:
        rows = split_in_order(order_keys, groups, fractions, seed)
    elif groups is not None:
        rows = split_groups(strata, groups, fractions, seed, stratify)
    else:
        rows = split_rows(strata, fractions, seed, stratify)
    plan = SplitPlan(y, target, rows, labels, class_weight=options.get("class_weight"))
    if "sample_weight" in options:
        weights = to_weights(options["sample_weight"], len(y))
        plan.weights = {name: weights[rows[name]] for name in rows if name != "test"}
    return plan


def to_row_values(values: Any, row_count: int, option: str) -> Array:
    """Return the `values` of an option as an array that has one for each row."""
    if isinstance(values, str):
        raise InputError(f"{option} names a column, and this data is no table. Pass the values.")
    array = to_numpy(values)
    if array.shape != (row_count,):
        raise InputError(
            f"{option} must hold a value for each of {row_count:,} rows, got the shape "
            f"{array.shape}."
        )
    return array
