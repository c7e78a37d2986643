"""Augmented random search, the default for policies.

Each antithetic pair plays episodes of its own. With d as the vector of each pair's difference in
score, r as that of its difference in rank utility, and unit(v) = v / |v|:

    direction = unit(spent**2 * unit(d) + (1 - spent**2) * unit(r))
    mean     += STEP_SIZE * sigma * sum(direction[k] * noise[k]) + momentum * (the previous update)

Early in a run the ranks of the better half dominate, which escapes a safe but poor policy. Later
the scores dominate, so that a rare crash weighs as much as it costs.

Source: Mania, Guy and Recht, arXiv 1803.07055. The paper keeps sigma constant and uses only d,
without momentum.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from deap_nets.algorithms.base import PopulationSize, Progress
from deap_nets.algorithms.distribution import DistributionBasedAlgorithm, InitialSigma
from deap_nets.genomes.candidates import PerturbationBatch
from deap_nets.genomes.individual import Array
from deap_nets.genomes.scores import Scores

if TYPE_CHECKING:
    from torch import Tensor

# This noise moves an action about half of the way from the middle of its range to a bound.
INITIAL_SIGMA = 0.5
# Sigma decays linearly to this share of its initial value.
FINAL_SIGMA_SHARE = 0.1
# The length of an update, as a share of sigma.
STEP_SIZE = 0.3
# Updates of a fixed length grow the weights as a random walk does, until the noise has no effect.
# Momentum speeds that up, so its updates shrink with the square root of a longer run's length.
MOMENTUM_REFERENCE_GENERATIONS = 50


@dataclass(kw_only=True, eq=False)
class AugmentedRandomSearch(DistributionBasedAlgorithm):
    """The mean moves along each pair's noise, by how much the better of the two gained."""

    name: ClassVar[str] = "ars"
    defaults: ClassVar[dict[str, Any]] = {
        "generations": 1000,
        "batch_size": 1024,
        "conditioning": True,
    }

    population: PopulationSize = 32
    mutation_size: InitialSigma = None
    momentum: Annotated[
        float, Field(ge=0, lt=1), "The share of the previous update that is added to the next."
    ] = 0.0

    def prepare(self) -> None:
        super().prepare()
        self.velocity: Any = None

    def ask(self, progress: Progress) -> PerturbationBatch:
        initial_sigma = self.mutation_size or INITIAL_SIGMA * self.sigma_factor
        sigma = initial_sigma * (1 - (1 - FINAL_SIGMA_SHARE) * progress.spent)
        return self.sample_antithetic(sigma, compares_only_pairs=True)

    def tell(self, candidates: PerturbationBatch, scores: Scores, progress: Progress) -> None:
        # In an odd population, the mean is the partner of the last candidate.
        fitness = scores.fitness[: len(scores) // 2 * 2]
        weights = np.zeros(self.population)
        if (finite := fitness[np.isfinite(fitness)]).size:
            fitness[~np.isfinite(fitness)] = finite.min() - (np.ptp(finite) or 1)
            ranks = 1 + np.searchsorted(np.sort(-fitness), -fitness)  # equal for ties
            utilities = np.log((len(fitness) + 1) / 2 / ranks).clip(0)
            score_share = progress.spent**2
            direction = score_share * _compute_pair_differences(fitness)
            direction += (1 - score_share) * _compute_pair_differences(utilities)
            weights[::2] = self._compute_step_size(progress) * _normalize(direction)
        self.move_mean(candidates, scores, weights)
        if self.momentum:
            self._apply_momentum(candidates.mean)

    def _compute_step_size(self, progress: Progress) -> float:
        if not self.momentum:
            return STEP_SIZE
        return STEP_SIZE * min(1, MOMENTUM_REFERENCE_GENERATIONS / progress.horizon) ** 0.5

    def _apply_momentum(self, previous_mean: Tensor) -> None:
        if self.velocity is not None:
            self.set_mean(self.mean.add(self.velocity.to(self.mean), alpha=self.momentum))
        self.velocity = self.mean - previous_mean


def _compute_pair_differences(values: Array) -> Array:
    return _normalize(values[::2] - values[1::2])


def _normalize(vector: Array) -> Array:
    return vector / (np.linalg.norm(vector) or 1)
