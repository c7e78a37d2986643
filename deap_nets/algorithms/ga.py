"""Truncation selection, recombination of all parents, and an adaptive mutation size.

With the better half of n candidates as x[1..m], from best to worst:

    w[i]  = log((m + 0.5) / i), scaled to a sum of 1
    mean  = sum(w[i] * x[i])
    sigma = initial_sigma * sigma_multiplier * (1 - spent)

That is a (mu/mu, lambda) strategy. Averaging cancels the useless part of the parents' mutations, so
they can be far larger than under two-parent crossover. Early in a run, `sigma_multiplier` grows
while over a fifth of the candidates beat the mean, and otherwise shrinks back to 1.

Source: the weights are those of Hansen's tutorial, arXiv 1604.00772, and the multiplier follows
Rechenberg's one-fifth success rule.
"""

from dataclasses import dataclass
from itertools import count
from typing import Any, ClassVar

import numpy as np

from deap_nets.algorithms.base import Population, Progress
from deap_nets.algorithms.deap_loops import Variation, run_mu_plus_lambda
from deap_nets.algorithms.distribution import DistributionBasedAlgorithm, InitialSigma
from deap_nets.genomes.candidates import DeferredPerturbation, PerturbationBatch
from deap_nets.genomes.individual import Individual, write_genes
from deap_nets.genomes.scores import Scores

# The initial sigma of a run with this many generations and candidates.
BASE_SIGMA, REFERENCE_GENERATIONS, REFERENCE_POPULATION = 0.45, 1000, 100
TARGET_SUCCESS_RATE, MULTIPLIER_STEP, MAX_MULTIPLIER = 0.2, 1.15, 1e12
# The share of the run during which the multiplier adapts.
ADAPTATION_SHARE = 0.3


@dataclass(kw_only=True, eq=False)
class GeneticAlgorithm(DistributionBasedAlgorithm):
    """Every candidate is a mutant of the rank-weighted mean of the previous better half."""

    name: ClassVar[str] = "ga"
    defaults: ClassVar[dict[str, Any]] = {
        "generations": 1000,
        "batch_size": 1024,
        "conditioning": True,
    }

    mutation_size: InitialSigma = None

    def initialize_state(self) -> None:
        super().initialize_state()
        self.sigma_multiplier = 1.0

    def ask(self, progress: Progress) -> PerturbationBatch:
        initial_sigma = self.mutation_size or self._compute_initial_sigma(progress)
        return self.sample_antithetic(initial_sigma * self.sigma_multiplier * (1 - progress.spent))

    def tell(self, candidates: PerturbationBatch, scores: Scores, progress: Progress) -> None:
        values, order = scores.to_weighted_values(), scores[:-1].argsort()
        parents = order[: self.population // 2]
        parents = parents[np.isfinite(values[parents, 0])]
        weights = np.zeros(self.population)
        weights[parents] = np.log((self.population // 2 + 0.5) / np.arange(1, len(parents) + 1))
        self.move_mean(candidates, scores, weights / (weights.sum() or 1))
        if progress.spent < ADAPTATION_SHARE:
            threshold = values[order[int(TARGET_SUCCESS_RATE * self.population)]]
            is_too_small = threshold.tolist() > values[-1].tolist()
            multiplier = self.sigma_multiplier * MULTIPLIER_STEP ** (1 if is_too_small else -1)
            self.sigma_multiplier = min(max(1, multiplier), MAX_MULTIPLIER)

    def step(self, progress: Progress) -> None:
        """Run `eaMuPlusLambda` with one parent: `mutate` samples, and `select` recombines."""
        candidates, indices = self.ask(progress), count()

        def mutate(child: Individual) -> tuple[Individual]:
            write_genes(child, DeferredPerturbation(candidates, next(indices)))
            return (child,)

        def select(offspring: Population) -> Population:
            weights = self.problem.fitness_weights
            weighted_values = np.array([child.fitness.wvalues for child in offspring])
            self.tell(candidates, Scores(weighted_values * weights, weights), progress)
            return [self.reference]

        variation = Variation([self.reference], len(candidates), 0, None, mutate)
        run_mu_plus_lambda(self.toolbox, variation, select)

    def _compute_initial_sigma(self, progress: Progress) -> float:
        length_factor = min(2, (REFERENCE_GENERATIONS / progress.horizon) ** (1 / 3))
        population_factor = min(1.5, (self.population / REFERENCE_POPULATION) ** 0.5)
        return BASE_SIGMA * length_factor * population_factor * self.sigma_factor
