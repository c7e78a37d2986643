"""What `memetic` and `nsga2` share: a textbook GA whose map can refine each child with Adam."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from deap_nets.algorithms.adam import LearningRate, compute_learning_rate, get_weight_decay
from deap_nets.algorithms.base import Progress
from deap_nets.algorithms.textbook import SteadyState
from deap_nets.errors import InputError
from deap_nets.options import Count, Operator, OperatorOptions
from deap_nets.toolbox.lamarckian import lamarckian

DEFAULT_REFINE_BATCH_SIZE = 256
# With their own operators, both algorithms sample BATCH_ROWS from more than MAX_FULL_BATCH_ROWS.
BATCH_ROWS, MAX_FULL_BATCH_ROWS = 1024, 4096


@dataclass(kw_only=True, eq=False)
class RefiningAlgorithm(SteadyState):
    """The options of refinement, and the map that performs it."""

    steps: Annotated[Count | None, "Adam steps that refine each child. Default: 5 or more."] = None
    passes: Annotated[Count | None, "Passes over the training rows, in place of steps."] = None
    lr: LearningRate = None
    refine_batch_size: Annotated[Count | None, "Rows in each refining step. Default: 256."] = None

    def register_operators(self, mate: Operator, mutate: Operator) -> None:
        """Replace the textbook operators with the algorithm's own."""
        self.toolbox.register("mate", mate)
        self.toolbox.register("mutate", mutate)

    def register_refinement(self, write_back: bool) -> None:
        """Wrap the toolbox's map, or raise `InputError` if the problem has no gradient."""
        self._refiner = lamarckian(
            self.toolbox.map,
            steps=self.steps,
            passes=self.passes,
            batch_size=self.refine_batch_size or DEFAULT_REFINE_BATCH_SIZE,
            write_back=write_back,
        )
        self._refiner.decay = get_weight_decay(self, self.lr)
        try:
            self._refiner.get_objective(self.problem)
        except InputError:  # Adam follows a standard loss, and selection the user's objective
            has_classes = any(each.name == "accuracy" for each in self.problem.reported)
            self._refiner.objective = "loss" if has_classes else "scaled-error"
            self._refiner.get_objective(self.problem)
        self.toolbox.register("map", self._refiner)
        self.update_learning_rate(Progress(0, horizon=self.config.generations or 100))

    def update_learning_rate(self, progress: Progress) -> None:
        """Give the map the learning rate of this generation."""
        self.learning_rate = self._refiner.lr = self.lr or self.compute_default_rate(progress)

    def compute_default_rate(self, progress: Progress) -> float:
        """Return the learning rate for a run without the option `lr`."""
        return compute_learning_rate(self.problem, progress, self._refiner.steps)


def specifies_operators(options: Mapping[str, Any]) -> bool:
    """Tell whether the user or a preset chose any operator, which selects the textbook GA."""
    return (
        not options.keys().isdisjoint({*OperatorOptions.__annotations__, "toolbox"})
        or options.get("encoding") in ("binary", "gray")
        or options.get("survival") not in (None, "steady-state")
    )
