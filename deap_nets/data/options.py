"""The options of `load_data`, which are flags of the command line too."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypedDict

from pydantic import Field

from deap_nets.options import Count, Natural

Task = Literal["classification", "regression", "multilabel"]
DecimalMark = Literal[".", ","]


class DataOptions(TypedDict, total=False):
    """How `load_data` reads and splits a source."""

    target: Sequence[str]
    """The column to predict: a name, first, last or a position from 1. Several columns of numbers
    are predicted together. Default: the one named label, target or class."""
    drop: Sequence[str]
    """Columns to leave out."""
    keep: Sequence[str]
    """Columns to use although they look like identifiers, or mix text with numbers."""
    groups: str | list[int]
    """The column, such as a patient's id, whose equal values stay in one split."""
    order_by: str | list[int]
    """The column of dates or numbers to split by: the earliest rows train, and the latest test."""
    task: Task
    """Default: classification for text and class codes, regression for measurements, and
    multilabel for columns of 0 and 1 that are not one-hot."""
    sample_weight: str | list[float]
    """The column that holds each row's weight in training and validation."""
    class_weight: Literal["balanced"] | dict[Any, float]
    """With balanced, all classes have the same total weight in training and validation."""
    header: bool
    """Whether a table's first row names its columns. Default: as the first rows show."""
    day_first: bool
    """Whether 01/02/2024 is in February, for a column of dates that does not show it."""
    decimal: DecimalMark
    """The decimal mark of a table whose numbers do not show it."""
    image_size: Count
    """The side in pixels that a directory's images are scaled to. Default: 32."""
    validation: Annotated[float, Field(gt=0, lt=1)]
    """The fraction of rows that choose the returned model. Default: 0.2; 0.1 for both MNISTs."""
    test: Annotated[float, Field(ge=0, lt=1)]
    """The fraction of rows for the final report, if the source has no test set. Default: 0.2."""
    split_seed: Natural
    """The seed of the split. Default: 0."""
