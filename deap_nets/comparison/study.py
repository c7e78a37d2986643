"""The result of comparing methods on one problem."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, get_args

import numpy as np
import pandas as pd

from deap_nets.comparison import statistics
from deap_nets.comparison.metrics import COST_METRICS, choose_metric
from deap_nets.comparison.report import Report
from deap_nets.comparison.tables import Table, choose_number_format, format_p_value
from deap_nets.runs.result import Result
from deap_nets.system.pickles import set_public_module

_QUANTILES = {"median": 0.5, "min": 0, "q1": 0.25, "q3": 0.75, "max": 1}


@set_public_module
class Study(Report):
    """The runs of several methods on one problem, as `compare` returns them.

    Attributes:
        results: Each method's `Result` for each seed.
        metric: The key of `Result.metrics` that is compared.
        baseline: The method that the others are tested against.
        implicit_differences: A description of each setting in which the methods differ
            although their options do not.
    """

    implicit_differences: Sequence[str] = ()  # a pickle of version 0.3.0 has none

    def __init__(
        self,
        results: dict[str, list[Result]],
        metric: str | None,
        baseline: str,
        implicit_differences: Sequence[str] = (),
    ) -> None:
        self.results, self.baseline = results, baseline
        self.metric = choose_metric([run for runs in results.values() for run in runs], metric)
        self.implicit_differences = implicit_differences

    @property
    def metric_label(self) -> str:
        """The metric's name in tables and figures, such as "test accuracy"."""
        return self.metric.replace("_", " ", 1)

    @property
    def is_percentage(self) -> bool:
        """Whether the metric is an accuracy from 0 to 1, which is shown as a percentage."""
        values = np.concatenate(list(self.get_values().values()))
        return self.metric.endswith("accuracy") and not ((values < 0) | (values > 1)).any()

    def get_values(self, metric: str | None = None) -> dict[str, np.ndarray]:
        """Return each method's value of `metric`, by default the study's, for each seed."""
        return {
            name: np.array([run.metrics[metric or self.metric] for run in runs], dtype=float)
            for name, runs in self.results.items()
        }

    def to_dataframe(self) -> pd.DataFrame:
        """Return a row for each method and seed, with the run's metrics."""
        return pd.DataFrame(
            {"method": name, "seed": run.settings["seed"], **run.metrics}
            for name, runs in self.results.items()
            for run in runs
        )

    def summary(self) -> pd.DataFrame:
        """Return a row for each method: the metric's quantiles, the corrected p, median costs."""
        scores = self.get_values()
        frame = pd.DataFrame(
            [np.quantile(values, list(_QUANTILES.values())) for values in scores.values()],
            pd.Index(list(scores), name="method"),
            list(_QUANTILES),
        )
        frame.insert(0, "seeds", list(map(len, scores.values())))
        baseline = scores.pop(self.baseline)
        p_values = [statistics.compute_mann_whitney_p(other, baseline) for other in scores.values()]
        frame["p"] = pd.Series(statistics.apply_holm_correction(p_values), list(scores))
        for cost in COST_METRICS:
            frame[cost] = list(map(np.median, self.get_values(cost).values()))
        return frame

    def _get_figure_functions(self) -> dict[str, Callable[[], Any]]:
        from deap_nets.plots.curves import XAxis, compare
        from deap_nets.plots.scores import draw_scores

        # The history has no test scores, and not every metric.
        column = f"validation_{self.metric.partition('_')[2]}"
        is_logged = all(column in runs[0].logbook[-1] for runs in self.results.values())
        draw_curves = partial(compare, self.results, column if is_logged else None)
        return {
            **{f"by-{x}": partial(draw_curves, x=x) for x in get_args(XAxis)},
            "scores": partial(
                draw_scores, self.get_values(), self.metric_label, self.is_percentage
            ),
        }

    def _build_table(self) -> Table:
        summary = self.summary()
        score_format = ".2%" if self.is_percentage else choose_number_format(summary["median"])
        seconds_format = choose_number_format(summary["seconds"], digits=3)
        rows = [["method", self.metric_label, "quartiles", "p", *COST_METRICS]]
        rows += [
            [
                name,
                format(row["median"], score_format),
                f"{row['q1']:{score_format}} to {row['q3']:{score_format}}",
                "baseline" if name == self.baseline else format_p_value(row["p"]),
                f"{row['generations']:,.0f}",
                f"{row['evaluations']:,.0f}",
                format(row["seconds"], seconds_format),
            ]
            for name, row in summary.iterrows()
        ]
        return Table(rows, self._build_notes(summary))

    def _build_notes(self, summary: pd.DataFrame) -> list[str]:
        seed_count, comparison_count = summary["seeds"].min(), len(summary) - 1
        notes = [f"Medians of {seed_count} seeds." if seed_count > 1 else "One seed."]
        if comparison_count:
            correction = f", Holm-corrected for {comparison_count} comparisons"
            notes.append(
                f"p: two-sided Mann-Whitney U test against {self.baseline}"
                f"{correction if comparison_count > 1 else ''}; "
                f"* is below {statistics.SIGNIFICANCE_LEVEL}."
            )
            if seed_count < (required := statistics.count_required_seeds(comparison_count)):
                notes.append(
                    f"Too few seeds for any difference to be significant: use {required} or more."
                )
        failed = summary.index[summary["median"].isna()]
        notes += [f"A run of {name} has no finite {self.metric_label}." for name in failed]
        return notes + [f"The methods also differ: {text}." for text in self.implicit_differences]
