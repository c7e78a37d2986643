"""NSGA-II, for several objectives at once.

Parents and offspring are sorted into fronts: those that nobody dominates, then those that only the
first front dominates, and so on. Whole fronts survive in that order. Of the last front that fits in
part, the members with the largest crowding distance survive. DEAP's `selNSGA2` does both.

Unless operators are given, offspring come from `toolbox.local_search` or `toolbox.pruning`.

Source: Deb, Pratap, Agarwal and Meyarivan (2002).
"""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from math import inf
from typing import TYPE_CHECKING, Any, ClassVar

import moocore
import numpy as np

from deap_nets.algorithms.base import MAX_INITIAL_DRAWS, Population, Progress
from deap_nets.algorithms.refining import (
    BATCH_ROWS,
    MAX_FULL_BATCH_ROWS,
    RefiningAlgorithm,
    specifies_operators,
)
from deap_nets.algorithms.textbook import MATING_POOL_FACTOR, Survival
from deap_nets.errors import InputError
from deap_nets.genomes.individual import Array, clone, has_failed, read_genes
from deap_nets.operators import sel_crowded, sel_nsga2
from deap_nets.operators.selection import get_weighted_fitness
from deap_nets.problems.batches import Batch

if TYPE_CHECKING:  # it imports torch, which the command line's help does not wait for
    from deap_nets.problems.objectives import Objective

# Model sizes span orders of magnitude, so their crowding distance is measured on this power.
SIZE_EXPONENT = 0.25


