"""An evolution strategy with antithetic samples and rank-based fitness shaping.

With n candidates x[i] = mean + sigma * noise[i], and their ranks u[i] scaled to -1..1:

    mean += learning_rate * sqrt(1.5 / n) * sum(u[i] * noise[i])

The learning rate decays linearly to zero while sigma stays constant. The mean therefore climbs a
smoothed objective, which works even where the real objective is flat almost everywhere.

Source: Salimans, Ho, Chen, Sidor and Sutskever, arXiv 1703.03864.
"""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from deap_nets.algorithms.base import Progress
from deap_nets.algorithms.distribution import DistributionBasedAlgorithm
from deap_nets.genomes.candidates import PerturbationBatch
from deap_nets.genomes.scores import Scores
from deap_nets.options import Positive

# The initial learning rate of a run of REFERENCE_GENERATIONS, with up to REFERENCE_OUTPUTS outputs.
BASE_LEARNING_RATE, REFERENCE_GENERATIONS, REFERENCE_OUTPUTS = 0.1, 1000, 10


@dataclass(kw_only=True, eq=False)
class EvolutionStrategy(DistributionBasedAlgorithm):
    """The mean moves along the noise of its better candidates."""

    name: ClassVar[str] = "es"
    defaults: ClassVar[dict[str, Any]] = {
        "generations": 1000,
        "batch_size": 1024,
        "conditioning": True,
    }

    mutation_size: Annotated[Positive, "The size of the noise."] = 0.35
    lr: Annotated[Positive | None, "The first learning rate."] = None

    def ask(self, progress: Progress) -> PerturbationBatch:
        return self.sample_antithetic(self.mutation_size)

    def tell(self, candidates: PerturbationBatch, scores: Scores, progress: Progress) -> None:
        learning_rate = (self.lr or self._compute_initial_rate(progress)) * (1 - progress.spent)
        ranks = 2 * scores[:-1].compute_ranks() / (self.population - 1) - 1
        shaped_fitness = ranks * (1.5 / self.population) ** 0.5  # gives a step of unit variance
        self.move_mean(candidates, scores, shaped_fitness * learning_rate / self.mutation_size)

    def _compute_initial_rate(self, progress: Progress) -> float:
        """Lower the rate for a long run. Raise it for many outputs, which share each step."""
        *_, last_shape = self.problem.layout.shapes.values()
        output_factor = min(2, max(1, last_shape[:1].numel() / REFERENCE_OUTPUTS) ** 0.2)
        length_factor = min(2, (REFERENCE_GENERATIONS / progress.horizon) ** 0.4)
        return BASE_LEARNING_RATE * length_factor * output_factor
