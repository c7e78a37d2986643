"""Parsing dates, and encoding their cycles as features."""

import re
import warnings
from typing import TYPE_CHECKING, Literal

import numpy as np

from deap_nets.data.arrays import Array

if TYPE_CHECKING:
    import pandas as pd

Cycle = Literal["year", "week", "day"]
NumericDateFormat = Literal["spreadsheet", "yyyymmdd", "unix"]
CYCLE_FEATURE_COUNTS: dict[Cycle, int] = {"year": 2, "week": 7, "day": 2}
DAYS_PER_YEAR = 365.2425
SAMPLE_DATES = 100_000
SPREADSHEET_SERIAL_OF_1970 = 25_569
# The numbers that are recognised as dates: 1927 to 2100, 1800 to 2200, and 1990 to 2100.
_NUMERIC_RANGES: dict[NumericDateFormat, tuple[float, float]] = {
    "spreadsheet": (10_000, 73_051),
    "yyyymmdd": (1800_01_01, 2200_01_01),
    "unix": (631_152_000, 4_102_444_800),
}

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
_TIME_OF_DAY = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[ap]m)?"
_CALENDAR = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d{4}[-/]\d\d|\d\d?/\d{4}"
    r"|\d\d?[-/]\d\d?[-/](?:\d\d){1,2}|\d\d?\.\d\d?\.\d{4}|\d\d\.\d\d\.\d\d"
    rf"|(?:[a-z]+,? )?(?:{_DAY}[- /]?{_MONTH},?[- /]?|{_MONTH} {_DAY},? )(?:\d\d){{1,2}}"
    rf"|{_MONTH}[- ]\d{{4}}"
)
DATE = re.compile(
    rf"(?i)(?:{_CALENDAR})(?:,?[ T]{_TIME_OF_DAY} ?(?:Z|UTC|GMT|[+-][\d:]+)?)?|{_TIME_OF_DAY}"
)
# Day and month in either order, before the year.
_YEAR_LAST = r"^(\d\d?)[-/.](\d\d?)[-/.]"
_DAY_ABOVE_TWELVE = r"(?:1[3-9]|[23]\d)"


def detect_day_first(cells: pd.Series) -> set[bool] | None:
    """Return the orders of day and month that the strings prove, or None if they need none."""
    cells = cells[cells.str.match(r"\d\d?[-/.]\d\d?[-/.]")]
    if cells.empty:
        return None
    proofs = {True: rf"{_DAY_ABOVE_TWELVE}[-/.]", False: rf"\d\d?[-/.]{_DAY_ABOVE_TWELVE}[-/.]"}
    proven = {order for order, proof in proofs.items() if cells.str.match(proof).any()}
    return proven or ({True} if cells.str.match(r"\d\d?\.").all() else set())  # 1.2.2024 is German


def parse_dates(cells: pd.Series, is_day_first: bool | None) -> Array:
    """Return the strings as days since 1970, with NaN for those that are no date."""
    import pandas as pd  # pandas is slow to import

    # ISO 8601 is read ten times faster than other spellings.
    if is_day_first is not None:
        iso = r"\3-\2-\1" if is_day_first else r"\3-\1-\2"
        cells = cells.str.replace(_YEAR_LAST + r"(\d{4})", iso, regex=True)
    if cells.iloc[:1].str.match(_TIME_OF_DAY).any():
        cells = cells.where(~cells.str.match(_TIME_OF_DAY), "1970-01-01 " + cells)
    if (days := parse_iso(cells)) is not None:
        return days
    days = to_days(pd.to_datetime(cells, format="ISO8601", errors="coerce", utc=True, cache=False))
    (unparsed,) = np.nonzero(np.isnan(days))
    unparsed = unparsed[cells.iloc[unparsed].str.fullmatch(DATE.pattern).to_numpy(bool)]
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        for date_format in (None, "mixed"):  # the first cell's format, then each cell's own
            for year_first in (False, True):
                # pandas would swap day and month in 2024-01-02 too.
                rows = unparsed[
                    cells.iloc[unparsed].str.match(r"\d{4}").to_numpy(bool) == year_first
                ]
                swap = bool(is_day_first) and not year_first
                days[rows] = to_days(
                    pd.to_datetime(
                        cells.iloc[rows],
                        format=date_format,
                        dayfirst=swap,
                        errors="coerce",
                        utc=True,
                    )
                )
            unparsed = unparsed[np.isnan(days[unparsed])]
    return days


