"""The delimiter and the quoting of a text file."""

import csv
from collections import deque
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import mode
from typing import Any

import clevercsv

from deap_nets.data import headers, numerals
from deap_nets.errors import InputError


@dataclass(frozen=True)
class Dialect:
    """The format parameters, named as in `csv.reader` and `pandas.read_csv`."""

    delimiter: str = ","
    quotechar: str = '"'
    escapechar: str | None = None

    def get_reader_options(self) -> dict[str, Any]:
        """Return the keyword arguments for either reader."""
        return {**asdict(self), "skipinitialspace": True}


def detect_dialect(text: str, expected_names: Collection[str]) -> Dialect:
    """Return the dialect of a file that begins with `text`."""
    sniffed = clevercsv.Sniffer().sniff(text, delimiters=",;\t|")
    if not (sniffed and sniffed.delimiter) and _is_space_separated(text, expected_names):
        sniffed = clevercsv.Sniffer().sniff(text, delimiters=" ")
        delimiter = " "
    else:
        delimiter = (sniffed and sniffed.delimiter) or ","
    if not sniffed:
        return Dialect(delimiter)
    quotechar = "'" if sniffed.quotechar == "'" else '"'
    # A backslash that escapes no quote is data, as in a Windows path.
    has_escapes = sniffed.escapechar == "\\" and f"\\{quotechar}" in text
    return Dialect(delimiter, quotechar, "\\" if has_escapes else None)


def repair_unpaired_quotes(text: bytes, dialect: Dialect, path: Path) -> bytes:
    """Escape a lone quotation mark, which would otherwise join the following rows into one cell.

    Raises:
        InputError: A quotation mark is unpaired, and its cell cannot be identified.
    """
    quote, delimiter = dialect.quotechar, dialect.delimiter
    if dialect.escapechar or quote.encode() not in text:
        return text
    lines = text.decode().split("\n")
    unpaired = [index for index, line in enumerate(lines) if line.count(quote) % 2]
    if not unpaired:
        return text
    delimiter_count = mode(line.count(delimiter) for line in lines if line)
    # The lines of a real multi-line cell are not complete rows.
    if all(lines[index].count(delimiter) == delimiter_count for index in unpaired):
        for index in unpaired:
            cells = lines[index].split(delimiter)
            lines[index] = delimiter.join(_escape_unpaired(cell, quote) for cell in cells)
        return "\n".join(lines).encode()
    rows = csv.reader(lines, **dialect.get_reader_options(), strict=True)
    try:
        deque(rows, maxlen=0)
    except csv.Error as error:
        raise InputError(
            f"{path} has an unpaired quotation mark between lines {unpaired[0] + 1} and "
            f"{rows.line_num} ({error}). Remove it, or double it inside a quoted cell."
        ) from error
    return text


def _is_space_separated(text: str, expected_names: Collection[str]) -> bool:
    """Return False for a single column whose cells hold spaces, such as "New York" or "1 000"."""
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if headers.count_names(lines[:1], expected_names):
        return False
    has_spaces = [" " in line and not numerals.NUMBER.fullmatch(line) for line in lines]
    return sum(has_spaces) > 0.9 * len(lines)


def _escape_unpaired(cell: str, quote: str) -> str:
    return quote + cell.replace(quote, 2 * quote) + quote if cell.count(quote) % 2 else cell
