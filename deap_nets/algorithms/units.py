"""Node perturbation: noise on a layer's outputs instead of its weights, scored on each sample.

For a layer y = W x + b, candidate k of K adds sigma * e[k] to y, where e[k] is a vector of signs.
With f[k, r] as its score on sample r and f[0, r] as the score without noise:

    g[r]    = sum over k of (f[k, r] - f[0, r]) * e[k] / (K * sigma)     estimates df/dy
    grad W  = sum over r of outer(g[r], x[r])
    grad b  = sum over r of g[r]
    mean    = AdamW(mean, grad)

Where the score is nonsmooth, antithetic pairs and central differences replace f[0, r]. There is no
backward pass. Source: Dalm, van Gerven and Ahmad, arXiv 2310.00965, who survey the method and also
decorrelate the layers' inputs.
"""

import random
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, cast

from deap_nets.algorithms.base import Population, PopulationSize, Progress
from deap_nets.algorithms.distribution import DistributionBasedAlgorithm
from deap_nets.errors import InputError
from deap_nets.genomes.individual import Individual
from deap_nets.genomes.scores import Scores
from deap_nets.options import Positive
from deap_nets.problems.batches import BatchSpec
from deap_nets.problems.per_sample import GradientEstimator, PerSampleScores, UnitPerturbations
from deap_nets.toolbox.evaluation import has_custom_evaluate

if TYPE_CHECKING:
    from torch import Tensor

    from deap_nets.genomes.adam_step import ScaledAdam
    from deap_nets.problems.base import Problem

# The peak learning rate, in units of each gene's scale, for a run of REFERENCE_GENERATIONS.
BASE_LEARNING_RATE, REFERENCE_GENERATIONS = 0.2, 2000
# The factor on the learning rate for weights that are already trained.
FINE_TUNING_RATE_FACTOR = 0.1
# Without a warm-up, the first steps can move a unit so far from its threshold that no perturbation
# crosses it again. The warm-up lasts for the shorter of these two.
WARM_UP_GENERATIONS, WARM_UP_FRACTION = 100, 1 / 6
# The weight decay is this value divided by the fourth root of the number of training samples.
WEIGHT_DECAY = 0.3
# The moving average of the mean spans about this fraction of the generations so far.
AVERAGING_FRACTION = 1 / 8
# The factor on the initial weights of a single layer. It has no symmetry to break, and a small
# validation set could otherwise rank a random initialisation above the trained model.
SINGLE_LAYER_INIT_SCALE = 0.1


