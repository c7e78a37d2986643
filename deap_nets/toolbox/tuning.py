"""Variation for population-based training (Jaderberg et al., arXiv 1711.09846).

An individual's `lr_factor` and `decay_factor` multiply the learning rate and the weight decay of
the Lamarckian map. A child inherits both, and mutates each as

    factor = clip(factor * exp(strength * sigma * N(0, 1)), low, up)
"""

import random
from typing import Any, NamedTuple

from deap_nets.genomes.individual import Individual, read_genes, write_genes


class LogNormalMutation(NamedTuple):
    """The self-adaptation of a positive hyperparameter that lies between `low` and `up`."""

    low: float
    up: float
    sigma: float

    def mutate(self, value: float, strength: float = 1) -> float:
        """Return `value` times a log-normal ratio of deviation `strength * sigma`, clipped."""
        ratio = random.lognormvariate(0, strength * self.sigma)
        return min(max(value * ratio, self.low), self.up)


# A low learning rate wins the next selection but converges slowly, so its lower bound is high.
LR_MUTATION = LogNormalMutation(low=0.45, up=6, sigma=0.3)
DECAY_MUTATION = LogNormalMutation(low=1e-3, up=1e3, sigma=0.3)


def mut_factors(individual: Any, strength: float = 1) -> tuple[Individual]:
    """Mutate an individual's `lr_factor` and `decay_factor` in place. Both start at 1.

    Args:
        individual: The individual.
        strength: A multiplier for the standard deviation of both factors' logarithms.
    """
    individual.lr_factor = LR_MUTATION.mutate(getattr(individual, "lr_factor", 1), strength)
    decay_factor = getattr(individual, "decay_factor", 1)
    individual.decay_factor = DECAY_MUTATION.mutate(decay_factor, strength)
    return (individual,)


def cx_mean(first: Individual, second: Individual) -> tuple[Individual, Individual]:
    """Replace the genes of `first` by the mean of both, which averages out their gradient noise."""
    write_genes(first, (read_genes(first) + read_genes(second)) / 2)
    return first, second
