"""Conversion of a table's rows to the features that a `TableSchema` describes."""

import numpy as np

from deap_nets.data import dates
from deap_nets.data.arrays import Array
from deap_nets.data.schema import TableSchema
from deap_nets.data.tables import MISSING, UNKNOWN, Table
from deap_nets.errors import InputError
from deap_nets.system.memory import require_memory

# Features are written column by column, which is fast only on a block that fits in the cache.
BLOCK_ELEMENT_COUNT = 2**18
MIN_BLOCK_ROWS = 4096
# Fewer unknown or missing values than this are never an error at prediction.
MIN_REJECTED_CELLS = 10


def encode_table(
    schema: TableSchema, table: Table, order: Array | None = None, *, validate: bool = False
) -> Array:
    """Return the features of all rows as float32.

    Args:
        schema: The encoding of each column.
        table: The rows to encode.
        order: The row indices in the order of the result. By default, the table's order.
        validate: Whether to refuse a column that does not resemble its training values.

    Raises:
        InputError: A column is absent, cannot be parsed, or fails the validation.
    """
    feature_count = schema.count_features()
    require_memory(
        len(table) * feature_count * 4,
        f"Encoding {len(table):,} rows as {feature_count:,} features",
        "Drop the text columns that have many values.",
    )
    parsed = {
        name: table.match_categories(name, known) for name, known in schema.categories.items()
    }
    for name in schema.numbers:
        if encoding := schema.dates.get(name):
            parsed[name] = table.parse_days(name, encoding.day_first, encoding.numeric_format)[0]
        else:
            parsed[name] = table.parse_numbers(name)
    if validate:
        _validate_columns(schema, table, parsed)
    destinations = np.arange(len(table))
    if order is not None:
        destinations[order] = destinations.copy()
    x = np.empty((len(table), feature_count), np.float32)
    block_rows = max(MIN_BLOCK_ROWS, BLOCK_ELEMENT_COUNT // feature_count)
    for start in range(0, len(x), block_rows):
        rows = slice(start, start + block_rows)
        block = np.zeros(x[rows].shape, np.float32)
        _write_features(schema, {name: column[rows] for name, column in parsed.items()}, block)
        x[destinations[rows]] = block
    return x


def _validate_columns(schema: TableSchema, table: Table, parsed: dict[str, Array]) -> None:
    for name, values in parsed.items():
        is_missing = values == MISSING if name in schema.categories else np.isnan(values)
        if name in schema.required and len(table) >= MIN_REJECTED_CELLS and is_missing.all():
            raise InputError(
                f"The column {name!r} is empty in all {len(table):,} rows of {table.origin}, and "
                "the model was trained on its values. Fill it in, or train with drop (--drop)."
            )
        if name in schema.closed_vocabulary:
            is_unknown = values == UNKNOWN
            if is_unknown.sum() >= max(MIN_REJECTED_CELLS, (~is_missing).sum() / 2):
                examples = ", ".join(map(repr, schema.categories[name][:5]))
                table.reject_rows(
                    name,
                    is_unknown,
                    f"has {{}}. {is_unknown.sum():,} of {len(table):,} rows have a value that "
                    f"training never saw. Use the training values, such as {examples}",
                )


def _write_features(schema: TableSchema, parsed: dict[str, Array], out: Array) -> None:
    is_missing = {}
    for offset, (name, (mean, scale)) in enumerate(schema.numbers.items()):
        is_missing[name] = np.isnan(parsed[name])
        parsed[name] = np.where(is_missing[name], schema.fills.get(name, mean), parsed[name])
        out[:, offset] = (parsed[name] - mean) / scale
    offset = len(schema.numbers)
    for name, known in schema.categories.items():
        codes, is_missing[name] = parsed[name], parsed[name] == MISSING
        if name in schema.fills:
            codes = np.where(is_missing[name], known.index(str(schema.fills[name])), codes)
        rows = np.flatnonzero(codes >= 0)  # an unknown value sets no feature
        out[rows, offset + codes[rows]] = 1
        offset += len(known)
    for name, encoding in schema.dates.items():
        for cycle in encoding.cycles:
            dates.write_cycle_features(parsed[name] + encoding.utc_offset, cycle, out[:, offset:])
            offset += dates.CYCLE_FEATURE_COUNTS[cycle]
    for index, name in enumerate(schema.marked):
        out[:, offset + index] = is_missing[name]
