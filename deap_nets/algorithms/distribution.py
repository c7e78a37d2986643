"""What the algorithms share that sample each generation from a distribution around one mean."""

import random
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, ClassVar

import numpy as np

from deap_nets.algorithms.base import OPERATOR_OPTIONS, Algorithm, Population
from deap_nets.executors.base import Executor
from deap_nets.genomes.candidates import Move, PerturbationBatch, ScoredPopulation
from deap_nets.genomes.individual import Array, Individual, read_genes
from deap_nets.genomes.scores import Scores
from deap_nets.genomes.serialization import Arrays
from deap_nets.options import Positive
from deap_nets.toolbox.building import require_population_memory
from deap_nets.toolbox.evaluation import BatchedMap, unwrap_partial
from deap_nets.toolbox.lamarckian import remove_refinement

if TYPE_CHECKING:
    from torch import Tensor

InitialSigma = Annotated[Positive | None, "The initial size of the noise."]
# The factor on the default noise of a run that starts from given weights.
WARM_START_SIGMA_FACTOR = 0.3
# Most of an update is noise, which accumulates in hidden layers and is fitted to small data sets.
# So each update multiplies the mean by 1 - decay * (the update's variance), where the decay is
# WEIGHT_DECAY times the input columns per training row, within these limits.
WEIGHT_DECAY, MAX_WEIGHT_DECAY, MIN_RETENTION = 45.0, 5.0, 0.95


@dataclass(kw_only=True, eq=False)
class DistributionBasedAlgorithm(Algorithm):
    """An algorithm whose state is a `mean` genome.

    Attributes:
        mean: The genes around which the next generation is sampled, as a tensor on the device.
        reference: The latest mean that has been evaluated. It is the last of `ask`'s candidates.
    """

    unused_options: ClassVar[frozenset[str]] = OPERATOR_OPTIONS
    keeps_candidates: ClassVar[bool] = False
    selects_survivors: ClassVar[bool] = True
    extra_candidate_count: ClassVar[int] = 1

    def prepare(self) -> None:
        require_population_memory(self.population, gene_count=0)
        self._last_move: Move | None = None
        # The user's `map` may have a cluster of its own.
        scoring_map = unwrap_partial(remove_refinement(self.toolbox.map))
        is_batched = isinstance(scoring_map, BatchedMap)
        self._scoring_executor = scoring_map.executor if is_batched else Executor()
        self._weight_decay = self._compute_weight_decay()

    @property
    def has_hidden_layers(self) -> bool:
        """Whether more than one weight matrix evolves."""
        return sum(len(shape) > 1 for shape in self.problem.layout.shapes.values()) > 1

    @property
    def sigma_factor(self) -> float:
        """The factor on the default size of the noise."""
        return WARM_START_SIGMA_FACTOR if self.config.is_warm_start else 1.0

    def create_initial_population(self) -> Population:
        init = self.config.init
        return self.draw_individuals(len(init) if isinstance(init, list) else 1)

    def initialize_state(self) -> None:
        self.reference = super().champion()
        self.mean: Tensor = self.problem.to_device(read_genes(self.reference))

    def champion(self) -> Individual:
        return self.reference

    def sample_antithetic(
        self, sigma: float, compares_only_pairs: bool = False
    ) -> PerturbationBatch:
        """Return `population` candidates in antithetic pairs, followed by the mean itself."""
        self._scoring_executor.set_mean(self.problem, self.mean, self._last_move)
        pair_seeds = [random.getrandbits(62) for _ in range(0, self.population, 2)]
        seeds = np.array(pair_seeds, np.int64).repeat(2)[: self.population]
        steps = sigma * (1.0 - 2 * (np.arange(self.population) % 2))
        seeds, steps = np.append(seeds, seeds[-1]), np.append(steps, 0)
        return PerturbationBatch(self.problem.noise, self.mean, seeds, steps, compares_only_pairs)

    def move_mean(self, candidates: PerturbationBatch, scores: Scores, weights: Array) -> None:
        """Add `sum(weights[i] * (candidate[i] - mean))` to the mean, and finish the generation."""
        samples = candidates[:-1]
        steps = np.add.reduceat(weights * samples.steps, np.arange(0, len(samples), 2))
        retention = max(MIN_RETENTION, 1 - self._weight_decay * float(steps @ steps))
        self._last_move = Move(samples.seeds[::2], steps, retention)
        self.individuals = ScoredPopulation(samples, scores[:-1])
        self.set_reference(candidates.mean, scores[-1:])
        self.mean = self.problem.noise.move_mean(candidates.mean, *self._last_move)

    def set_mean(self, genes: Tensor) -> None:
        """Replace the mean with the nearest valid genes. A cluster's workers then get it whole."""
        repair, self._last_move = self.problem.noise.repair, None
        self.mean = self.problem.to_device(repair(genes.numpy(force=True))) if repair else genes

    def set_reference(self, mean: Tensor, scores: Scores) -> None:
        """Store an evaluated mean. Its genes are copied from the device only if they are read."""
        self.reference = Individual.without_copy(partial(mean.numpy, force=True), scores.weights)
        self.reference.fitness.wvalues = tuple(scores.to_weighted_values()[0].tolist())

    def state(self) -> Arrays:
        # Storing the samples would build their genes, and resuming does not need them.
        samples, self.individuals = self.individuals, [self.reference]
        try:
            return super().state()
        finally:
            self.individuals = samples

    def restore(self, saved: Arrays) -> None:
        super().restore(saved)
        self.mean, self._last_move = self.problem.to_device(self.mean), None

    def refresh_fitness(self) -> None:
        (self.reference,) = self.scored([self.reference])

    def _compute_weight_decay(self) -> float:
        problem, whitened = self.problem, self.problem.codec.whitened_weight_names
        if not (self.has_hidden_layers and whitened) or self.config.is_warm_start:
            return 0.0
        column_count = problem.layout.shapes[whitened[0]][1]
        return min(MAX_WEIGHT_DECAY, WEIGHT_DECAY * column_count / problem.count_samples(None))
