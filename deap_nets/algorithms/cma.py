"""CMA-ES, with a full covariance for a small genome and a diagonal one for a large genome.

Candidates are drawn from N(mean, sigma**2 * C). The mean moves to the rank-weighted average of the
better half, C adapts to the steps that succeeded, and sigma grows while successive steps point the
same way. `covariance.py` delegates those updates to `deap.cma` and `cmaes`.

Source: Hansen, arXiv 1604.00772.
"""

import random
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from deap_nets.algorithms.base import PopulationSize, Progress
from deap_nets.algorithms.covariance import DiagonalCovariance, FullCovariance
from deap_nets.algorithms.distribution import DistributionBasedAlgorithm, InitialSigma
from deap_nets.errors import InputError
from deap_nets.genomes import kernels
from deap_nets.genomes.candidates import ScoredPopulation
from deap_nets.genomes.individual import Array, read_genes
from deap_nets.genomes.scores import Scores
from deap_nets.genomes.serialization import Arrays, add_prefix, pack, strip_prefix, unpack
from deap_nets.operators.selection import get_weighted_fitness
from deap_nets.system.blas import limit_numpy_threads
from deap_nets.toolbox.building import require_population_memory

if TYPE_CHECKING:  # it imports torch, which the command line's help does not wait for
    from deap_nets.problems.base import Problem

MAX_FULL_COVARIANCE_GENES = 256
# Beyond this, drawing a number for each gene of each candidate costs more than it gains over `ga`.
MAX_DEFAULT_GENES = 10_000
INITIAL_SIGMA = 0.5
# The distribution restarts from its mean when its largest standard deviation leaves this range,
# or is this many times its smallest.
MIN_DEVIATION, MAX_DEVIATION, MAX_AXIS_RATIO = 1e-8, 1e8, 1e7


@dataclass(kw_only=True, eq=False)
class CMA(DistributionBasedAlgorithm):
    """Candidates come from a normal distribution that learns the size and shape of good steps."""

    name: ClassVar[str] = "cma"
    defaults: ClassVar[dict[str, Any]] = {
        "generations": 1000,
        "batch_size": 1024,
        "conditioning": True,
    }

    population: PopulationSize = 64
    mutation_size: InitialSigma = None

    @classmethod
    def is_suitable_default(cls, problem: Problem) -> bool:
        return problem.layout.size <= MAX_DEFAULT_GENES and problem.device.type == "cpu"

    def prepare(self) -> None:
        layout = self.problem.layout
        require_population_memory(self.population, 2 * layout.size)
        # The distribution's coordinates are the genes divided by these scales.
        scales = layout.expand_per_gene(layout.compute_scales().values())
        self._scales = scales.numpy().astype(float)

    def initialize_state(self) -> None:
        super().initialize_state()
        self._restart(read_genes(self.reference))

    def ask(self, progress: Progress) -> Array:
        noise = np.empty((self.population, len(self._scales)), np.float32)
        kernels.fill_with_noise(noise, np.array([random.getrandbits(62) for _ in noise]))
        with limit_numpy_threads():
            self._points = self._distribution.sample(noise)
        candidates = np.empty((self.population + 1, len(self._scales)), np.float32)
        np.multiply(self._points, self._scales, out=candidates[:-1], casting="same_kind")
        # Nothing validates external scores, which may drift. So their best candidate is measured
        # again in each generation, and scores of different generations are never compared.
        repeats_best = not (self.problem.can_evaluate or self.current_batch)
        candidates[-1] = read_genes(self.reference) if repeats_best else self.mean.numpy(force=True)
        return candidates

    def tell(self, candidates: Array, scores: Scores, progress: Progress) -> None:
        evaluated, order = ScoredPopulation(candidates, scores), scores[:-1].argsort()
        contenders = [evaluated[-1]]
        if not self.current_batch:  # the scores are exact, so the best candidate is no lucky one
            contenders.append(evaluated[order[0]])
            contenders += [self.reference] if self.problem.can_evaluate else []
        self.reference = max(contenders, key=get_weighted_fitness)
        self.individuals = ScoredPopulation(candidates[:-1], scores[:-1])
        self._update_distribution(self._points[order])

    def figures(self) -> dict[str, float]:
        return {"step_size": float(np.sqrt(np.mean(self._distribution.deviations**2)))}

    def state(self) -> Arrays:
        strategy = vars(self._distribution.strategy)
        saved = pack({name: strategy[name] for name in self._distribution.state_attributes})
        return super().state() | add_prefix("_distribution", saved)

    def restore(self, saved: Arrays) -> None:
        super().restore({key: array for key, array in saved.items() if not key.startswith("_")})
        self._restart(self.mean.numpy(force=True))
        copies = {key: array.copy() for key, array in strip_prefix("_distribution", saved).items()}
        vars(self._distribution.strategy).update(unpack(copies))

    def _restart(self, genes: Array) -> None:
        is_small = len(genes) <= MAX_FULL_COVARIANCE_GENES
        distribution_class = FullCovariance if is_small else DiagonalCovariance
        sigma = self.mutation_size or INITIAL_SIGMA * self.sigma_factor
        try:
            self._distribution = distribution_class(genes / self._scales, sigma, self.population)
        except AssertionError as error:
            raise InputError(f"cma cannot start with these genes and population: {error}") from None

    def _update_distribution(self, ranked_points: Array) -> None:
        distribution, codec = self._distribution, self.problem.codec
        with limit_numpy_threads(), np.errstate(invalid="ignore"):  # NaN leads to a restart below
            distribution.update(ranked_points)
        if codec.bounds:  # far outside the bounds, all candidates would get the same score
            low, up = (side / self._scales for side in codec.bounds)
            distribution.mean[:] = distribution.mean.clip(low, up)
        genes = codec.repair_genes((distribution.mean * self._scales).astype(np.float32))
        self.mean, deviations = self.problem.to_device(genes), distribution.deviations
        upper_limit = min(MAX_DEVIATION, MAX_AXIS_RATIO * deviations.min())
        if not MIN_DEVIATION < deviations.max() < upper_limit:
            self._restart(genes)
