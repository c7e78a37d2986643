"""Checks for columns through which a random split leaks the target into the held-out rows."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from deap_nets.data.arrays import Array
from deap_nets.data.names import is_identifier_name
from deap_nets.data.tables import MISSING, Table
from deap_nets.data.tasks import LOW_CARDINALITY
from deap_nets.errors import InputError


def check_recurring_identifiers(table: Table, names: Sequence[str], y: Array) -> list[str]:
    """Look for columns that identify a subject with several rows, such as a patient.

    Args:
        table: The rows that have a target.
        names: The columns to check.
        y: The targets.

    Returns:
        A note for each column that is named as an identifier or that determines the target.

    Raises:
        InputError: A column is named as an identifier and determines the target.
    """
    notes = []
    for name in names:
        is_identifier = is_identifier_name(name)
        if not is_identifier and table.infer_kind(name) != "text":
            continue
        codes, values = table.factorize(name)
        is_present = codes != MISSING
        if not LOW_CARDINALITY < len(values) <= np.count_nonzero(is_present) / 1.5:
            continue
        remedy = f"To score on unseen values, set groups={name!r} (--groups)."
        if not _determines_target(codes[is_present], y[is_present]):
            if is_identifier:
                notes.append(f"The values of {name} recur across the splits. {remedy}")
            continue
        cause = (
            f"Each of the {len(values):,} values of {name} has one target in all its rows, so a "
            "random split leaks the target, and test scores do not hold for unseen values."
        )
        if is_identifier:
            raise InputError(f"{cause} {remedy} To use it as a feature, set keep (--keep).")
        notes.append(f"{cause} {remedy}")
    return notes


def check_row_counters(table: Table, names: Sequence[str], labels: Array, rows: Array) -> None:
    """Refuse a column that counts the rows of a table that is sorted by class.

    Such a column is either a row number, which leaks the class, or a perfect predictor.

    Args:
        table: The rows that have a target.
        names: The numeric feature columns.
        labels: The class of each row.
        rows: Each row's index before the rows without a target were removed.
    """
    if np.count_nonzero(labels[1:] != labels[:-1]) >= len(pd.unique(labels)):
        return
    for name in names:
        offsets = table.parse_numbers(name) - rows
        if offsets[0] in (0, 1) and (offsets == offsets[0]).all():
            raise InputError(
                f"The column {name!r} counts the rows, which are sorted by class. If it is a row "
                "number, set drop (--drop). If it is a predictor, set keep (--keep)."
            )


def _determines_target(codes: Array, y: Array) -> bool:
    representatives = np.empty_like(y, shape=(codes.max() + 1, *y.shape[1:]))
    representatives[codes] = y
    return bool((representatives[codes] == y).all())
