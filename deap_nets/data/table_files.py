"""Delimited text files and workbooks: their dialect, their header and their rows."""

import csv
import io
import re
import warnings
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd

from deap_nets.data import dates, files, headers, numerals
from deap_nets.data.arrays import Array
from deap_nets.data.dialects import Dialect, detect_dialect, repair_unpaired_quotes
from deap_nets.data.names import generate_column_names, normalize_name
from deap_nets.data.options import DecimalMark
from deap_nets.data.tables import DATE_INDEX_NAME, MISSING_MARKERS, Table, copy_index_to_columns
from deap_nets.errors import InputError

SAMPLE_BYTES = 20_000
SAMPLE_ROWS = 20
_TOTAL_TITLE = re.compile(r"(grand )?(totals?|totale|sum|summe|gesamt):?\s*", re.IGNORECASE)


class TableFile:
    """A delimited text file, or one sheet of a workbook.

    Args:
        path: The file.
        expected_names: Column names that its header may hold.
        repair: Whether to repair unpaired quotation marks and remove a last row of totals.
        detects_quoting: Whether to recognise single quotes and backslash escapes.

    Attributes:
        sample: The first rows, as stripped strings.
        start: The index in `sample` of the first row after any title.
        notes: Sentences that report the decisions made in reading.
    """

    def __init__(
        self,
        path: Path,
        expected_names: Collection[str] = (),
        *,
        repair: bool = True,
        detects_quoting: bool = True,
    ) -> None:
        self.path, self.expected_names, self.repair = path, expected_names, repair
        self.notes: list[str] = []
        self.dialect = Dialect()
        if path.suffix.lower() in files.WORKBOOKS:
            self.text = self._choose_sheet(files.read_workbook(path))
        else:
            self.text = files.read_text(path)
            head = self.text[: self.text.find(b"\n", SAMPLE_BYTES) + 1 or None]
            self.dialect = detect_dialect(head.decode(), expected_names)
            if not detects_quoting:
                self.dialect = Dialect(self.dialect.delimiter)
            if repair:
                self.text = repair_unpaired_quotes(self.text, self.dialect, path)
        self.sample = self._read_sample(self.text)
        if not any(map(any, self.sample)):
            raise InputError(f"{path} has no rows of data.")
        self.start = headers.find_first_full_row(self.sample, expected_names)

    def has_header(self, known_values: Collection[str] | None = None) -> bool:
        """Return whether the first row names the columns. See `headers.is_header`."""
        rows = self.sample[self.start :]
        has_name = headers.count_names(rows[0], self.expected_names) > 0
        return has_name or headers.is_header(rows, known_values)

    def get_column_names(self, has_header: bool) -> list[str]:
        """Return the column names, with an empty string where the header has none."""
        first, *body = (row for row in self.sample[self.start :] if any(row))
        if not has_header:
            ends_in_delimiter = len(body) >= SAMPLE_ROWS and not any(r[-1] for r in [first, *body])
            return generate_column_names(len(first) - ends_in_delimiter)
        # pandas writes an index without a name as a first column without a name.
        has_date_index = not first[0] and all(dates.DATE.fullmatch(row[0]) for row in body)
        if has_date_index and not headers.count_names(first, [DATE_INDEX_NAME]):
            return [DATE_INDEX_NAME, *first[1:]]
        return first

    def has_fractions(self, index: int) -> bool:
        """Return whether the sample of the column at `index` holds a number with a fraction."""
        cells = [row[index] for row in self.sample if index < len(row)]
        return any(numerals.FRACTION.fullmatch(cell) for cell in cells)

    def read_table(
        self, has_header: bool, text_names: Collection[str] = (), decimal: DecimalMark | None = None
    ) -> Table:
        """Read all rows.

        Args:
            has_header: Whether the first row names the columns.
            text_names: The columns whose cells stay strings, as they are spelled in the file.
            decimal: The decimal mark to use if the numbers do not show it.
        """
        names, text_keys = self.get_column_names(has_header), set(map(normalize_name, text_names))
        first_row = (
            self.start + 1 if has_header else headers.find_first_data_row(self.sample, self.start)
        )
        text_indices = [i for i, name in enumerate(names) if normalize_name(name) in text_keys]
        mark = numerals.detect_decimal_mark(
            self.sample[first_row:], self.dialect.delimiter, decimal
        )
        frame = self._parse_rows(first_row, len(names), text_indices, mark)
        if self.repair and _ends_in_totals(frame):
            self.notes.append(f"Left out the totals in row {frame.index[-1]:,}.")
            frame = frame.iloc[:-1]
        for index, name in enumerate(names):
            # pandas and R write row numbers as a first column without a name.
            if not name and (index == 0 or frame[index].isna().all()):
                del frame[index]
            elif not name:
                raise InputError(
                    f"Column {index + 1} of {self.path} has data but no name in the header."
                )
        return Table(frame.set_axis(list(filter(None, names)), axis=1), str(self.path), mark)

    def _choose_sheet(self, sheets: dict[str, bytes]) -> bytes:
        """Return the first sheet with the most expected names, or else the longest sheet."""

        def rank_sheet(title: str) -> tuple[int, int]:
            rows = self._read_sample(sheets[title])[: headers.TITLE_ROWS]
            name_count = max(headers.count_names(row, self.expected_names) for row in rows)
            return name_count, 0 if name_count else len(sheets[title])

        title = max(sheets, key=rank_sheet)
        if len(sheets) > 1:
            self.notes.append(f"Read the sheet {title!r}, of {len(sheets)}.")
        return sheets[title]

    def _read_sample(self, text: bytes) -> list[list[str]]:
        end = text.find(b"\n", SAMPLE_BYTES) + 1 or len(text)
        while end < len(text) and text.count(b"\n", 0, end) < SAMPLE_ROWS:  # a very wide table
            end = text.find(b"\n", end) + 1 or len(text)
        rows = csv.reader(io.StringIO(text[:end].decode()), **self.dialect.get_reader_options())
        try:
            return [[cell.strip() for cell in row] for row in rows]
        except csv.Error as error:
            raise InputError(f"Cannot read {self.path} as a table: {error}") from error

    def _parse_rows(
        self, first_row: int, column_count: int, text_indices: list[int], mark: DecimalMark | None
    ) -> pd.DataFrame:
        """Return the non-blank rows from the index `first_row` on, indexed by row number."""
        # pandas would take the surplus cells of a long first row for an index.
        indices = range(max(column_count, *map(len, self.sample)))
        # pandas would read 1.234 as a fraction.
        is_mark_ambiguous = mark is None and self.dialect.delimiter == ";"
        options = {
            **self.dialect.get_reader_options(),
            "names": indices,
            "skiprows": first_row,
            "skip_blank_lines": False,
            "dtype": "string" if is_mark_ambiguous else dict.fromkeys(text_indices, "string"),
            "decimal": mark or ".",
            "keep_default_na": False,
            "na_values": {i: [""] if i in text_indices else MISSING_MARKERS for i in indices},
        }
        try:
            with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
                frame = pd.read_csv(io.BytesIO(self.text), **options)
            # Reading in chunks is faster, but may parse a column as numbers in only some of them.
            if any("mixed" in pd.api.types.infer_dtype(frame[index]) for index in frame):
                frame = pd.read_csv(io.BytesIO(self.text), **options, low_memory=False)
        except (pd.errors.ParserError, pd.errors.EmptyDataError) as error:
            raise InputError(f"Cannot read {self.path} as a table: {str(error).strip()}") from error
        frame.index += first_row + 1
        if (row := frame.iloc[:, column_count:].first_valid_index()) is not None:
            raise InputError(
                f"{self.path}, row {row} has more cells than the first row's {column_count}."
            )
        return self._drop_blank_rows(frame.iloc[:, :column_count])

    def _drop_blank_rows(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Drop the rows that have no text. A row with NA in every cell is kept."""
        blank_rows = frame.index[frame.isna().all(axis=1)]
        if blank_rows.empty:
            return frame
        lines = self.text.decode().removesuffix("\n").split("\n")
        if len(lines) == frame.index[-1]:
            padding = f"{self.dialect.delimiter}{self.dialect.quotechar} \t"
            blank_rows = [row for row in blank_rows if not lines[row - 1].strip(padding)]
        return frame.drop(blank_rows)


def read_parquet_table(path: Path) -> Table:
    """Read a Parquet file, with its rows numbered from 1."""
    frame = copy_index_to_columns(files.read_parquet(path))
    return Table(frame.set_axis(pd.RangeIndex(1, len(frame) + 1)), str(path))


def read_matrix(path: Path, column_count: int) -> Array:
    """Read a table of numbers by position, for a model that has no column names."""
    if path.suffix.lower() in files.PARQUET:
        table = Table(files.read_parquet(path), str(path))
    else:
        file = TableFile(path)
        first = file.sample[file.start]
        is_numbered = first == [str(index) for index in range(column_count)]
        has_header = is_numbered or not any(map(numerals.NUMBER.fullmatch, first))
        if has_header:  # the names are not used, so they may be repeated or empty
            first[:] = generate_column_names(len(first))
        table = file.read_table(has_header)
    if len(table.names) != column_count:
        raise InputError(f"Expected {column_count} columns in {path}, got {len(table.names)}.")
    for name in table.names:
        is_missing = np.isnan(table.parse_numbers(name))
        table.reject_rows(name, is_missing, "is empty. Fill it in or drop the row")
    return np.column_stack([table.parse_numbers(name) for name in table.names])


def _ends_in_totals(frame: pd.DataFrame) -> bool:
    """Return whether the last row is titled as a total, and holds the sum of a column."""
    if len(frame) < 3 or not any(_TOTAL_TITLE.fullmatch(str(cell)) for cell in frame.iloc[-1, :3]):
        return False
    numbers = frame.apply(pd.to_numeric, errors="coerce").astype(float)
    return bool(np.isclose(numbers.iloc[:-1].sum(), numbers.iloc[-1], rtol=1e-3).any())
