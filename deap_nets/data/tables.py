"""A table's columns parsed as numbers, dates or text, with errors that name the row."""

import unicodedata
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from deap_nets.data import dates, numerals
from deap_nets.data.arrays import Array
from deap_nets.data.names import normalize_name, normalize_spelling, repair_mojibake
from deap_nets.data.options import DecimalMark
from deap_nets.data.tasks import LOW_CARDINALITY
from deap_nets.errors import InputError, build_unknown_name_error

# These mark a missing value in any column. "None", "-" and "Na" can be real values in text.
MISSING_MARKERS = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null"]
MISSING_MARKERS += ["\\N", "?"]
# The codes of a missing cell, and of a value that is not among the known categories.
MISSING, UNKNOWN = -1, -2
SAMPLE_CELL_COUNT = 1000
# The name of an unnamed index of dates.
DATE_INDEX_NAME = "index"


@dataclass
class Table:
    """Named columns.

    Attributes:
        frame: The cells. Its index holds the row numbers that error messages quote.
        origin: The path or description that error messages quote.
        decimal: The decimal mark, or None if the file's numbers do not show it.
    """

    frame: pd.DataFrame
    origin: str
    decimal: DecimalMark | None = "."

    def __post_init__(self) -> None:
        # The frame's column labels by their normalised names.
        self.names: dict[str, Any] = {}
        for name in self.frame.columns:
            if normalize_name(name) in self.names:
                raise InputError(f"{self.origin} has two columns named {name!r}. Rename one.")
            self.names[normalize_name(name)] = name
        if self.frame.empty:
            raise InputError(f"{self.origin} has no rows of data.")
        # Fitting and encoding both read each column, and parsing is slow.
        self._cache: dict[tuple[str, str], Any] = {}

    def __len__(self) -> int:
        return len(self.frame)

    def get_column(self, name: str) -> pd.Series:
        """Return the column called `name`, in any letter case and spacing."""
        for key in (normalize_name(name), normalize_name(repair_mojibake(name))):
            if key in self.names:
                return self.frame[self.names[key]]
        raise build_unknown_name_error(
            f"column of {self.origin}:", name, map(str, self.frame.columns)
        )

    def infer_kind(self, name: str, allow_mixed: bool = False) -> Literal["number", "date", "text"]:
        """Return the kind of most of a column's cells. Parsing reports the others as errors.

        With `allow_mixed`, a column of numbers is text if it holds any text.
        """
        cells = self.get_column(name)
        if pd.api.types.is_bool_dtype(cells) or isinstance(cells.dtype, pd.CategoricalDtype):
            return "text"
        if cells.dtype.kind in "iufmM":
            return "date" if cells.dtype.kind == "M" else "number"
        rows = np.flatnonzero(cells.notna().to_numpy())
        sample_size = min(len(rows), SAMPLE_CELL_COUNT)
        rows = np.random.default_rng(0).choice(rows, sample_size, replace=False)
        sample = cells.iloc[rows].astype("string").str.strip()
        sample = sample[~_is_placeholder(sample)]
        if sum(map(bool, map(numerals.NUMBER.fullmatch, sample))) > len(sample) / 2:
            return "text" if self._holds_codes(name, allow_mixed) else "number"
        date_like = sample[sample.str.fullmatch(dates.DATE.pattern)]
        if len(date_like) <= len(sample) / 2:
            return "text"
        orders = dates.detect_day_first(date_like)
        # Scores such as 25:17 and seasons such as 2011-12 match the pattern but do not parse.
        days = dates.parse_dates(date_like, None if orders is None else True in orders)
        return "date" if np.isnan(days).mean() < 0.1 or len(orders or ()) > 1 else "text"

    def factorize(self, name: str) -> tuple[Array, pd.Series]:
        """Return each cell's code, which is MISSING for an empty one, and each code's string."""
        if (name, "codes") not in self._cache:
            cells = self.get_column(name)
            codes, values = pd.factorize(cells.astype("string") if cells.dtype == object else cells)
            self._cache[name, "codes"] = codes, pd.Series(values).astype("string").str.strip()
        return self._cache[name, "codes"]

    def parse_text(
        self, name: str, missing_markers: Collection[str] = MISSING_MARKERS
    ) -> tuple[Array, list[str]]:
        """Return each cell's code and the sorted values, with white space normalised."""
        codes, values = self.factorize(name)
        if isinstance(self.get_column(name).dtype, pd.CategoricalDtype):
            missing_markers = [""]  # the user has declared the categories
        texts = [" ".join(unicodedata.normalize("NFC", value).split()) for value in values.tolist()]
        categories = sorted(set(texts) - set(missing_markers))
        indices = {value: index for index, value in enumerate(categories)}
        new_codes = np.array([*(indices.get(text, MISSING) for text in texts), MISSING])
        return new_codes[codes], categories

    def parse_categories(self, name: str) -> tuple[Array, list[str]]:
        """Return `parse_text(name)`, or raise an error if one value has two spellings."""
        codes, values = self.parse_text(name)
        most_frequent: dict[str, str] = {}
        for code in np.argsort(-np.bincount(codes + 1)[1:], kind="stable"):
            spelling = most_frequent.setdefault(normalize_spelling(values[code]), values[code])
            if spelling != values[code]:
                problem = f"has {{}}, and other rows {spelling!r}. Make them equal or more distinct"
                self.reject_rows(name, codes == code, problem)
        return codes, values

    def match_categories(self, name: str, known: Sequence[str]) -> Array:
        """Return each cell's index in `known`, or MISSING, or UNKNOWN."""
        codes, values = self.parse_text(name, missing_markers=[""])
        indices: dict[object, int] = {}
        # A closer match overrides a looser one.
        for to_key in (
            _parse_scalar,
            lambda value: normalize_spelling(repair_mojibake(value)),
            normalize_spelling,
        ):
            indices |= {to_key(value): index for index, value in enumerate(known)}

        def match_value(value: str) -> int:
            if (spelling := normalize_spelling(value)) in indices:
                return indices[spelling]
            if value in MISSING_MARKERS:
                return MISSING
            return indices.get(_parse_scalar(value), UNKNOWN)

        # Only a column with both truth values is boolean: "F" beside "M" does not mean false.
        if not {0.0, 1.0} <= indices.keys():
            for word in filter(_is_boolean_word, known):
                indices.pop(_parse_scalar(word), None)
        return np.array([*map(match_value, values), MISSING])[codes]

    def parse_numbers(self, name: str) -> Array:
        """Return a column as float64, with NaN for missing values."""
        cells = self.get_column(name)
        if cells.dtype.kind == "m":
            cells = cells.dt.total_seconds()
        if pd.api.types.is_numeric_dtype(cells):
            values = cells.to_numpy(dtype=float, na_value=np.nan)
            self.reject_rows(name, np.isinf(values), "is not a finite number: {}")
            return values
        if (name, "numbers") not in self._cache:
            strings = self.factorize(name)[1]
            if self.decimal is None:
                is_ambiguous = strings.str.strip(numerals.UNITS).str.fullmatch(numerals.AMBIGUOUS)
                self._reject_values(
                    name, is_ambiguous, "is ambiguous: {}. Set decimal to ',' or '.'"
                )
            values = numerals.parse_numbers(strings, self.decimal or ".")
            problem = "is not a number: {}. Correct it, or train with keep (--keep) to use text"
            self._cache[name, "numbers"] = self._expand_to_rows(name, values, problem)
        return self._cache[name, "numbers"]

    def parse_days(
        self,
        name: str,
        day_first: bool | None,
        numeric_format: dates.NumericDateFormat | None = None,
    ) -> tuple[Array, bool | None]:
        """Return a column as days since 1970, and whether its days precede its months.

        `day_first` applies if no cell shows the order, and `numeric_format` if cells are numbers.
        """
        cells = self.get_column(name)
        if cells.dtype.kind == "M":
            return dates.to_days(cells), day_first
        if (name, "days") not in self._cache:
            if self.infer_kind(name) == "number":
                result = self._convert_numeric_dates(name, numeric_format), day_first
            elif (days := dates.parse_iso(cells)) is not None:
                result = days, day_first
            else:
                result = self._parse_date_strings(name, day_first)
            self._cache[name, "days"] = result
        return self._cache[name, "days"]

    def reject_rows(self, name: str, is_invalid: Array, problem: str) -> None:
        """Raise an error about the first invalid row, if any. `{}` in `problem` is its cell."""
        if is_invalid.any():
            cells, row = self.get_column(name), is_invalid.argmax()
            location = f"{self.origin}, row {cells.index[row]}, column {cells.name!r}"
            raise InputError(f"{location} {problem.replace('{}', repr(str(cells.iloc[row])), 1)}.")

    def _holds_codes(self, name: str, allow_mixed: bool) -> bool:
        """Return whether the text in a mostly numeric column is deliberate, and not mistyped.

        It is if the column has few values and each text recurs, as "4+" does, or if many distinct
        cells start with a letter, as "PC 17599" does.
        """
        codes, strings = self.factorize(name)
        is_number = strings.str.fullmatch(numerals.NUMBER.pattern).to_numpy(bool)
        is_text = ~is_number & ~_is_placeholder(strings)
        if allow_mixed or not is_text.any():
            return bool(is_text.any())
        if len(strings) <= LOW_CARDINALITY:
            return bool(np.bincount(codes + 1)[1:][is_text].min() > 1)
        code_count = strings[is_text].str.match("[A-Za-z]").sum()
        return bool(code_count >= max(LOW_CARDINALITY / 2, len(strings) / 50))

    def _convert_numeric_dates(
        self, name: str, numeric_format: dates.NumericDateFormat | None
    ) -> Array:
        values = self.parse_numbers(name)
        numeric_format = dates.detect_numeric_format(values) or numeric_format
        days = np.full(len(values), np.nan)
        if numeric_format:
            days = dates.convert_numeric_dates(values, numeric_format)
        self.reject_rows(name, np.isnan(days) & ~np.isnan(values), "is not a date: {}")
        return days

    def _parse_date_strings(self, name: str, day_first: bool | None) -> tuple[Array, bool | None]:
        strings = self.factorize(name)[1]
        orders = dates.detect_day_first(strings)
        if orders is not None and len(orders) != 1 and (orders or day_first is None):
            problem = "is ambiguous: {} may start with the day or the month. Write 2024-12-31"
            problem += "" if orders else ", or train with day_first (--day-first) on or off"
            self._reject_values(name, strings.str.match(r"\d\d?[-/.]"), problem)
        day_first = True in orders if orders else day_first
        days = dates.parse_dates(strings, None if orders is None else day_first)
        return self._expand_to_rows(name, days, "is not a date: {}"), day_first

    def _reject_values(self, name: str, is_invalid: Any, problem: str) -> None:
        """Call `reject_rows` with a mask over the column's distinct strings."""
        codes = self.factorize(name)[0]
        self.reject_rows(name, np.append(np.asarray(is_invalid, bool), False)[codes], problem)

    def _expand_to_rows(self, name: str, values: Array, problem: str) -> Array:
        """Map the distinct strings' `values` to the rows. Only a placeholder may be NaN."""
        codes, strings = self.factorize(name)
        is_invalid = ~np.isfinite(values)
        is_invalid[is_invalid] = ~_is_placeholder(strings[is_invalid])
        self._reject_values(name, is_invalid, problem)
        return np.append(values, np.nan)[codes]


