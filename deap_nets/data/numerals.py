"""Numbers as tables spell them: with a decimal point or comma, and with grouped thousands."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from deap_nets.data.arrays import Array
from deap_nets.data.options import DecimalMark

# "1,234" is a little over one in some countries and over a thousand in others.
AMBIGUOUS = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"
# The markers of a missing value among numbers or dates, in lower case.
PLACEHOLDERS = {"", ".", "-", "--", "\u2013", "\u2014", "?", "\\n", "missing", "unknown"}
PLACEHOLDERS |= {"na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "none"}
PLACEHOLDERS |= {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
BOOLEAN_DIGITS = {"true": "1", "false": "0"}
BOOLEAN_SYNONYMS = {"yes": "1", "y": "1", "t": "1", "no": "0", "n": "0", "f": "0"}
UNITS = " \u00a0\u202f$€£¥%"
FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*")

_SIGNS = "-+\u2212"
_GROUPING = {".": "[, \u00a0\u202f']", ",": "[. \u00a0\u202f']"}
_PATTERNS: dict[DecimalMark, str] = {
    mark: (
        rf"[{_SIGNS}]?(?:(?:[1-9]\d{{0,2}}(?:{_GROUPING[mark]}\d{{3}})+|\d+)(?:[{mark}]\d*)?"
        rf"|[{mark}]\d+)(?:[eE][+-]?\d+)?"
    )
    for mark in (".", ",")
}
# A number with either mark, perhaps with a currency or percent sign.
NUMBER = re.compile(rf"-?[{UNITS}]*(?:{'|'.join(_PATTERNS.values())})[{UNITS}]*")


def detect_decimal_mark(
    rows: Iterable[list[str]], delimiter: str, hint: DecimalMark | None
) -> DecimalMark | None:
    """Return the mark that more cells can be read with, else `hint`; None if it is ambiguous."""
    cells = {cell.strip(UNITS) for row in rows for cell in row}
    point, comma = (
        sum(re.fullmatch(pattern, cell) is not None for cell in cells)
        for pattern in _PATTERNS.values()
    )
    if point != comma:
        return "." if point > comma else ","
    ambiguous = [cell for cell in cells if re.fullmatch(AMBIGUOUS, cell)]
    # Only where semicolons separate the cells does "1.234" often mean a thousand.
    if ambiguous and delimiter != ";" and not any("," in cell for cell in ambiguous):
        return "."
    return hint


def parse_numbers(cells: pd.Series, mark: DecimalMark) -> Array:
    """Return the strings' values, with NaN for those that are not numbers."""
    stripped = cells.str.lower().replace(BOOLEAN_DIGITS).str.strip(UNITS)
    stripped = stripped.str.replace(f"^-[{UNITS}]+", "-", regex=True)
    plain = stripped.where(stripped.str.fullmatch(_PATTERNS[mark]).fillna(False))
    plain = plain.str.replace(_GROUPING[mark], "", regex=True).str.replace(mark, ".")
    values = pd.to_numeric(plain.str.replace("\u2212", "-")).to_numpy(dtype=float, na_value=np.nan)
    return np.where(cells.str.endswith("%").to_numpy(bool), values / 100, values)