@dataclass(kw_only=True, eq=False)
class NodePerturbation(DistributionBasedAlgorithm):
    """Adam on a gradient that is estimated from the per-sample scores of perturbed units."""

    name: ClassVar[str] = "units"
    defaults: ClassVar[dict[str, Any]] = {
        "generations": 1000,
        "batch_size": 256,
        "conditioning": True,
    }

    population: PopulationSize = 64
    mutation_size: Annotated[Positive | None, "The size of the noise."] = None
    lr: Annotated[Positive | None, "The first learning rate."] = None

    @classmethod
    def is_suitable_default(cls, problem: Problem) -> bool:
        return not _find_unmet_requirement(problem)

    def prepare(self) -> None:
        requirement = _find_unmet_requirement(self.problem)
        if not requirement and has_custom_evaluate(self.toolbox):
            requirement = "the toolbox's original evaluate function"
        if requirement:
            raise InputError(f"algorithm='units' needs {requirement}. Use 'ga' or 'es'.")
        super().prepare()

    @property
    def passes_per_generation(self) -> int:
        return 4  # candidates share most of the forward pass

    def initialize_state(self) -> None:
        super().initialize_state()
        self.moving_average = self.mean
        self.moments = self.mean.new_zeros(len(self.mean)), self.mean.new_zeros(len(self.mean))
        self.is_nonsmooth: list[bool] | None = None
        self.min_noise_scales: Tensor | None = None

    def draw_individuals(self, count: int) -> Population:
        individuals, codec = super().draw_individuals(count), self.problem.codec
        if codec.init == "fresh" and codec.whitened_weight_names and not self.has_hidden_layers:
            for individual in individuals:
                individual.genes = codec.repair_genes(SINGLE_LAYER_INIT_SCALE * individual.genes)
        return individuals

    def ask(self, progress: Progress) -> UnitPerturbations:
        """Return the candidates of the next generation."""
        # Smoothness changes ever more slowly, so it is tested in generations 1, 2, 4, 8 and so on.
        is_test_due = progress.generation.bit_count() == 1
        return UnitPerturbations(
            mean=self.mean,
            seed=random.getrandbits(62),
            population_size=self.population,
            sigma=self.mutation_size,
            training_progress=1 if self.config.is_warm_start else progress.spent,
            is_nonsmooth=None if is_test_due else self.is_nonsmooth,
            min_noise_scales=self.min_noise_scales,
        )

    def evaluate(self, candidates: UnitPerturbations, batch: BatchSpec) -> Scores:
        """Return the scores, and keep the gradient for `tell`."""
        self._batch = batch
        self._estimate = self._estimator.estimate_gradient(candidates, batch, self.executor)
        matrix = self._estimate.scores.numpy(force=True).astype(float)[:, None]
        return self.toolbox.evaluator.record_evaluations(self.problem.to_scores(matrix))

    def tell(self, candidates: UnitPerturbations, scores: Scores, progress: Progress) -> None:
        """Take an Adam step along the gradient that `evaluate` estimated."""
        estimate = self._estimate
        mean, moments = self._adam.apply_adam_step(
            candidates.mean,
            self.moments,
            estimate.gradient,
            step_number=progress.generation,
            learning_rate=self._compute_learning_rate(progress, estimate.is_fine_tuning),
        )
        candidates = replace(candidates, is_nonsmooth=estimate.is_nonsmooth)
        mean = self._adam.clip(self._estimator.correct_output_bias(mean, candidates, self._batch))
        self.set_reference(candidates.mean, scores[:1])
        # Noise on units does not change the genes, so every candidate has those of the mean.
        self.individuals = [self.reference] * self.population
        self.mean, self.moments = mean, moments
        self.is_nonsmooth, self.min_noise_scales = estimate.is_nonsmooth, estimate.min_noise_scales
        averaging_rate = min(1, 1 / (AVERAGING_FRACTION * progress.generation))
        self.moving_average = self.moving_average.to(mean).lerp(mean, averaging_rate)

    def champion(self) -> Individual:
        """Return the moving average. Among the noisy means, validation would select by chance."""
        genes = self.moving_average.numpy(force=True)
        return self.scored([Individual(genes, self.problem.fitness_weights)])[0]

    def _compute_learning_rate(self, progress: Progress, is_fine_tuning: bool) -> float:
        """Return the rate after a linear warm-up and a linear decay. Longer runs peak lower."""
        peak_rate = BASE_LEARNING_RATE * min(1.5, (REFERENCE_GENERATIONS / progress.horizon) ** 0.3)
        if self.config.is_warm_start:
            peak_rate = self.lr or peak_rate * FINE_TUNING_RATE_FACTOR
        else:
            peak_rate = (self.lr or peak_rate) * (FINE_TUNING_RATE_FACTOR if is_fine_tuning else 1)
        warm_up = min(WARM_UP_GENERATIONS, WARM_UP_FRACTION * progress.horizon)
        return peak_rate * min(1, progress.generation / warm_up) * (1 - progress.spent)

    @cached_property
    def _estimator(self) -> GradientEstimator:
        return cast(PerSampleScores, self.problem).create_gradient_estimator()

    @cached_property
    def _adam(self) -> ScaledAdam:
        from deap_nets.genomes.adam_step import ScaledAdam

        problem = self.problem
        weight_decay = (
            0 if self.config.is_warm_start else WEIGHT_DECAY * problem.count_samples(None) ** -0.25
        )
        scales = self._estimator.get_gene_scales()
        return ScaledAdam(problem.codec, scales, problem.fitness_weights[0], weight_decay)


def _find_unmet_requirement(problem: Problem) -> str | None:
    """Return a description of what `problem` lacks for this algorithm, or None."""
    if not isinstance(problem, PerSampleScores):
        return "a data set"
    objective, *other_objectives = problem.objectives
    if other_objectives or problem.constraints or not objective.is_row_mean:
        return "one objective that is a mean over rows (per_row=True), and no constraint"
    return None
