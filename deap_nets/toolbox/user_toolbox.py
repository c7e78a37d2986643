"""A copy of the user's toolbox for one run, so that the run leaves the original unchanged."""

from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

from deap import base

from deap_nets.executors.base import Executor
from deap_nets.genomes.individual import Individual
from deap_nets.toolbox.evaluation import (
    BatchedMap,
    Evaluator,
    has_custom_evaluate,
    unwrap_partial,
)
from deap_nets.toolbox.lamarckian import LamarckianMap, remove_refinement


def copy_toolbox(original: base.Toolbox, executor: Executor) -> base.Toolbox:
    """Return a copy that evaluates on the run's executor.

    It shares the original's evaluator, which the user's own `evaluate` may call.
    """
    toolbox, scoring_map = copy(original), unwrap_partial(remove_refinement(original.map))
    if isinstance(scoring_map, BatchedMap) and type(executor) is not Executor:
        scoring_map = BatchedMap(executor)
    if not isinstance(scoring_map, BatchedMap) or has_custom_evaluate(original):
        scoring_map = partial(_map_and_count, original.evaluator, scoring_map)
    outer_map = unwrap_partial(original.map)
    is_refining = isinstance(outer_map, LamarckianMap)
    toolbox.register("map", replace(outer_map, inner=scoring_map) if is_refining else scoring_map)
    toolbox.register("population", _create_population, original)
    return toolbox


def _map_and_count(evaluator: Evaluator, mapper: Any, function: Any, individuals: Any) -> list[Any]:
    """Count evaluations that the evaluator does not see, or sees in another process."""
    count_before, values = evaluator.evaluation_count, list(mapper(function, individuals))
    evaluator.evaluation_count = count_before + len(values)
    return values


def _create_population(original: base.Toolbox, n: int) -> list[Individual]:
    """Convert the classes of `deap.creator` to `Individual`, which a checkpoint stores exactly."""
    population = original.population(n=n)
    for index, each in enumerate(population):
        if not isinstance(each, Individual):
            population[index] = Individual(each, tuple(each.fitness.weights))
            vars(population[index]).update({k: v for k, v in vars(each).items() if k != "fitness"})
    return population