def wrap_frame(frame: Any) -> Table:
    """Return a DataFrame, or a dict of columns, as a table."""
    if not isinstance(frame, pd.DataFrame | dict):
        raise InputError(
            f"Expected a DataFrame or the path of a table, got {type(frame).__name__}: "
            "columns are matched by name."
        )
    return Table(copy_index_to_columns(pd.DataFrame(frame)), "The DataFrame")


def copy_index_to_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with a leading column for each index level that has a name or holds dates."""
    frame = frame.copy(deep=False)
    for level in reversed(range(frame.index.nlevels)):
        values = frame.index.get_level_values(level)
        if isinstance(values, pd.PeriodIndex):
            values = values.to_timestamp()
        name = DATE_INDEX_NAME if values.name is None and values.dtype.kind == "M" else values.name
        if name is not None and normalize_name(name) not in map(normalize_name, frame.columns):
            frame.insert(0, name, values)
    return frame


def _is_placeholder(cells: pd.Series) -> Array:
    return cells.str.lower().isin(numerals.PLACEHOLDERS).to_numpy(bool)


def _is_boolean_word(value: str) -> bool:
    return value.lower() in numerals.BOOLEAN_SYNONYMS


def _parse_scalar(value: str) -> object:
    """Return one key for all spellings of a number or truth value: True, yes, Y, 1 and 1.0."""
    lowered = value.lower()
    with suppress(ValueError):
        return float((numerals.BOOLEAN_DIGITS | numerals.BOOLEAN_SYNONYMS).get(lowered, value))
    return value
