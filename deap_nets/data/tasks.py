"""Whether a target of whole numbers holds class codes or measurements."""

import numpy as np

from deap_nets.data.arrays import Array
from deap_nets.data.names import split_words
from deap_nets.data.options import Task
from deap_nets.errors import InputError

MAX_CLASSES = 10_000
# A target or column with at most this many distinct values has low cardinality.
LOW_CARDINALITY = 20

_CLASS_NOUNS = {"category", "class", "cluster", "code", "id", "type", "zip"}
_QUANTITY_NOUNS = {"age", "amount", "cnt", "cost", "count", "duration", "income"}
_QUANTITY_NOUNS |= {"price", "qty", "quantity", "salary", "sales", "total", "visits", "weight"}


def get_class_limit(row_count: int) -> int:
    """Return the largest number of classes that `row_count` rows may have."""
    return min(MAX_CLASSES, max(LOW_CARDINALITY, row_count // 2))


def infer_task(y: Array, name: str = "") -> Task:
    """Return the task of a target that has one whole number for each row.

    Args:
        y: The target's values.
        name: Its column's name. It decides only where the values are ambiguous.

    Raises:
        InputError: The values are ambiguous and the name is too, or the two disagree.
    """
    values, counts = np.unique(y, return_counts=True)
    if len(values) <= 2:
        return "classification"
    from_values, from_name = _infer_from_values(values, counts), _infer_from_name(name)
    if from_values and from_name and from_values != from_name:
        cause = f"The name {name!r} suggests {from_name}, but its values suggest {from_values}."
    elif task := from_values or from_name:
        return task
    elif split_words(name) == ["label"] and len(values) <= get_class_limit(len(y)):
        return "classification"
    else:
        cause = "The task is ambiguous."
    raise InputError(
        f"{cause} The target's whole numbers, from {values[0]:.0f} to {values[-1]:.0f}, could be "
        f"measurements or {len(values):,} classes in {len(y):,} rows. Set task (--task) to "
        "'regression' or 'classification'."
    )


def _infer_from_values(values: Array, counts: Array) -> Task | None:
    """Class codes are consecutive and all frequent. Measurements are many, and some are rare."""
    are_frequent = counts.mean() >= 2 and counts.min() >= counts.mean() / 5
    if len(values) <= LOW_CARDINALITY:
        return "classification" if are_frequent or len(values) <= 4 else None
    are_consecutive = values[0] in (-1, 0, 1) and len(values) > 0.9 * (values[-1] - values[0])
    if values.dtype.kind == "f":  # labels are rarely stored as floats
        return None if are_consecutive and are_frequent else "regression"
    if are_consecutive:
        return "classification" if are_frequent else None
    return "regression" if counts.min() == 1 else None


def _infer_from_name(name: str) -> Task | None:
    """Look up the name's head noun: "type" in both "sale_type" and "type_of_sale"."""
    words = split_words(name)
    if "of" in words:
        words = words[: words.index("of")]
    if not words:
        return None
    if words[-1] in _CLASS_NOUNS:
        return "classification"
    return "regression" if words[-1] in _QUANTITY_NOUNS or words[0] in ("n", "num") else None
