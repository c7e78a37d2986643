"""NSGA-II's default variation for real-valued weights.

Mutating each member independently would divide the budget among all of them. Instead, in each
generation one parent is improved by an evolution strategy (Salimans et al., arXiv 1703.03864):

    genes += STEP_SIZE * sigma * sum(c[i] * noise[i])

where c holds the score differences of antithetic pairs, normalised to unit length. Every child
moves towards this local-search elite while keeping its own limit on the sum of squared weights, so
the elite's progress reaches the whole front.
"""

import random
from collections.abc import Sequence
from math import exp, inf
from typing import Any

import numpy as np

from deap_nets.executors.base import Executor
from deap_nets.genomes.candidates import PerturbationBatch
from deap_nets.genomes.individual import Array, Genes, Individual, read_genes, write_genes
from deap_nets.genomes.norms import ProjectionQueue
from deap_nets.genomes.scores import INFEASIBLE
from deap_nets.operators.selection import get_weighted_fitness
from deap_nets.problems.batches import Batch
from deap_nets.problems.objectives import SUM_OF_SQUARES
from deap_nets.problems.surrogates import get_surrogate_objectives, rewards_shrinking
from deap_nets.toolbox.evaluation import Evaluator
from deap_nets.toolbox.lamarckian import LamarckianMap
from deap_nets.toolbox.tuning import LogNormalMutation

PAIR_COUNT = 32
# The local search's step count grows with the genome, as the cost of scoring the children does.
MIN_STEPS, MAX_STEPS, GENES_PER_STEP = 10, 40, 200
INITIAL_SIGMA, STEP_SIZE = 0.6, 0.2
# The probability that the local search starts from the best parent in the first objective, and the
# factor by which its sum of squares may then grow. The second pair applies if `only_grows`.
BEST_START_PROBABILITY, BEST_START_GROWTH = 0.25, 1.2
METRIC_BEST_START_PROBABILITY, METRIC_BEST_START_GROWTH = 0.5, 4.0
# The probability that a child is the elite itself.
ELITE_COPY_PROBABILITY = 0.03
# The standard deviation of the logarithm of a child's rescaling.
RESCALING_SIGMA = 0.2
# Root mean squares of a genome, in units of each layer's initial scale. Below FULL_SCALE, sigma is
# proportional to it. The limits stop the ends of the front from underflowing and overflowing.
FULL_SCALE, MIN_SCALE, MAX_SCALE = 1.5, 1e-4, 4.0
LR_MUTATION = LogNormalMutation(low=0.25, up=8, sigma=0.2)


