"""The result of comparing methods on several problems."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import combinations
from math import comb
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from deap_nets.comparison import statistics
from deap_nets.comparison.report import Report
from deap_nets.comparison.study import Study
from deap_nets.comparison.tables import Table, choose_number_format, format_p_value
from deap_nets.system.pickles import set_public_module


class FriedmanResult(NamedTuple):
    """The chi-squared statistic of a Friedman test, and its p-value."""

    statistic: float
    pvalue: float


@set_public_module
class MultiProblemStudy(Report):
    """The studies of several problems, with the methods ranked by their median on each.

    Attributes:
        studies: Each problem's `Study`.
        maximize: For each problem, whether higher values of its metric are better.
        baseline: The method that effect sizes and the table's p-values refer to.
    """

    def __init__(self, studies: Mapping[str, Study], maximize: Mapping[str, bool]) -> None:
        self.studies, self.maximize = dict(studies), dict(maximize)
        self.baseline = next(iter(studies.values())).baseline

    def to_dataframe(self) -> pd.DataFrame:
        """Return a row for each problem, method and seed, with the run's metrics."""
        frames = {name: study.to_dataframe() for name, study in self.studies.items()}
        return pd.concat(frames, names=["problem"]).reset_index("problem").reset_index(drop=True)

    def get_medians(self) -> pd.DataFrame:
        """Return the median over the seeds, with a row for each method and a column per problem."""
        medians = {
            problem: {name: np.median(values) for name, values in study.get_values().items()}
            for problem, study in self.studies.items()
        }
        return pd.DataFrame(medians).rename_axis("method")

    def get_ranks(self) -> pd.DataFrame:
        """Return the ranks of `get_medians`. The best is 1, ties share a rank, and NaN is last."""
        return self.get_medians().apply(
            lambda medians: stats.rankdata(-self._to_fitness(medians.name, medians))
        )

    def compute_friedman_test(self) -> FriedmanResult:
        """Test whether the mean ranks differ. This is NaN for under 3 methods or 2 problems."""
        ranks = self.get_ranks().to_numpy()
        if len(ranks) < 3 or len(self.studies) < 2:
            return FriedmanResult(np.nan, np.nan)
        if (ranks == ranks[0]).all():  # SciPy's correction for ties would divide by zero
            return FriedmanResult(0.0, 1.0)
        return FriedmanResult(*map(float, stats.friedmanchisquare(*ranks)))

    def compute_pairwise_tests(self) -> pd.DataFrame:
        """Return a row for each ordered pair of methods, indexed by `method` and `other`.

        `wins` and `losses` count the problems on which `method` has the better and the worse
        median. `p` is from a sign test of those counts, with Holm's correction for all pairs.
        `a12` is the probability that a run of `method` beats one of `other`, averaged over the
        problems.
        """
        ranks = self.get_ranks()
        pairs = list(combinations(ranks.index, 2))
        differences = [ranks.loc[method] - ranks.loc[other] for method, other in pairs]
        counts = [(int((row < 0).sum()), int((row > 0).sum())) for row in differences]
        p_values = statistics.apply_holm_correction(
            [statistics.compute_sign_test_p(wins, losses) for wins, losses in counts]
        )
        rows = []
        for (method, other), (wins, losses), p in zip(pairs, counts, p_values, strict=True):
            a12 = self._compute_mean_a12(method, other)
            rows.append((method, other, wins, losses, a12, p))
            rows.append((other, method, losses, wins, 1 - a12, p))
        frame = pd.DataFrame(rows, columns=["method", "other", "wins", "losses", "a12", "p"])
        return frame.set_index(["method", "other"]).sort_index()

    def summary(self) -> pd.DataFrame:
        """Return a row for each method: its mean rank, and its tests against the baseline."""
        tests = self.compute_pairwise_tests().reset_index("other")
        against_baseline = tests[tests.pop("other") == self.baseline]
        return self.get_ranks().mean(axis=1).to_frame("mean_rank").join(against_baseline)

    def _to_fitness(self, problem: str, values: Any) -> np.ndarray:
        """Return scores with the sign that makes higher better, and with NaN as the lowest."""
        fitness = np.asarray(values) * (1 if self.maximize[problem] else -1)
        return np.where(np.isnan(fitness), -np.inf, fitness)

    def _compute_mean_a12(self, method: str, other: str) -> float:
        effect_sizes = []
        for problem, study in self.studies.items():
            values = study.get_values()
            samples = (self._to_fitness(problem, values[name]) for name in (method, other))
            effect_sizes.append(statistics.compute_a12(*samples))
        return float(np.mean(effect_sizes))

    def _get_figure_functions(self) -> dict[str, Callable[[], Any]]:
        from deap_nets.plots.scores import draw_problem_scores

        panels = {
            problem: (study.get_values(), study.metric_label, study.is_percentage)
            for problem, study in self.studies.items()
        }
        mean_ranks = self.summary()["mean_rank"].to_dict()
        return {"scores": partial(draw_problem_scores, panels, mean_ranks)}

    def _build_table(self) -> Table:
        medians = self.get_medians()
        formats = {
            problem: ".2%" if study.is_percentage else choose_number_format(medians[problem])
            for problem, study in self.studies.items()
        }
        rows = [["method", *self.studies, "mean rank", "A12", "p"]]
        for name, row in self.summary().iterrows():
            cells = [format(medians.loc[name, problem], formats[problem]) for problem in formats]
            is_baseline = name == self.baseline
            tests = ["", "baseline"] if is_baseline else [f"{row.a12:.2f}", format_p_value(row.p)]
            rows.append([name, *cells, f"{row.mean_rank:.2f}", *tests])
        return Table(rows, self._build_notes())

    def _build_notes(self) -> list[str]:
        results = next(iter(self.studies.values())).results
        seed_count, pair_count = len(results[self.baseline]), comb(len(results), 2)
        metrics = "; ".join(
            f"{problem}: {study.metric_label}, "
            f"{'higher' if self.maximize[problem] else 'lower'} is better"
            for problem, study in self.studies.items()
        )
        notes = [
            f"Medians of {seed_count} seeds." if seed_count > 1 else "One seed.",
            f"{metrics}.",
        ]
        if not np.isnan((friedman := self.compute_friedman_test()).pvalue):
            notes.append(
                f"Friedman test over {len(self.studies)} problems: "
                f"chi-squared = {friedman.statistic:.2f}, p = {format_p_value(friedman.pvalue)}."
            )
        if pair_count:
            correction = f", Holm-corrected for all {pair_count} pairs" if pair_count > 1 else ""
            notes += [
                f"A12: the probability that a run beats one of {self.baseline}, averaged over "
                "the problems.",
                f"p: two-sided sign test over the problems against {self.baseline}{correction}; "
                f"* is below {statistics.SIGNIFICANCE_LEVEL}.",
            ]
            if len(self.studies) < (required := statistics.count_required_problems(pair_count)):
                notes.append(
                    f"Too few problems for any pair to differ significantly: use {required} or "
                    "more. Each problem's own table tests its seeds."
                )
        problems_by_difference: dict[str, list[str]] = {}
        for problem, study in self.studies.items():
            for text in study.implicit_differences:
                problems_by_difference.setdefault(text, []).append(problem)
        return notes + [
            f"On {', '.join(problems)}, the methods also differ: {text}."
            for text, problems in problems_by_difference.items()
        ]