def parse_iso(cells: pd.Series) -> Array | None:
    """Return days since 1970 if every string is strictly ISO 8601 without a zone."""
    import pyarrow as pa

    try:
        times = pa.array(cells, pa.large_string()).cast(pa.timestamp("us"))
    except ValueError, TypeError:
        return None
    return _to_epoch_days(times.to_numpy(zero_copy_only=False))


def detect_numeric_format(values: Array) -> NumericDateFormat | None:
    """Return the format in which all `values` except NaN are plausible dates, if there is one."""
    present = values[~np.isnan(values)]
    for numeric_format, (low, high) in _NUMERIC_RANGES.items():
        if len(present) and low <= present.min() and present.max() <= high:
            is_valid = np.isfinite(convert_numeric_dates(present, numeric_format)).all()
            return numeric_format if is_valid else None
    return None


def convert_numeric_dates(values: Array, numeric_format: NumericDateFormat) -> Array:
    """Return numbers as days since 1970, with NaN for those that are no date."""
    if numeric_format == "spreadsheet":
        return values - SPREADSHEET_SERIAL_OF_1970
    if numeric_format == "unix":
        return values / (24 * 60 * 60)
    import pandas as pd  # pandas is slow to import

    strings = pd.Series(values).astype("string").str.removesuffix(".0")
    return to_days(pd.to_datetime(strings, format="%Y%m%d", errors="coerce"))


def get_utc_offset(cells: pd.Series) -> float:
    """Return the first date's offset from UTC in days, which is 0 if it has no time zone."""
    import pandas as pd  # pandas is slow to import

    first = cells.dropna().iloc[0]
    if isinstance(first, str):
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            first = pd.to_datetime(first, errors="coerce")
    if getattr(first, "tzinfo", None) is None:
        return 0.0
    return first.utcoffset() / pd.Timedelta(days=1)


def to_days(times: pd.Series) -> Array:
    """Return datetimes as days since 1970, in UTC if they have a time zone."""
    return _to_epoch_days(times.to_numpy("datetime64[us]", na_value=np.datetime64("NaT", "us")))


def _to_epoch_days(times: Array) -> Array:
    return times.view("timedelta64[us]") / np.timedelta64(1, "D")


def find_covered_cycles(days: Array) -> list[Cycle]:
    """Return the cycles that these dates go through, so that a model can learn all their phases."""
    dates = np.unique(np.floor(days[:SAMPLE_DATES]).astype(int))
    span, clock = np.ptp(days), days - np.floor(days)
    covered: dict[Cycle, bool] = {
        "year": span >= 0.9 * DAYS_PER_YEAR,
        "week": span >= 6 and np.ptp(dates % 7) > 0 and np.diff(dates).min() < 28,  # not months
        "day": np.ptp(clock) > 1 / 12,  # more than the shift of daylight saving time
    }
    return [cycle for cycle in CYCLE_FEATURE_COUNTS if covered[cycle]]


def write_cycle_features(days: Array, cycle: Cycle, out: Array) -> None:
    """Write each date's one-hot weekday, or the sine and cosine of its phase in a year or day."""
    if cycle == "week":
        out[np.arange(len(days)), np.floor(days).astype(int) % 7] = 1
        return
    periods = days / DAYS_PER_YEAR if cycle == "year" else days
    angle = (2 * np.pi * (periods - np.floor(periods))).astype(np.float32)
    out[:, 0], out[:, 1] = np.sin(angle), np.cos(angle)
