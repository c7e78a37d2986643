"""The protocol of problems that have a gradient."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from deap_nets.errors import InputError
from deap_nets.genomes.individual import Array, Genes
from deap_nets.problems.batches import Batch

if TYPE_CHECKING:  # these import torch, which the command line's help does not wait for
    from deap_nets.problems.base import Problem
    from deap_nets.problems.objectives import Objective


@runtime_checkable
class Differentiable(Protocol):
    """What `adam`, `memetic` and the Lamarckian map need of a problem."""

    def get_differentiable_objective(self, objective: str | Objective | None = None) -> Objective:
        """Return the objective for `run_adam`, or raise `InputError` if it has no gradient."""

    def run_adam(
        self,
        genomes: Sequence[Genes],
        objective: Objective,
        steps: Sequence[tuple[Batch | None, float | Array]],
        moments: dict[str, Array] | None = None,
        decay: float | Array = 0.0,
        damping: float = 0.0,
    ) -> tuple[Array, dict[str, Array]]:
        """Return the genomes and Adam's moments after the steps.

        Args:
            genomes: The starting points.
            objective: What Adam follows.
            steps: The batch and the learning rate of each step. A rate may be one for each genome.
            moments: What an earlier call returned, to continue from it.
            decay: The weight decay, in units of a layer's inputs divided by the training rows.
            damping: Adam's epsilon, as a multiple of the gradient's root mean square.
        """


def require_differentiable(problem: Problem) -> Differentiable:
    """Return the problem if it has a gradient, else raise `InputError`."""
    if not isinstance(problem, Differentiable):
        raise InputError(
            f"This algorithm needs a gradient, and {problem.task} has none. Use ga, es or cma."
        )
    return problem
