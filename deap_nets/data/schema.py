"""The description of how a table's columns become features. It is saved with the model."""

from typing import Any, Literal

from pydantic import BaseModel

from deap_nets.data.dates import CYCLE_FEATURE_COUNTS, Cycle, NumericDateFormat
from deap_nets.data.options import DecimalMark


class StoredModel(BaseModel):
    """A model whose pickles keep opening when fields with defaults are added."""

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """Give default values to the fields that the pickling version did not have."""
        super().__setstate__(state)
        for name, field in type(self).model_fields.items():
            if name not in vars(self):
                vars(self)[name] = field.get_default()


class DateEncoding(StoredModel):
    """How a column of dates is parsed and encoded.

    Attributes:
        cycles: The periods that get features, in addition to the number of days since 1970.
        day_first: Whether the day precedes the month in text that shows no order.
        numeric_format: How numbers encode dates, if the training column held numbers.
        utc_offset: The training column's offset from UTC in days. The cycles are in that zone.
    """

    cycles: list[Cycle]
    day_first: bool | None = None
    numeric_format: NumericDateFormat | None = None
    utc_offset: float = 0.0


class TableSchema(StoredModel):
    """The encoding of each column, fitted on the training rows.

    The features are in this order: `numbers`, `categories`, the cycles of `dates`, `marked`.

    Attributes:
        numbers: The mean and scale of each column of numbers or dates.
        categories: The values of each text column that have a one-hot feature.
        dates: The encoding of each column of dates.
        marked: The columns that have a missing-value indicator.
        fills: The replacement of a missing value. Without one, a number is the mean, and text is
            no category.
        decimal: The user's decimal mark, for files whose numbers are ambiguous.
        layouts: The accepted column orders, if the training table had no header.
        required: The columns that must not be entirely missing at prediction.
        closed_vocabulary: The text columns that must mostly hold known values at prediction.
        detects_quoting: Whether single quotes and backslash escapes are recognised. Versions up
            to 0.3.0 read them as part of the values.
    """

    # The order of the first three fields is part of a data set's fingerprint.
    kind: Literal["columns"] = "columns"
    numbers: dict[str, tuple[float, float]]
    categories: dict[str, list[str]]
    dates: dict[str, DateEncoding] = {}
    marked: list[str] = []
    fills: dict[str, float | str] = {}
    decimal: DecimalMark | None = None
    layouts: list[list[str]] = []
    required: list[str] = []
    closed_vocabulary: list[str] = []
    detects_quoting: bool = False

    def count_features(self) -> int:
        """Return the number of features in an encoded row."""
        cycles = [cycle for encoding in self.dates.values() for cycle in encoding.cycles]
        cycle_count = sum(CYCLE_FEATURE_COUNTS[cycle] for cycle in cycles)
        category_count = sum(map(len, self.categories.values()))
        return len(self.numbers) + category_count + cycle_count + len(self.marked)