@dataclass(kw_only=True, eq=False)
class NSGA2(RefiningAlgorithm):
    """Finds a Pareto front. Any option of refinement adds the Lamarckian map."""

    name: ClassVar[str] = "nsga2"
    defaults: ClassVar[dict[str, Any]] = {"generations": 200, "conditioning": True}

    survival: Survival | None = None  # type: ignore[assignment]

    def prepare(self) -> None:
        if len(self.problem.objectives) < 2:
            raise InputError(
                "nsga2 needs at least two objectives, such as accuracy and loss, besides any "
                "constraints. For one, leave out the algorithm."
            )
        self._is_refining = any((self.steps, self.passes, self.lr, self.refine_batch_size))
        if self._is_refining:  # without write-back, the front's genes would not have its scores
            self.register_refinement(write_back=True)
        self._variation = None if specifies_operators(self.options) else self._create_variation()

    def get_batch(self, generation: int) -> Batch | None:
        """On a data set, return the same rows for every generation.

        On each new minibatch, a small model that is lucky would dominate a better one, and the
        front would lose its accurate end over a run. Constraints are judged on all rows.
        """
        if not self.problem.is_stationary:
            return super().get_batch(generation)
        size, is_unset = self.config.sample_count, self.config.batch_size is None
        if self.problem.constraints or not (size or (is_unset and self._variation)):
            return None
        return self.problem.get_first_batch(max(size or 0, MAX_FULL_BATCH_ROWS), self.config.seed)

    @property
    def has_outdated_fitness(self) -> bool:
        return super().has_outdated_fitness and not self.problem.is_stationary

    @property
    def shrinks_weights(self) -> bool:
        return bool(self._variation and self._variation.only_grows)

    def create_initial_population(self) -> Population:
        individuals = super().create_initial_population()
        if not self._variation:
            return individuals
        if not self.config.is_warm_start:  # all become copies of the first, so it must not fail
            draws = individuals[:MAX_INITIAL_DRAWS]
            valid = (each for each in draws if not has_failed(self.scored([each])[0]))
            individuals[0] = clone(next(valid, individuals[0]))
        return self._variation.initialize_population(individuals)

    def initialize_state(self) -> None:
        problem, costs = self.problem, self._get_finite_costs()
        if problem.constraints:  # the fitness of an infeasible individual is not its score
            genomes, objectives = list(map(read_genes, self.individuals)), problem.objectives
            scores = problem.score_in_blocks(genomes, self.current_batch, objectives, self.executor)
            costs = -scores * problem.fitness_weights
        worst_costs = np.nanmax(costs, axis=0) if len(costs) else np.zeros(len(problem.objectives))
        pairs = zip(problem.objectives, worst_costs, strict=True)
        self.reference_point = np.array([self._compute_reference_cost(*pair) for pair in pairs])

    def step(self, progress: Progress) -> None:
        if self._is_refining:
            self.update_learning_rate(progress)
        if self._variation:
            parents = self.create_mating_pool(progress)
            self._variation.begin_generation(parents, progress.spent, self.current_batch)
        super().step(progress)

    def create_mating_pool(self, progress: Progress) -> Population:
        # This also gives everyone the crowding distance, which DEAP's `selTournamentDCD` reads.
        pool = sel_crowded(self.individuals, MATING_POOL_FACTOR * self.population, evenly=True)
        return super().create_mating_pool(progress) if callable(self.config.parents) else pool

    def select_survivors(self, parents: Population, offspring: Population) -> Population:
        if callable(self.survival):
            return super().select_survivors(parents, offspring)
        everyone = offspring + parents
        if not self._variation:
            return sel_nsga2(everyone, self.population)
        # A monotonic transform changes the crowding distances and leaves dominance as it is.
        original = list(map(get_weighted_fitness, everyone))
        exponents = [SIZE_EXPONENT if each.is_model_size else 1 for each in self.problem.objectives]
        transformed = np.sign(original) * np.abs(original) ** exponents
        try:
            _assign_weighted_values(everyone, map(tuple, transformed.tolist()))
            return sel_nsga2(everyone, self.population)
        finally:
            _assign_weighted_values(everyone, original)

    def figures(self) -> dict[str, float]:
        hypervolume = moocore.hypervolume(self._get_finite_costs(), ref=self.reference_point)
        return {"hypervolume": float(hypervolume)}

    def _create_variation(self) -> Any:
        from deap_nets.toolbox.local_search import LocalSearchVariation  # these import torch
        from deap_nets.toolbox.pruning import PruningVariation

        problem, refiner = self.problem, self._refiner if self._is_refining else None
        variation: Any
        if self.config.encoding == "mask":
            variation = PruningVariation(problem, refiner)
        elif not problem.can_evaluate:  # guided variation evaluates candidates of its own
            return None
        else:
            if any(each.is_model_size and each.name == "nonzeros" for each in problem.objectives):
                warnings.warn("Only encoding='mask' sets weights to zero.", stacklevel=2)
            variation = LocalSearchVariation(
                self.toolbox.evaluator, self.executor, refiner, self._get_local_search_size()
            )
        self.register_operators(variation.mate, variation.mutate)
        return variation

    def _get_local_search_size(self) -> int | None:
        """Return the rows or episodes in a step of the local search, or None for all rows."""
        problem, size = self.problem, self.config.sample_count
        is_large = problem.count_samples(None) > MAX_FULL_BATCH_ROWS
        if problem.is_stationary and (size or (is_large and self.config.batch_size is None)):
            size = max(size or 0, BATCH_ROWS)  # its steps have a fixed length, so noise adds up
        batch = problem.get_first_batch(size, self.config.seed)
        return batch.size if batch else None

    def _compute_reference_cost(self, objective: Objective, worst_initial_cost: float) -> float:
        """Return the cost beyond which a member adds nothing to the hypervolume."""
        if objective.is_class_metric:
            return 0.0
        if not objective.is_model_size:
            return worst_initial_cost + 0.1 * (abs(worst_initial_cost) or 1)
        gene_count = self.problem.layout.size
        if objective.name == "nonzeros":
            return gene_count + 1.0
        largest_gene = float(np.abs(self.problem.codec.bounds or inf).max())
        return min(100 * worst_initial_cost or 1, gene_count * largest_gene**2)  # weights grow

    def _get_finite_costs(self) -> Array:
        costs = -np.array(list(map(get_weighted_fitness, self.individuals)))
        return costs[np.isfinite(costs).all(axis=1)]


def _assign_weighted_values(individuals: Population, rows: Iterable[tuple[float, ...]]) -> None:
    for individual, values in zip(individuals, rows, strict=True):
        individual.fitness.wvalues = values
