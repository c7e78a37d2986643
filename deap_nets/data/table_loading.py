"""Loading a table's file or a DataFrame as a data set."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from deap_nets.data import files, leakage, table_targets
from deap_nets.data.arrays import Array
from deap_nets.data.column_fitting import ColumnFitter, format_count
from deap_nets.data.dataset import Dataset
from deap_nets.data.options import DataOptions
from deap_nets.data.split_plan import ROW_OPTIONS, build_split_plan, to_row_values
from deap_nets.data.table_encoding import encode_table
from deap_nets.data.table_files import TableFile, read_parquet_table
from deap_nets.data.table_targets import find_column, find_target_columns
from deap_nets.data.tables import MISSING, Table, wrap_frame
from deap_nets.data.targets import to_targets
from deap_nets.data.transforms import Columns
from deap_nets.errors import InputError

_POSITION = re.compile(r"first|last|\d+", re.IGNORECASE)


def load_table(source: Any, y: Any, options: DataOptions, saved: Columns | None = None) -> Dataset:
    """Split and encode a table.

    Args:
        source: A path or a DataFrame.
        y: The targets, or None if they are among the columns.
        options: The validated options of `load_data`.
        saved: The transform of a run that is being resumed. By default, a new one is fitted.
    """
    table, has_header, notes = _open_table(source, options, saved is None or saved.detects_quoting)
    names = list(map(str, table.frame.columns))
    if y is None:
        targets = find_target_columns(names, options)
        raw_targets, title = table.get_column(targets[0]), targets[0]
        parsed = table_targets.parse_target_columns(table, targets, options.get("task"))
    else:
        targets, raw_targets, title = [], y, str(getattr(y, "name", ""))
        parsed = table_targets.parse_separate_targets(y, len(table))
    rows, row_count = np.flatnonzero(parsed.is_present), len(table)
    if not len(rows):
        raise InputError(f"No row of {table.origin} has a target.")
    if len(rows) < row_count:
        notes.append(f"Left out {format_count(row_count - len(rows), 'row')} without a target.")
        table = replace(table, frame=table.frame.iloc[rows])
    y = to_targets(parsed.y[rows], len(rows))

    keep = [find_column(names, name) for name in options.get("keep", ())]
    ignored = [*targets, *(find_column(names, name) for name in options.get("drop", ()))]
    resolved: dict[str, Any] = dict(options)
    for option in resolved.keys() & ROW_OPTIONS:
        if isinstance(resolved[option], str):
            name = find_column(names, resolved[option])
            resolved[option] = _parse_row_option(table, name, option, options.get("day_first"))
            if option != "order_by" and name not in keep:
                ignored.append(name)
        else:
            resolved[option] = to_row_values(resolved[option], row_count, option)[rows]
    if parsed.labels or isinstance(getattr(raw_targets, "dtype", None), pd.CategoricalDtype):
        resolved.setdefault("task", "classification")
    plan = build_split_plan(y, resolved, title=title, labels=parsed.labels)
    if len(targets) > 1:
        plan.target = replace(plan.target, names=targets)
        plan.labels = targets if plan.target.classes else None

    transform = saved
    if transform is None:
        features = [name for name in names if name not in ignored]
        fitter = ColumnFitter(table, plan.rows["train"], options)
        transform = fitter.fit(features, keep)
        notes += fitter.get_notes()
        unconfirmed = [name for name in features if name not in keep]
        if "groups" not in options:
            notes += leakage.check_recurring_identifiers(table, unconfirmed, y)
        if plan.target.classes and y.ndim == 1 and len(features) > 1:
            numeric = transform.numbers.keys() - transform.dates.keys()
            leakage.check_row_counters(table, [n for n in unconfirmed if n in numeric], y, rows)
        if not has_header:
            transform.layouts = [names, [name for name in names if name not in targets], features]
    x = encode_table(transform, table, plan.get_order())
    data = plan.build_dataset(plan.slice_splits(x), transform)
    data.notes = notes
    return data


def _open_table(
    source: Any, options: DataOptions, detects_quoting: bool
) -> tuple[Table, bool, list[str]]:
    """Return the table, whether it has a header, and the notes on reading it."""
    if not isinstance(source, Path):
        return wrap_frame(source), True, []
    if source.suffix.lower() in files.PARQUET:
        return read_parquet_table(source), True, []
    references = options.get("target", table_targets.DEFAULT_TARGET_NAMES)
    expected_names = [name for name in references if not _POSITION.fullmatch(name)]
    file = TableFile(source, expected_names, detects_quoting=detects_quoting)
    first_row = file.get_column_names(has_header=True)
    # A number that is too large to be a position, such as a year, is a name.
    has_numeric_name = any(
        name in first_row and name.isdecimal() and int(name) > len(first_row) for name in references
    )
    has_header = options.get("header", has_numeric_name or file.has_header())
    names = file.get_column_names(has_header)
    if not has_header:
        file.notes.append("Found no header, so the first row is data.")
    label_columns = [
        name
        for name in find_target_columns(list(filter(None, names)), options)
        if options.get("task") == "classification" or not file.has_fractions(names.index(name))
    ]
    table = file.read_table(has_header, label_columns, options.get("decimal"))
    return table, has_header, file.notes


def _parse_row_option(table: Table, name: str, option: str, day_first: bool | None) -> Array:
    """Return the values of the column `name`, which `option` refers to."""
    if option == "sample_weight":
        weights = table.parse_numbers(name)
        table.reject_rows(name, ~(weights >= 0), "is no weight of 0 or more")
        return weights
    if option == "groups":
        codes = table.parse_text(name)[0]
        table.reject_rows(name, codes == MISSING, "is empty, and groups needs a value in each row")
        return codes
    kind = table.infer_kind(name)
    if kind == "text":
        raise InputError(f"order_by needs a column of numbers or dates, and {name!r} holds text.")
    values = table.parse_days(name, day_first)[0] if kind == "date" else table.parse_numbers(name)
    table.reject_rows(name, np.isnan(values), "is empty, and order_by needs a value in each row")
    return values
