"""The columns of a run's history or of any DEAP Logbook, as arrays."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from deap import tools

from deap_nets.data.arrays import Array
from deap_nets.errors import InputError, build_unknown_name_error

X_AXES = ("generation", "evaluations", "seconds")
SPLITS = {"train_": "training", "validation_": "validation"}
# The metrics of problems that have no rows to split.
_METRICS_WITHOUT_SPLITS = ("return", "score")


class HistoryColumns(dict[str, Array]):
    """A chapter's statistics are named like "fitness max", and a tuple's parts like "max[0]"."""

    def __init__(self, logbook: tools.Logbook) -> None:
        if not logbook:
            raise InputError("This run holds no history to draw.")
        super().__init__(_flatten(logbook))
        self.setdefault("generation", self.pop("gen", np.arange(len(logbook))))
        for name in self.keys() & {"nevals", "evals"}:  # DEAP counts those of one generation
            self.setdefault("evaluations", np.nancumsum(self.pop(name)))

    def __missing__(self, name: str) -> Array:
        raise build_unknown_name_error("history column", name, self)

    @property
    def metrics(self) -> list[str]:
        """The names of the run's metrics. A stock Logbook has statistics instead."""
        split = [name.partition("_")[2] for name in self if name.startswith(tuple(SPLITS))]
        return list(
            dict.fromkeys([*split, *(name for name in _METRICS_WITHOUT_SPLITS if name in self)])
        )

    def choose_columns(self, metric: str | None) -> tuple[str, dict[str, str]]:
        """Return a label for the axis, and a legend label for each column of `metric`."""
        if metric is None and self.metrics:
            metric = "accuracy" if "accuracy" in self.metrics else self.metrics[0]
        splits = {f"{prefix}{metric}": label for prefix, label in SPLITS.items()}
        chosen = {name: label for name, label in splits.items() if name in self}
        chosen |= {
            name: name
            for name in self
            if name not in X_AXES and (not metric or _matches_name(name, metric))
        }
        if not chosen:
            raise build_unknown_name_error(
                "history column", metric or "statistic", [*self.metrics, *self]
            )
        return metric or "value", chosen

    def choose_comparison_column(self, metric: str | None) -> str:
        """Return the one column of `metric` to compare runs by."""
        names = self.choose_columns(metric)[1]
        # A Logbook does not say whether its min or its max is the best, so prefer its mean.
        return max(
            names,
            key=lambda name: (
                name.startswith("validation_"),
                _matches_name(name, "fitness"),
                _matches_name(name, "avg") or _matches_name(name, "mean"),
            ),
        )


def _matches_name(column: str, name: str) -> bool:
    """Return whether `name` is the column's name, its chapter or its statistic."""
    return any(f" {name} " in f" {candidate} " for candidate in (column, column.partition("[")[0]))


def _flatten(logbook: tools.Logbook, inherited: Any = ()) -> Iterator[tuple[str, Array]]:
    names = dict.fromkeys(name for row in logbook for name in row)
    for name in names:
        if name not in inherited:  # DEAP copies a record's plain fields into each chapter
            yield from _split_into_columns(str(name), logbook.select(name))
    for title, chapter in logbook.chapters.items():
        if len(chapter) == len(logbook):
            yield from ((f"{title} {name}", values) for name, values in _flatten(chapter, names))


def _split_into_columns(name: str, cells: list[Any]) -> Iterator[tuple[str, Array]]:
    """Yield a column for each part of the cells. A missing value is NaN; text is skipped."""
    try:
        parts = [np.ravel(np.asarray(cell, dtype=float)) for cell in cells]
        table = np.stack(np.broadcast_arrays(*parts), axis=1)
    except TypeError, ValueError:
        return
    for index, values in enumerate(table):
        yield name if len(table) == 1 else f"{name}[{index}]", values
