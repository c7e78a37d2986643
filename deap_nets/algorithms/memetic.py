"""The memetic algorithm: a GA in which a few steps of Adam refine each child before it is scored.

    child = adam(mutate(crossover(two parents)))

The refined genes are inherited (Lamarckian), or only their score counts (Baldwinian).

Unless operators or a learning rate are given, the algorithm tunes itself. A child is then the mean
of two parents, and inherits and mutates its learning rate and weight decay (`toolbox.tuning`).

Source: Ghosh and Kalidindi, arXiv 2410.20234.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import numpy as np

from deap_nets.algorithms.base import Population, PopulationSize, Progress
from deap_nets.algorithms.refining import (
    BATCH_ROWS,
    DEFAULT_REFINE_BATCH_SIZE,
    MAX_FULL_BATCH_ROWS,
    RefiningAlgorithm,
    specifies_operators,
)
from deap_nets.genomes.candidates import get_population_fitness
from deap_nets.genomes.individual import Individual, clone, read_genes
from deap_nets.genomes.scores import INFEASIBLE
from deap_nets.problems.batches import Batch, count_batches_per_epoch
from deap_nets.toolbox.tuning import cx_mean, mut_factors

# The remaining constants apply when the algorithm tunes itself.
# A child is refined for half an epoch, within these limits.
MIN_STEPS, MAX_STEPS = 20, 50
# The rates and decays of generation 0 are spread by a mutation of this many times the usual size.
INITIAL_SPREAD = 4
# The rate that a child's `lr_factor` multiplies, times the root of the widest layer's fan-in.
BASE_LEARNING_RATE = 0.15
# The decay that its `decay_factor` multiplies, for a warm start or unconditioned weights.
FALLBACK_WEIGHT_DECAY = 1e-4
PARENT_SHARE = 0.5


@dataclass(kw_only=True, eq=False)
class Memetic(RefiningAlgorithm):
    """A GA whose children learn."""

    name: ClassVar[str] = "memetic"
    defaults: ClassVar[dict[str, Any]] = {"generations": 100, "conditioning": True}

    population: PopulationSize = 20
    write_back: Annotated[bool, "Keep the refined genes, or only their score."] = True

    def get_conditional_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        if not self._should_tune(given):
            return {"parents": "tournament"}
        # Each selection on validation data overfits it a little, so there are few of them.
        return {"generations": 40} | ({"population": 10} if self.population == 20 else {})

    def prepare(self) -> None:
        super().prepare()
        self._is_tuning = self._should_tune(self.options)
        if self._is_tuning and not (self.steps or self.passes):
            batch_size = self.refine_batch_size or DEFAULT_REFINE_BATCH_SIZE
            epoch_length = count_batches_per_epoch(self.problem.count_samples(None), batch_size)
            self.steps = min(max(epoch_length // 2, MIN_STEPS), MAX_STEPS)
        self.register_refinement(self.write_back)
        if self._is_tuning:
            self._refiner.decay = self._refiner.decay or FALLBACK_WEIGHT_DECAY
            self.survival, self.elites = "generational", 0
            self.register_operators(cx_mean, mut_factors)

    def get_batch(self, generation: int) -> Batch | None:
        is_large = self.problem.count_samples(None) > MAX_FULL_BATCH_ROWS
        if self._is_tuning and is_large and self.config.batch_size is None:
            return Batch(BATCH_ROWS, self.config.seed, generation)
        return super().get_batch(generation)

    def create_initial_population(self) -> Population:
        if not self._is_tuning:
            return super().create_initial_population()
        # All start from the same genes, since the mean of unrelated networks is worse than either.
        given_count = len(self.problem.codec.get_initial_genomes())
        ancestors = self.draw_individuals(min(self.population, given_count or 1))
        copies = (clone(ancestors[index % len(ancestors)]) for index in range(self.population))
        return [mut_factors(each, INITIAL_SPREAD)[0] for each in copies]

    def step(self, progress: Progress) -> None:
        self.update_learning_rate(progress)
        super().step(progress)

    def compute_default_rate(self, progress: Progress) -> float:
        if not self._is_tuning:
            return super().compute_default_rate(progress)
        scale = min(self.problem.layout.compute_scales().values())
        return BASE_LEARNING_RATE * scale * (1 - progress.spent)

    def create_mating_pool(self, progress: Progress) -> Population:
        if not self._is_tuning:
            return super().create_mating_pool(progress)
        return self.individuals[: max(2, round(PARENT_SHARE * self.population))]

    def select_survivors(self, parents: Population, offspring: Population) -> Population:
        if not self._is_tuning:
            return super().select_survivors(parents, offspring)
        # Offspring are ranked on validation data, since training data favours the least decay.
        problem, genomes = self.problem, list(map(read_genes, offspring))
        objectives = [*problem.objectives, self._refiner.get_objective(problem)]
        scores = problem.score_in_blocks(genomes, "validation", objectives, self.executor)
        costs = np.where([objective.maximize for objective in objectives], -scores, scores)
        # This is equal for all that are feasible, and larger for a violation or a failure.
        infeasibility = np.maximum(-get_population_fitness(offspring), INFEASIBLE)
        return [offspring[index] for index in np.lexsort([*costs.T[::-1], infeasibility])]

    def champion(self) -> Individual:
        best = clone(self.individuals[0] if self._is_tuning else super().champion())
        if not self.write_back:  # the fitness is that of the refined genes, so return those
            refine = replace(self._refiner, write_back=True, lr=self.learning_rate)
            (best.fitness.values,) = refine(self.toolbox.evaluate, [best])
        return best

    def figures(self) -> dict[str, float]:
        if not self._is_tuning:
            return {}
        best = self.individuals[0]
        decay = self._refiner.decay * best.decay_factor
        return {"lr": self.learning_rate * best.lr_factor, "decay": decay}

    def _should_tune(self, given: Mapping[str, Any]) -> bool:
        options = {"lr": self.lr, "write_back": self.write_back, "survival": self.survival, **given}
        is_fixed = (
            specifies_operators(options) or options["lr"] or options.get("encoding") == "mask"
        )
        return options["write_back"] and not is_fixed
