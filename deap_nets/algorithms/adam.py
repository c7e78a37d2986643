"""Plain Adam, as a baseline. Its population is one individual, and a generation is an epoch.

With g as the gradient on a batch, and m and v as running means of g and of its square:

    weights -= learning_rate * m / (sqrt(v) + epsilon)

Source: Kingma and Ba, arXiv 1412.6980. The step itself is torch's.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from deap_nets.algorithms.base import OPERATOR_OPTIONS, Algorithm, Progress
from deap_nets.genomes.individual import Individual, read_genes
from deap_nets.genomes.serialization import Arrays
from deap_nets.options import Positive
from deap_nets.problems.batches import count_batches_per_epoch
from deap_nets.problems.differentiable import require_differentiable

if TYPE_CHECKING:  # it imports torch, which the command line's help does not wait for
    from deap_nets.problems.base import Problem

LearningRate = Annotated[
    Positive | None, "A fixed learning rate. Default: one that fits the model, and decays."
]
# The initial rate of a run of REFERENCE_STEPS, times the root of the widest layer's fan-in.
BASE_LEARNING_RATE, REFERENCE_STEPS = 0.25, 1000
WEIGHT_DECAY = 0.1


@dataclass(kw_only=True, eq=False)
class Adam(Algorithm):
    """The fitness is the score on all training rows after each epoch."""

    name: ClassVar[str] = "adam"
    defaults: ClassVar[dict[str, Any]] = {
        "generations": 100,
        "batch_size": 64,
        "conditioning": True,
    }
    unused_options: ClassVar[frozenset[str]] = OPERATOR_OPTIONS

    population: ClassVar[int] = 1  # type: ignore[misc]
    lr: LearningRate = None

    def prepare(self) -> None:
        self._differentiable = require_differentiable(self.problem)
        self._objective = self._differentiable.get_differentiable_objective()
        self.moments: Arrays = {}

    def get_batch(self, generation: int) -> None:
        return None

    def step(self, progress: Progress) -> None:
        problem, first_batch = self.problem, super().get_batch(0)
        row_count = problem.count_samples(None)
        step_count = count_batches_per_epoch(row_count, first_batch.size) if first_batch else 1
        rate = self.lr or compute_learning_rate(problem, progress, step_count)
        steps_done = (progress.generation - 1) * step_count
        steps = [
            (first_batch and first_batch.advance(steps_done + index), rate)
            for index in range(step_count)
        ]
        genomes, decay = list(map(read_genes, self.individuals)), get_weight_decay(self, self.lr)
        (genes,), moments = self._differentiable.run_adam(
            genomes, self._objective, steps, self.moments, decay
        )
        self.individuals = self.scored([Individual(genes, problem.fitness_weights)])
        self.moments = moments


def get_weight_decay(algorithm: Algorithm, lr: float | None) -> float:
    """Return the default decay. A given rate, a warm start or unconditioned weights have none."""
    config = algorithm.config
    is_plain = lr or config.is_warm_start or not config.conditioning
    return 0.0 if is_plain or len(algorithm.problem.objectives) > 1 else WEIGHT_DECAY


def compute_learning_rate(problem: Problem, progress: Progress, steps_per_generation: int) -> float:
    """Return a rate that decays linearly to zero, and starts higher in a shorter run."""
    initial_rate = BASE_LEARNING_RATE * min(problem.layout.compute_scales().values())
    length_factor = min(5, (REFERENCE_STEPS / (steps_per_generation * progress.horizon)) ** 0.5)
    return initial_rate * length_factor * (1 - progress.spent)
