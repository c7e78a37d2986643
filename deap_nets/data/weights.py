"""Sample weights and class weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from deap_nets.data.arrays import Array, to_numpy
from deap_nets.data.targets import Target
from deap_nets.errors import InputError, build_unknown_name_error


def to_weights(values: Any, row_count: int, name: str = "sample_weight") -> Array:
    """Return one checked weight for each of `row_count` rows."""
    if isinstance(values, str):
        raise InputError(f"{name} names a column, and this data is no table. Pass the weights.")
    weights = to_numpy(values)
    if weights.shape != (row_count,) or weights.dtype.kind not in "biuf":
        raise InputError(
            f"{name} must hold a number for each of {row_count:,} rows, "
            f"got {weights.dtype} of the shape {weights.shape}."
        )
    if len(invalid := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
        raise InputError(f"{name}[{invalid[0]}] is {weights[invalid[0]]}. Weights are 0 or more.")
    if not weights.any():
        raise InputError(f"Every weight in {name} is zero, so no row would count.")
    return weights.astype(np.float64)


def compute_sample_weights(
    sample_weights: Mapping[str, Any],
    ys: Mapping[str, torch.Tensor],
    target: Target,
    class_weight: Any,
) -> dict[str, torch.Tensor]:
    """Return each weighted split's sample weights times its class weights, scaled to mean 1."""
    weights = {
        name: to_weights(sample_weights[name], len(ys[name]), f"{name} weights")
        for name in sample_weights
    }
    if class_weight is not None:
        factors = _compute_class_weights(class_weight, target, ys["train"], weights.get("train"))
        for name in ("train", "validation"):
            product = weights.get(name, 1.0) * factors[ys[name].numpy()]
            weights[name] = to_weights(product, len(product), f"{name} weights")
    return {
        name: torch.from_numpy(values / values.mean()).float() for name, values in weights.items()
    }


def _compute_class_weights(
    class_weight: Any, target: Target, y: torch.Tensor, weights: Array | None
) -> Array:
    if target.classes is None or target.is_multilabel:
        raise InputError("class_weight needs one class for each row. Use sample_weight.")
    if class_weight == "balanced":
        totals = np.bincount(y.numpy(), weights, len(target.classes))
        return 1 / np.where(totals > 0, totals, np.inf)
    if not isinstance(class_weight, Mapping):
        raise InputError(f"class_weight must be 'balanced' or a dict, got {class_weight!r:.80}.")
    # JSON has only text keys, so the labels in a run directory are strings.
    indices: dict[Any, int] = {}
    for index, label in enumerate(target.classes):
        indices |= {label: index, str(label): index, target.get_class_names()[index]: index}
    factors = np.ones(len(target.classes))
    for label, factor in class_weight.items():
        if label not in indices:
            raise build_unknown_name_error("class", str(label), list(map(str, target.classes)))
        factors[indices[label]] = factor
    return to_weights(factors, len(factors), "class_weight")
