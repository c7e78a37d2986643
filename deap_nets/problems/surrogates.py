"""The surrogate objectives on which NSGA-II's local search scores its perturbations."""

from collections.abc import Sequence

from deap_nets.problems.objectives import (
    ACCURACY,
    LOSS,
    METRICS,
    SUM_OF_SQUARES,
    Objective,
    RowMean,
    WeightObjective,
)


def get_surrogate_objectives(objectives: Sequence[Objective]) -> dict[Objective, int]:
    """Map each surrogate objective to the index of the objective that it represents.

    A metric hardly changes under a small perturbation, so cross-entropy is added for it, and
    replaces accuracy. Objectives of the weights alone need no surrogate.
    """
    surrogates: dict[Objective, int] = {}
    for index, objective in enumerate(objectives):
        if objective in METRICS:
            surrogates.setdefault(LOSS, index)
        if objective is not ACCURACY and type(objective) is not WeightObjective:
            surrogates[objective] = index
    return surrogates


def rewards_shrinking(objectives: Sequence[Objective]) -> bool:
    """Return whether scaling a model down may improve its sum of squares at no other cost."""
    has_loss = any(type(each) is RowMean and each is not ACCURACY for each in objectives)
    return SUM_OF_SQUARES in objectives and not has_loss
