"""Limits on a score. A model that breaks one ranks below every model that breaks none."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from deap_nets.genomes.individual import Array
from deap_nets.problems.objectives import BUILT_IN, Objective, resolve_objectives


class Constraint(NamedTuple):
    """The range in which an objective's score has to lie."""

    objective: Objective
    low: float
    up: float

    def compute_violation(self, scores: Array) -> Array:
        """Return how far each score lies outside the range, relative to the limit it breaks."""
        nearest = np.clip(scores, self.low, self.up)
        with np.errstate(invalid="ignore"):  # an infinite score gives NaN, which ranks last
            return np.abs(scores - nearest) / np.where(nearest == 0, 1, np.abs(nearest))


def split_constraints(
    listed: Sequence[Any], default: Objective
) -> tuple[tuple[Objective, ...], tuple[Constraint, ...]]:
    """Return the objectives in a list, or `default` if it has none, and its constraints."""
    resolved = resolve_objectives(listed)
    constraints = tuple(
        Constraint(BUILT_IN[each.fn] if isinstance(each.fn, str) else each, *each.limits)
        for each in resolved
        if each.limits
    )
    return tuple(each for each in resolved if not each.limits) or (default,), constraints
