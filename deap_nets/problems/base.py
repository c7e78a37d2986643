"""The interface between an algorithm and the problem that it solves."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from deap_nets.executors.base import Executor, Jobs, Task
from deap_nets.genomes.candidates import Candidates
from deap_nets.genomes.codecs import Codec
from deap_nets.genomes.individual import Array, Genes
from deap_nets.genomes.layout import Layout
from deap_nets.genomes.noise import Noise
from deap_nets.genomes.scores import Scores
from deap_nets.problems.batches import Batch, BatchSpec
from deap_nets.problems.constraints import Constraint
from deap_nets.problems.objectives import Objective


class Problem(ABC):
    """Evaluates candidates, and reports on the model that a run returns.

    Candidates hold genes, which `codec` turns into the weights that `layout` lists.
    """

    # The key of this kind of problem in the table of defaults, `runs.defaults`.
    kind: str
    # False where scores come from outside the program, through `Optimizer.tell`.
    can_evaluate: ClassVar[bool] = True
    # Whether the same weights are certain to get the same validation score later in the run.
    is_stationary: ClassVar[bool] = True
    # Whether evaluation is worth a pool of processes, when there is no cluster.
    uses_processes = False
    # The population that the problem's own batch size calls for, if it has one.
    default_population: int | None = None
    # The samples that the algorithm will evaluate after its last generation, which budgets reserve.
    reserved_sample_count = 0
    # Whether `evaluations` is a hard limit, so that each evaluation must be requested here.
    has_call_budget = False
    # Whether a model that ties with the best validation score replaces the earlier one.
    prefers_later_ties: ClassVar[bool] = False
    # The submodule of the returned model that `layout` describes.
    network_path: ClassVar[str] = ""

    device = torch.device("cpu")
    layout: Layout
    codec: Codec
    objectives: tuple[Objective, ...]
    # Limits on further scores. A candidate that breaks one ranks below any that breaks none.
    constraints: tuple[Constraint, ...] = ()
    # Behaviour descriptors, which are evaluated with the objectives but not optimised.
    measures: tuple[Objective, ...] = ()
    measure_ranges: Sequence[tuple[float, float]] = ()
    # The objectives, then any other scores that the history shows.
    reported: tuple[Objective, ...]
    # The weight of the training score in the choice of the returned model.
    training_share = 0.0
    # For a run's summary: the task in a few words, and sentences about how it was treated.
    task: str
    notes: Sequence[str] = ()
    # The model's buffers that change during a run, by name. Genes are evaluated with these.
    buffers: Mapping[str, Array] = {}

    @cached_property
    def fitness_weights(self) -> tuple[float, ...]:
        """DEAP's fitness weights: 1 for each maximised objective and -1 for each minimised."""
        return tuple(1.0 if objective.maximize else -1.0 for objective in self.objectives)

    @cached_property
    def noise(self) -> Noise:
        """The source of the perturbations of a mean."""
        return Noise(self.codec, self.device)

    @cached_property
    def score_columns(self) -> tuple[Objective, ...]:
        """What `to_scores` expects in each column: objectives, constraints, then measures."""
        return (*self.objectives, *(each.objective for each in self.constraints), *self.measures)

    @property
    def validation_interval(self) -> int | None:
        """Generations between validations, or None for an interval that grows during the run."""
        return None

    @abstractmethod
    def get_first_batch(self, size: int | None, seed: int) -> Batch | None:
        """Return the first of a stream of batches, or None if every generation gets the same."""

    @abstractmethod
    def count_samples(self, batch: BatchSpec) -> int:
        """Return the number of rows or episodes in a batch."""

    @abstractmethod
    def count_report_samples(self) -> int:
        """Return the number of rows or episodes that `report` evaluates."""

    @abstractmethod
    def split_blocks(self, candidates: Candidates, batch: BatchSpec, steps: int = 1) -> list[slice]:
        """Split candidates into blocks, such that no score depends on the number of workers."""

    @abstractmethod
    def score(
        self,
        candidates: Candidates,
        batch: BatchSpec,
        objectives: Sequence[Objective] | None = None,
    ) -> Array:
        """Return the (candidates, objectives) scores of one block, in this process."""

    @abstractmethod
    def to_model(self, weights: Genes) -> nn.Module:
        """Return a new module that holds the weights, on the CPU."""

    @abstractmethod
    def report(self, model: nn.Module) -> tuple[dict[str, float], dict[str, Array]]:
        """Return a model's final metrics, and arrays for figures. Only this reads test data."""

    def evaluate(
        self, candidates: Candidates, batch: BatchSpec, executor: Executor | None = None
    ) -> Scores:
        """Return the objectives, violations and measures of any number of candidates."""
        return self.to_scores(self.score_in_blocks(candidates, batch, self.score_columns, executor))

    def score_in_blocks(
        self,
        candidates: Candidates,
        batch: BatchSpec,
        objectives: Sequence[Objective],
        executor: Executor | None = None,
    ) -> Array:
        """Return `score` for any number of candidates, computed on the executor's workers."""
        blocks = self.split_blocks(candidates, batch)
        jobs = [(candidates[block], batch, objectives) for block in blocks]
        return np.concatenate(self.run(executor or Executor(), _score_block, jobs))

    def to_scores(self, matrix: Array) -> Scores:
        """Return the record for a matrix that has a column for each of `score_columns`."""
        objective_count = len(self.objectives)
        violations = None
        if self.constraints:
            columns = zip(self.constraints, matrix.T[objective_count:], strict=False)
            violations = np.sum([each.compute_violation(column) for each, column in columns], 0)
        measures = matrix[:, -len(self.measures) :] if self.measures else None
        return Scores(matrix[:, :objective_count], self.fitness_weights, violations, measures)

    def to_device(self, genes: Genes | Tensor) -> Tensor:
        """Return a copy of genes on the problem's device, in memory that torch has aligned."""
        # The last bits of some products depend on the alignment, which must equal a worker's.
        return torch.asarray(genes, device=self.device, copy=True)

    @contextmanager
    def use_buffers(self, buffers: Mapping[str, Array]) -> Iterator[None]:
        """Evaluate with the buffers of an earlier generation inside the block."""
        current, self.buffers = self.buffers, buffers or self.buffers
        try:
            yield
        finally:
            self.buffers = current

    def run(self, executor: Executor, task: Task, jobs: Jobs) -> list[Any]:
        """Return `task(problem, *job)` for each job, wherever the executor holds this problem."""
        return executor.run(self, task, jobs)

    def count_evaluations(self, candidate_count: int) -> int:
        """Return the run's `evaluations`, given how many candidates the algorithm has scored."""
        return candidate_count

    def get_history_columns(self) -> dict[str, float | str]:
        """Return the problem's own columns of the history, after a validation."""
        return {}

    def state(self) -> dict[str, Array]:
        """Return what a run has changed, for its checkpoint."""
        return {}

    # The remaining methods are optional hooks.

    def restore(self, saved: Mapping[str, Array]) -> None:  # noqa: B027
        """Continue from a `state()`."""

    def calibrate(self, genes: Genes) -> None:  # noqa: B027
        """Measure statistics that a new model lacks, before anything is evaluated."""

    def end_generation(self) -> None:  # noqa: B027
        """Update statistics with what the generation has observed."""

    def observe_repeat(self, first_score: float, second_score: float) -> None:  # noqa: B027
        """Take note of two scores of the same weights on the same batch."""

    def load_recorded_calls(self, has_changed: bool) -> None:  # noqa: B027
        """Reuse what a killed run evaluated after its checkpoint, unless the objective changed."""

    def end_training(self) -> None:  # noqa: B027
        """Allow the final evaluations to use what was reserved for them."""

    def close(self) -> None:  # noqa: B027
        """Release what a run has used, such as environments."""


def _score_block(problem: Problem, *job: Any) -> Array:
    return problem.score(*job)
