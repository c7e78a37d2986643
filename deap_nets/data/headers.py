"""Where a table starts in its file, and whether its first row names the columns."""

from collections.abc import Collection, Sequence
from itertools import zip_longest

import numpy as np

from deap_nets.data import dates, numerals
from deap_nets.data.names import normalize_name

TITLE_ROWS = 50
Rows = Sequence[Sequence[str]]


def find_first_full_row(rows: Rows, names: Collection[str]) -> int:
    """Return the index of the first mostly filled row with the most `names`, skipping titles."""
    filled = [sum(map(bool, row)) for row in rows]
    half = max(filled) / 2
    candidates = [index for index, count in enumerate(filled[:TITLE_ROWS]) if count > half] or [0]
    return max(candidates, key=lambda index: count_names(rows[index], names))


def find_first_data_row(rows: Rows, full_row: int) -> int:
    """Return where a table without a header starts: at `full_row`, or at sparse rows above it."""
    start = full_row
    for index in reversed(range(full_row)):
        row = rows[index]
        if len(row) == len(rows[full_row]) and (any(row[1:]) or _is_value(row[0])):
            start = index
        elif any(row):
            break
    return start


def count_names(row: Sequence[str], names: Collection[str]) -> int:
    """Count the `names` that a row holds."""
    return len(set(map(normalize_name, names)) & set(map(normalize_name, row)))


def is_header(rows: Rows, known_values: Collection[str] | None = None) -> bool:
    """Return whether the first row differs from those below it, as names do from values.

    With `known_values`, a model's categories, the file is expected to have no header.
    """
    first, *body = (row for row in rows if any(row))
    columns = list(zip(first, zip_longest(*body, fillvalue=""), strict=False))
    recurs = [cell in below for cell, below in columns if cell]
    above_values = [cell for cell, below in columns if _holds_values(below)]
    words, values = (sum(map(test, above_values)) for test in (_is_word, _is_value))
    if words and words >= values:  # fewer words may be typing errors in a row of data
        return True
    if not any(map(_is_value, first)):
        if known_values is not None:
            return bool(body) and any(map(_is_word, first)) and not {*first} & {*known_values}
        return sum(recurs) <= len(recurs) / 2
    # Numbers can be names too: pandas' 0, 1, 2, or years, or a spectrum's wavelengths.
    if all(recurs) or any(_is_word(cell) and cell in below for cell, below in columns):
        return False
    numbers = list(filter(_is_value, first))
    if len(numbers) > 1 and numbers == list(map(str, range(len(numbers)))):
        return known_values is None or len(numbers) == len(recurs) or words > 0
    return known_values is None and _is_axis(first) and not _is_axis(body[0])


def _is_value(cell: str) -> bool:
    return bool(numerals.NUMBER.fullmatch(cell) or dates.DATE.fullmatch(cell))


def _is_word(cell: str) -> bool:
    return cell.casefold() not in numerals.PLACEHOLDERS and not _is_value(cell)


def _holds_values(cells: Sequence[str]) -> bool:
    return sum(map(_is_value, cells)) > 9 * sum(map(_is_word, cells))


def _is_axis(row: Sequence[str]) -> bool:
    """Return whether a row's numbers are monotonic, as years or wavelengths in a header are."""
    steps = np.diff([float(cell) for cell in row if cell.replace(".", "", 1).isdecimal()])
    if not ((steps > 0).all() or (steps < 0).all()):
        return False
    return len(steps) >= 9 or (len(steps) >= 3 and np.allclose(steps, steps[0]))
