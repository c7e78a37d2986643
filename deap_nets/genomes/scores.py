"""The outcome of evaluating a block of candidates."""

from dataclasses import dataclass

import numpy as np

from deap_nets.genomes.individual import Array

# A DEAP fitness has no field for a violation. So every objective of a candidate that breaks a
# constraint is reported to DEAP as worse than this value, in proportion to the violation.
INFEASIBLE = 1e30


@dataclass(frozen=True, slots=True, eq=False)
class Scores:
    """A row for each candidate, in the order in which the candidates were given.

    Attributes:
        objectives: The (candidates, objectives) scores, in their own units.
        weights: DEAP's fitness weights: 1 for each maximised objective and -1 for each minimised.
        violations: Each candidate's total constraint violation, or None without constraints.
        measures: The (candidates, measures) behaviour descriptors, or None without measures.

    >>> scores = Scores(np.array([[3.0], [np.nan], [1.0], [3.0]]), weights=(-1.0,))
    >>> scores.argsort().tolist(), scores.compute_ranks().tolist()
    ([2, 0, 3, 1], [1.5, 0.0, 3.0, 1.5])
    """

    objectives: Array
    weights: tuple[float, ...]
    violations: Array | None = None
    measures: Array | None = None

    def __len__(self) -> int:
        return len(self.objectives)

    def __getitem__(self, rows: slice | Array) -> Scores:
        violations = None if self.violations is None else self.violations[rows]
        measures = None if self.measures is None else self.measures[rows]
        return Scores(self.objectives[rows], self.weights, violations, measures)

    @property
    def fitness(self) -> Array:
        """The first objective, signed so that higher is better. A failed candidate has -inf."""
        return self.to_weighted_values()[:, 0]

    def to_weighted_values(self) -> Array:
        """Return DEAP's `fitness.wvalues` as a matrix, in which higher is always better."""
        values = self.objectives * self.weights
        if self.violations is not None:
            violations = self.violations[:, None]
            with np.errstate(invalid="ignore"):  # 0 * inf is NaN, so a failure stays a failure
                penalties = 0 * values - INFEASIBLE * (2 + violations)
            values = np.where(violations == 0, values, penalties)
        if not (is_finite := np.isfinite(values)).all():
            values[~is_finite.all(axis=1)] = -np.inf
        return values

    def argsort(self) -> Array:
        """Return the indices from best to worst. Later objectives break ties in earlier ones."""
        return np.lexsort(-self.to_weighted_values().T[::-1])

    def compute_ranks(self) -> Array:
        """Return ranks from 0 for the worst candidate. Tied candidates share their mean rank."""
        order = self.argsort()[::-1]
        ordered = self.to_weighted_values()[order]
        starts = np.flatnonzero(np.append(True, (ordered[1:] != ordered[:-1]).any(axis=1)))
        counts = np.diff(starts, append=len(order))
        ranks = np.empty(len(order))
        ranks[order] = np.repeat(starts + (counts - 1) / 2, counts)
        return ranks