class LocalSearchVariation:
    """The crossover and mutation of a run. Call `begin_generation` before each generation.

    Args:
        evaluator: Holds the problem, and counts the local search's evaluations.
        executor: Scores the perturbations.
        refiner: The map that refines each child with Adam, if there is one.
        batch_size: The rows in each step of the local search. None stands for all of them.

    Attributes:
        only_grows: Whether rescaling may only enlarge a model. Shrinking one keeps its predicted
            classes, so without a loss among the objectives selection would shrink all to zero.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        executor: Executor,
        refiner: LamarckianMap | None,
        batch_size: int | None,
    ) -> None:
        self.batch_size = batch_size
        self.evaluator, self.executor, self.has_refiner = evaluator, executor, refiner is not None
        self.problem = problem = evaluator.problem
        objectives, layout = problem.objectives, problem.layout
        self.norms = problem.codec.norms if SUM_OF_SQUARES in objectives else None
        self.origin = self.norms.origin if self.norms else 0
        self.only_grows = rewards_shrinking(objectives)
        self.surrogates = get_surrogate_objectives(objectives)
        # The local search is only needed for what Adam does not already optimise.
        refined = {refiner.get_objective(problem)} if refiner else set()
        self.has_local_search = bool(self.surrogates.keys() - refined or problem.constraints)
        if refiner:
            refiner.limits_norm = self.norms is not None
        self.gene_scales = layout.expand_per_gene(layout.compute_scales().values()).numpy()
        self.step_count = min(max(layout.size // GENES_PER_STEP, MIN_STEPS), MAX_STEPS)
        self.elite: Genes | None = None
        self.projections = ProjectionQueue(problem.codec)

    def initialize_population(self, drawn: list[Individual]) -> list[Individual]:
        """Fill the population with copies of its first genomes, and return it.

        Crossover needs related parents: the mean of two unrelated networks is worse than either.
        """
        founder_count = len(self.problem.codec.get_initial_genomes()) or 1
        for index in range(founder_count, len(drawn)):
            write_genes(drawn[index], read_genes(drawn[index % founder_count]).copy())
        return drawn

    def begin_generation(
        self, parents: Sequence[Individual], progress: float, batch: Batch | None
    ) -> None:
        """Compute the generation's elite, when the share `progress` of the budget is spent."""
        self.batch = batch
        self.projections = ProjectionQueue(self.problem.codec)
        if not self.has_local_search:
            return
        probability = METRIC_BEST_START_PROBABILITY if self.only_grows else BEST_START_PROBABILITY
        is_best = random.random() < probability
        parent = max(parents, key=get_weighted_fitness) if is_best else random.choice(parents)
        genes, limit = self._get_starting_point(parent, is_best)
        weights = self._compute_scalarization_weights(parent, parents)
        self.elite = self._run_local_search(genes, limit, weights, INITIAL_SIGMA * (1 - progress))

    def mate(self, first: Individual, second: Individual) -> tuple[Individual, Individual]:
        """Move `first` towards the elite in place, or if there is none towards `second`."""
        if self.elite is None:
            target, share = read_genes(second), random.uniform(0, 0.5)
        else:
            target, share = self.elite, random.random()
        genes = read_genes(first)
        write_genes(first, genes + share * (target - genes))
        return first, second

    def mutate(self, child: Any) -> tuple[Individual]:
        """Mutate the child's inherited sum of squares and learning rate in place."""
        genes, limit = read_genes(child), inf
        if self.elite is not None and random.random() < ELITE_COPY_PROBABILITY:
            genes = self.elite
        elif self.norms:
            factor = self._sample_scale_factor(genes, RESCALING_SIGMA)
            limit = self._get_sum_of_squares(child) * factor**2
            genes = self._rescale(genes, max(1, factor))  # the projection does any shrinking
        if self.has_refiner:
            # `pace` is the inherited part of the rate. Checkpoints store it under that name.
            child.pace = LR_MUTATION.mutate(getattr(child, "pace", 1))
            child.lr_factor = child.pace * self._compute_relative_scale(genes)
        write_genes(child, self.projections.add(genes, limit))
        return (child,)

    def _get_starting_point(self, parent: Individual, is_best: bool) -> tuple[Genes, float]:
        """Return the local search's first genes, and the limit on their sum of squares."""
        genes = read_genes(parent)
        if not self.norms:
            return genes, inf
        if is_best and self.only_grows:  # cross-entropy is a poor surrogate while logits are small
            factor, growth = self._find_best_scale_factor(genes), METRIC_BEST_START_GROWTH
        else:
            factor = self._sample_scale_factor(genes, 2 * RESCALING_SIGMA)
            growth = BEST_START_GROWTH if is_best else 1
        limit = self._get_sum_of_squares(parent) * factor**2 * growth
        return self._rescale(genes, max(1, factor)), limit

    def _find_best_scale_factor(self, genes: Genes) -> float:
        """Return the factor, from `FULL_SCALE` upwards, that is best for the first surrogate."""
        problem, surrogate = self.problem, next(iter(self.surrogates), SUM_OF_SQUARES)
        factors = (1.5 ** np.arange(6) / self._compute_relative_scale(genes)).tolist()
        genomes = [problem.codec.repair_genes(self._rescale(genes, each)) for each in factors]
        scores = problem.score_in_blocks(genomes, self.batch, [surrogate], self.executor)
        self.evaluator.evaluation_count += len(genomes)
        return factors[np.nan_to_num(-scores if surrogate.maximize else scores, nan=inf).argmin()]

    def _run_local_search(self, genes: Genes, limit: float, weights: Array, sigma: float) -> Genes:
        """Return the genes after `step_count` steps, keeping their sum of squares in `limit`."""
        problem = self.problem
        batch = Batch(self.batch_size, random.getrandbits(62)) if self.batch_size else None
        objectives = [*self.surrogates, *(each.objective for each in problem.constraints)]
        signs = np.tile([1.0, -1.0], PAIR_COUNT)
        for step in range(self.step_count):
            scale = sigma * self._compute_relative_scale(genes)
            seeds = np.array([random.getrandbits(62) for _ in range(PAIR_COUNT)], np.int64)
            perturbations = PerturbationBatch(
                problem.noise, problem.to_device(genes), seeds.repeat(2), scale * signs
            )
            rows = batch and batch.advance(step)
            scores = problem.score_in_blocks(perturbations, rows, objectives, self.executor)
            for index, constraint in enumerate(problem.constraints, len(self.surrogates)):
                scores[:, index] = constraint.compute_violation(scores[:, index])
            with np.errstate(invalid="ignore"):  # a pair with a non-finite score contributes zero
                differences = np.nan_to_num(scores[::2] - scores[1::2], posinf=0, neginf=0)
            coefficients = _normalize_columns(_normalize_columns(differences) @ weights)
            genes = problem.noise.move_mean(genes, seeds, scale * STEP_SIZE * coefficients)
            genes = ProjectionQueue(problem.codec).add(genes, limit)()
        self.evaluator.evaluation_count += self.step_count * 2 * PAIR_COUNT
        return genes

    def _compute_scalarization_weights(
        self, parent: Individual, parents: Sequence[Individual]
    ) -> Array:
        """Return a signed weight for each surrogate, and then for each constraint's violation.

        A surrogate's weight is the parent's quantile in its objective, which extends the front.
        """
        fitness = get_weighted_fitness(parent)
        quantiles = (np.array(list(map(get_weighted_fitness, parents))) <= fitness).mean(axis=0)
        weights = [
            quantiles[index] * (1 if surrogate.maximize else -1)
            for surrogate, index in self.surrogates.items()
        ]
        violation_weight = -2.0 if fitness[0] < -INFEASIBLE else -1.0
        return np.array(weights + [violation_weight] * len(self.problem.constraints))

    def _get_sum_of_squares(self, individual: Individual) -> float:
        """Return the sum of squares in the fitness, which a child inherits from its parent."""
        value = individual.fitness.values[self.problem.objectives.index(SUM_OF_SQUARES)]
        if value < INFEASIBLE:
            return value
        return self.problem.codec.norms.compute_sums_of_squares(read_genes(individual)[None])[0]

    def _sample_scale_factor(self, genes: Genes, sigma: float) -> float:
        log_factor = random.gauss(0, sigma)
        if self.only_grows or self._compute_relative_scale(genes) < MIN_SCALE:
            log_factor = abs(log_factor)
        return min(exp(log_factor), max(1, MAX_SCALE / _compute_rms(genes / self.gene_scales)))

    def _compute_relative_scale(self, genes: Genes) -> float:
        """Return the genome's scale as a share of `FULL_SCALE`, at most 1."""
        if not self.norms:
            return 1
        return min(1, _compute_rms((genes - self.origin) / self.gene_scales) / FULL_SCALE)

    def _rescale(self, genes: Genes, factor: float) -> Genes:
        return self.origin + (genes - self.origin) * factor


def _compute_rms(values: Array) -> float:
    """Return the root mean square, with a positive lower bound so that it can be a divisor."""
    return max((float(np.dot(values, values)) / len(values)) ** 0.5, 1e-12)


def _normalize_columns(matrix: Array) -> Array:
    return matrix / np.maximum(np.sqrt(np.square(matrix).sum(axis=0)), 1e-300)
