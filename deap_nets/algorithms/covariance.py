"""The distribution that CMA-ES adapts: full from `deap.cma`, or diagonal from `cmaes`.

The libraries update it. Each class draws a whole generation from it at once, from given noise.
"""

from typing import Any

import numpy as np
from deap import cma

from deap_nets.genomes.individual import Array


class FullCovariance:
    """A covariance between all genes (Hansen and Ostermeier, 2001)."""

    # The attributes of `strategy` that change from one generation to the next.
    state_attributes = ("centroid", "sigma", "C", "ps", "pc", "update_count", "B", "diagD")

    def __init__(self, mean: Array, sigma: float, population: int) -> None:
        self.strategy = strategy = cma.Strategy(mean, sigma, lambda_=population)
        # The eigendecomposition is most of a generation's work, and the covariance changes slowly.
        # So it is computed only once in this many generations, as Hansen's tutorial recommends.
        rate = len(mean) * (strategy.ccov1 + strategy.ccovmu)
        self.decomposition_interval = max(1, int(0.5 / rate), len(mean) // 16)

    @property
    def mean(self) -> Array:
        return self.strategy.centroid

    @property
    def deviations(self) -> Array:
        """The standard deviation along each axis."""
        return self.strategy.sigma * self.strategy.diagD

    def sample(self, noise: Array) -> Array:
        """Turn rows of standard normal noise into points."""
        # A product's last bits depend on the order in memory, which a checkpoint does not keep.
        self.strategy.B = np.ascontiguousarray(self.strategy.B)
        return self.mean + (noise * self.deviations) @ self.strategy.B.T

    def update(self, ranked_points: Array) -> None:
        """Update the distribution from points that are sorted from best to worst."""
        strategy = self.strategy
        if (strategy.update_count + 1) % self.decomposition_interval:
            strategy.C = strategy.C.view(_MatrixWithCachedEigenvectors)
            strategy.C.decomposition = strategy.diagD**2, strategy.B
        strategy.update(list(ranked_points[: strategy.mu].view(_PresortedPoint)))
        strategy.C = np.asarray(strategy.C)


class DiagonalCovariance:
    """A variance for each gene (Ros and Hansen, 2008)."""

    # The library's only public way to save its state is pickle, which a checkpoint may not hold.
    state_attributes = ("_mean", "_sigma", "_C", "_p_sigma", "_pc", "_g")

    def __init__(self, mean: Array, sigma: float, population: int) -> None:
        from cmaes import SepCMA

        self.strategy = SepCMA(mean, sigma, seed=0, population_size=population)

    @property
    def mean(self) -> Array:
        return self.strategy.mean

    @property
    def deviations(self) -> Array:
        """The standard deviation of each gene."""
        return self.strategy._sigma * np.sqrt(self.strategy._C)

    def sample(self, noise: Array) -> Array:
        """Turn rows of standard normal noise into points."""
        return self.mean + noise * self.deviations

    def update(self, ranked_points: Array) -> None:
        """Update the distribution from points that are sorted from best to worst."""
        self.strategy.tell([(point, rank) for rank, point in enumerate(ranked_points)])


class _PresortedPoint(np.ndarray):
    """A point with a constant fitness, so that DEAP's stable sort keeps the given order."""

    fitness = 0


class _MatrixWithCachedEigenvectors(np.ndarray):
    """A matrix for which `numpy.linalg.eigh` returns `decomposition` without computing it.

    `deap.cma` calls `eigh` in every update and has no option to skip that. Arrays that are
    computed from this matrix inherit the attribute.
    """

    def __array_finalize__(self, source: Any) -> None:
        self.decomposition: Any = getattr(source, "decomposition", None)

    def __array_function__(self, function: Any, *call: Any) -> Any:
        if function is np.linalg.eigh:
            return self.decomposition
        return super().__array_function__(function, *call)
