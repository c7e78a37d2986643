"""Finding and parsing a table's target columns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from deap_nets.data.arrays import Array, to_numpy
from deap_nets.data.names import generate_column_names, normalize_name
from deap_nets.data.options import DataOptions, Task
from deap_nets.data.tables import MISSING, MISSING_MARKERS, Table
from deap_nets.data.targets import to_targets
from deap_nets.errors import InputError, build_unknown_name_error

DEFAULT_TARGET_NAMES = ("label", "target", "class")
_INTEGER = r"0|-?[1-9]\d{0,17}"


class ParsedTargets(NamedTuple):
    """The targets `y`, a mask of the rows that have one, and the text labels that `y` indexes."""

    y: Array
    is_present: Array
    labels: list[str] | None = None


def find_column(names: Sequence[str], reference: str) -> str:
    """Return the name of the column given by a name, "first", "last" or a position from 1."""
    by_name = {normalize_name(name): name for name in names}
    by_position = {str(position): name for position, name in enumerate(names, 1)}
    choices = {"first": names[0], "last": names[-1]} | by_position | by_name
    if normalize_name(reference) in choices:
        return choices[normalize_name(reference)]
    is_headerless = list(names) == generate_column_names(len(names))
    if is_headerless or reference.lstrip("-").isdecimal():
        raise InputError(
            f"The table has no {'header, and so no ' if is_headerless else ''}column "
            f"{reference!r}. Give first, last or a position from 1 to {len(names)}."
        )
    raise build_unknown_name_error("column", reference, names)


def find_target_columns(names: Sequence[str], options: DataOptions) -> list[str]:
    """Return the columns in the option `target`, or else the one that has a default name."""
    if options.get("target"):
        return list(dict.fromkeys(find_column(names, name) for name in options["target"]))
    matches = [name for name in names if normalize_name(name) in DEFAULT_TARGET_NAMES]
    if len(matches) == 1:
        return matches
    hint = f"Columns: {', '.join(names[:30])}"
    if list(names) == generate_column_names(len(names)):
        hint = f"The table has no header: give first, last or a position from 1 to {len(names)}"
    raise InputError(f"Name the column to predict with target (--target). {hint}.")


def parse_target_columns(table: Table, names: list[str], task: Task | None) -> ParsedTargets:
    """Return the targets in the columns `names`. Several columns must all be numeric."""
    if len(names) == 1:
        return _parse_target_column(table, names[0], task)
    if non_numeric := [name for name in names if table.infer_kind(name) != "number"]:
        raise InputError(f"Several targets must all be numbers, and {non_numeric[0]!r} is not.")
    y = np.column_stack([table.parse_numbers(name) for name in names])
    return ParsedTargets(y, ~np.isnan(y).any(axis=1))


def parse_separate_targets(y: Any, row_count: int) -> ParsedTargets:
    """Return the `y` of a source `(DataFrame, y)`."""
    if isinstance(y, pd.Series) and not isinstance(y.dtype, np.dtype):
        y = y.astype(object)  # this keeps nullable integers from becoming floats
    y = to_numpy(y)
    if y.ndim == 0 or len(y) != row_count:
        return ParsedTargets(to_targets(y, row_count), np.ones(row_count, bool))
    cells = pd.DataFrame(y.reshape(row_count, -1))
    is_missing = cells.isna()
    if y.dtype.kind in "OU":
        is_missing |= cells.isin(MISSING_MARKERS)
    return ParsedTargets(y, ~is_missing.any(axis=1).to_numpy())


def _parse_target_column(table: Table, name: str, task: Task | None) -> ParsedTargets:
    cells = table.get_column(name)
    is_present = cells.notna().to_numpy()
    if isinstance(cells.dtype, pd.CategoricalDtype) and cells.cat.categories.dtype.kind in "biuf":
        return ParsedTargets(cells.cat.categories.to_numpy()[cells.cat.codes], is_present)
    if pd.api.types.infer_dtype(cells) == "boolean":
        return ParsedTargets(cells.astype("boolean").to_numpy(bool, na_value=False), is_present)
    if cells.dtype.kind in "iu":
        return ParsedTargets(cells.to_numpy(np.int64, na_value=0), is_present)
    if cells.dtype.kind == "f":
        y = table.parse_numbers(name)
        # pandas converts an integer column to floats if one value is missing.
        if not is_present.all() and not (y[is_present] % 1).any():
            y = np.where(is_present, y, 0).astype(np.int64)
        return ParsedTargets(y, is_present)
    codes, strings = table.factorize(name)
    is_missing = strings.isin(MISSING_MARKERS)
    if (is_missing | strings.str.fullmatch(_INTEGER)).all():
        y = np.append(strings.mask(is_missing, "0").astype("int64"), 0)[codes]
        return ParsedTargets(y, np.append(~is_missing, False)[codes])
    has_leading_zeros = strings.str.fullmatch(r"0\d+").any()
    is_numeric = not has_leading_zeros and table.infer_kind(name) == "number"
    if task == "regression" or (task is None and is_numeric):
        y = table.parse_numbers(name)
        return ParsedTargets(y, ~np.isnan(y))
    codes, labels = table.parse_categories(name)
    return ParsedTargets(codes, codes != MISSING, labels)
