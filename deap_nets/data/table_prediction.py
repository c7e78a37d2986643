"""Reading the rows to predict for, under the column names of a trained model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from deap_nets.data import files
from deap_nets.data.names import normalize_name, repair_mojibake
from deap_nets.data.schema import TableSchema
from deap_nets.data.table_files import TableFile, read_parquet_table
from deap_nets.data.tables import Table, wrap_frame
from deap_nets.errors import InputError


def read_prediction_table(schema: TableSchema, source: Any) -> Table:
    """Return the rows of a path, a DataFrame or a dict of columns, under the names in `schema`."""
    has_header = True
    if not isinstance(source, Path):
        is_matrix = schema.layouts and isinstance(source, np.ndarray | list)
        table = wrap_frame(pd.DataFrame(source) if is_matrix else source)
    elif source.suffix.lower() in files.PARQUET:
        table = read_parquet_table(source)
    else:
        table, has_header = _read_text_table(schema, source)
    names = _map_names(schema, list(map(str, table.frame.columns)), table.origin, has_header)
    return replace(table, frame=table.frame.set_axis(names, axis=1))


def _read_text_table(schema: TableSchema, path: Path) -> tuple[Table, bool]:
    expected_names = [*schema.numbers, *schema.categories]
    file = TableFile(path, expected_names, detects_quoting=schema.detects_quoting)
    known_values = [value for values in schema.categories.values() for value in values]
    has_header = not schema.layouts or file.has_header(known_values)
    file_names = list(filter(None, file.get_column_names(has_header)))
    model_names = _map_names(schema, file_names, str(path), has_header)
    text_keys = {normalize_name(repair_mojibake(name)) for name in schema.categories}
    text_keys |= set(map(normalize_name, schema.categories))
    text_names = [
        file_name
        for file_name, model_name in zip(file_names, model_names, strict=True)
        if normalize_name(model_name) in text_keys
    ]
    return file.read_table(has_header, text_names, schema.decimal), has_header


def _map_names(schema: TableSchema, names: list[str], origin: str, has_header: bool) -> list[str]:
    """Return the model's name for each column. Without a training header, the order decides."""
    required = set(map(normalize_name, [*schema.numbers, *schema.categories]))
    if not schema.layouts or (has_header and required <= set(map(normalize_name, names))):
        return names
    for layout in schema.layouts:
        if len(layout) == len(names):
            return layout
    counts = " or ".join(dict.fromkeys(str(len(layout)) for layout in schema.layouts))
    raise InputError(
        f"{origin} has {len(names)} columns. The model was trained on a table without a header, "
        f"and expects {counts} in the same order."
    )
