"""Selection and encoding of a table's feature columns, fitted on the training rows."""

from collections.abc import Collection, Sequence

import numpy as np

from deap_nets.data import dates
from deap_nets.data.arrays import Array, compute_column_moments
from deap_nets.data.names import is_identifier_name, split_words
from deap_nets.data.options import DataOptions
from deap_nets.data.schema import DateEncoding
from deap_nets.data.tables import MISSING, Table
from deap_nets.data.tasks import LOW_CARDINALITY
from deap_nets.data.transforms import Columns
from deap_nets.errors import InputError

MAX_CATEGORIES = 1000
# The number of rows below which a pattern in a column may be due to chance.
MIN_ROW_COUNT = 10
# A vocabulary is closed if new rows are expected to hold at most this fraction of unknown values.
MAX_UNKNOWN_FRACTION = 0.2
_DATE_WORDS = {"date", "datetime", "day", "time", "timestamp"}


class ColumnFitter:
    """Fits the `Columns` transform of a table, and reports its decisions as notes."""

    def __init__(self, table: Table, train_rows: Array, options: DataOptions) -> None:
        self.table, self.train_rows, self.options = table, train_rows, options
        self.columns = Columns(
            shape=(),
            numbers={},
            categories={},
            decimal=options.get("decimal"),
            detects_quoting=True,
        )
        self.excluded: list[str] = []
        self.truncated: list[str] = []
        self.missing_counts: dict[str, int] = {}

    def fit(self, names: Sequence[str], keep: Collection[str]) -> Columns:
        """Return the transform of the columns in `names`.

        Args:
            names: The candidate feature columns.
            keep: Those that are used even if they look like identifiers or mix text and numbers.

        Raises:
            InputError: A cell cannot be parsed, or no feature remains.
        """
        for name in names:
            is_kept = name in keep
            kind = self.table.infer_kind(name, allow_mixed=is_kept)
            if kind == "text":
                self._add_text(name, is_kept)
            elif kind == "date":
                self._add_dates(name, None)
            else:
                values = self.table.parse_numbers(name)
                if not is_kept and len(names) > 1 and _is_row_identifier(name, values):
                    self.excluded.append(f"{name} (numbers the rows)")
                elif _DATE_WORDS & set(split_words(name)) and (
                    numeric_format := dates.detect_numeric_format(values)
                ):
                    self._add_dates(name, numeric_format)
                else:
                    self._add_numbers(name, values)
        self.columns.shape = (self.columns.count_features(),)
        if self.columns.shape == (0,):
            remedy = f" Left out: {_format_list(self.excluded)}. See keep (--keep)."
            raise InputError(
                f"{self.table.origin} has no column besides the target."
                + (remedy if self.excluded else "")
            )
        return self.columns

    def get_notes(self) -> list[str]:
        """Return one sentence for each kind of decision that `fit` made."""
        imputed = [f"{name} ({count:,})" for name, count in self.missing_counts.items()]
        total = format_count(sum(self.missing_counts.values()), "missing value")
        sentences = {
            f"Imputed {total} from the training rows": imputed,
            "Left out": self.excluded,
            "Encoded only the most frequent values of": self.truncated,
            "Encoded only the presence of": [
                name for name, known in self.columns.categories.items() if not known
            ],
            "Read as dates": list(self.columns.dates),
        }
        return [f"{start}: {_format_list(items)}." for start, items in sentences.items() if items]

    def _add_numbers(self, name: str, values: Array) -> None:
        train_values = values[self.train_rows]
        is_missing = np.isnan(train_values)
        if is_missing.all():
            self.excluded.append(f"{name} (empty)")
            return
        self._record_missing(name, np.isnan(values))
        median = float(np.median(train_values[~is_missing]))
        train_values[is_missing] = self.columns.fills[name] = median
        mean, scale = compute_column_moments(train_values[:, None])
        self.columns.numbers[name] = (mean.item(), scale.item())

    def _add_dates(self, name: str, numeric_format: dates.NumericDateFormat | None) -> None:
        days, day_first = self.table.parse_days(name, self.options.get("day_first"), numeric_format)
        self._add_numbers(name, days)
        if name in self.columns.numbers:
            utc_offset = dates.get_utc_offset(self.table.get_column(name))
            train_days = days[self.train_rows] + utc_offset
            self.columns.dates[name] = DateEncoding(
                cycles=dates.find_covered_cycles(train_days[~np.isnan(train_days)]),
                day_first=day_first,
                numeric_format=numeric_format,
                utc_offset=utc_offset,
            )

    def _add_text(self, name: str, is_kept: bool) -> None:
        raw_codes = self.table.factorize(name)[0]
        raw_counts = self._count_training_values(raw_codes)
        is_mostly_unique = not is_kept and _is_mostly_unique(raw_counts)
        if is_mostly_unique and raw_counts.max() < MIN_ROW_COUNT:
            if raw_counts.sum() > 0.9 * len(self.train_rows):
                self.excluded.append(f"{name} (names or identifiers)")
            else:  # only its missing-value indicator is a feature
                self.columns.categories[name] = []
                self.columns.marked.append(name)
            return
        parse = self.table.parse_text if is_mostly_unique else self.table.parse_categories
        codes, values = parse(name)
        counts = self._count_training_values(codes)
        known = np.flatnonzero(counts >= (MIN_ROW_COUNT if is_mostly_unique else 1))
        if not len(known):
            self.excluded.append(f"{name} (empty)")
            return
        self._record_missing(name, codes == MISSING)
        if len(known) > MAX_CATEGORIES:
            known = np.sort(np.argsort(-counts, kind="stable")[:MAX_CATEGORIES])
        if len(known) < np.count_nonzero(counts):
            self.truncated.append(name)
        self.columns.categories[name] = [values[code] for code in known]
        self.columns.fills[name] = values[counts.argmax()]
        # A value that occurs once would be unknown without its row (the Good-Turing estimate).
        if counts[known][counts[known] > 1].sum() >= (1 - MAX_UNKNOWN_FRACTION) * counts.sum():
            self.columns.closed_vocabulary.append(name)

    def _count_training_values(self, codes: Array) -> Array:
        return np.bincount(codes[self.train_rows] + 1)[1:]

    def _record_missing(self, name: str, is_missing: Array) -> None:
        if is_missing.any():
            self.missing_counts[name] = int(np.count_nonzero(is_missing))
        train_missing_count = np.count_nonzero(is_missing[self.train_rows])
        if train_missing_count >= min(MIN_ROW_COUNT, len(self.train_rows) / 10):
            self.columns.marked.append(name)
        if train_missing_count < len(self.train_rows) / 2:
            self.columns.required.append(name)


def format_count(count: int, noun: str) -> str:
    """Return text such as "1 row" or "2 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _is_mostly_unique(counts: Array) -> bool:
    distinct_count, row_count = int(np.count_nonzero(counts)), int(counts.sum())
    return (
        distinct_count > max(LOW_CARDINALITY, row_count // 2)
        or distinct_count == row_count >= MIN_ROW_COUNT
    )


def _is_row_identifier(name: str, values: Array) -> bool:
    """Return whether a column is named as an identifier, and holds nearly unique whole numbers."""
    if len(values) < MIN_ROW_COUNT or not is_identifier_name(name):
        return False
    present = values[~np.isnan(values)]
    return bool(not (present % 1).any() and len(np.unique(present)) > 0.9 * len(present))


def _format_list(items: Sequence[str], max_count: int = 6) -> str:
    remainder = f" and {len(items) - max_count:,} more" if len(items) > max_count else ""
    return ", ".join(items[:max_count]) + remainder
