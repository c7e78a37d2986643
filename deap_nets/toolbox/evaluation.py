"""`toolbox.evaluate`, and the `toolbox.map` that evaluates a whole population at once."""

import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import cloudpickle
import numpy as np
from deap import base

from deap_nets.errors import InputError
from deap_nets.executors.base import Executor
from deap_nets.genomes.candidates import Candidates, create_individual, to_candidates
from deap_nets.genomes.individual import Fitness, FitnessValues
from deap_nets.genomes.scores import Scores
from deap_nets.problems.batches import BatchSpec

if TYPE_CHECKING:  # it imports torch, which the command line's help does not wait for
    from deap_nets.problems.base import Problem


class Evaluator:
    """The function that is registered as `toolbox.evaluate`.

    DEAP calls it with only an individual, so the batch for such calls is its attribute `batch`.
    Everywhere else the batch is an argument.
    """

    # `Toolbox.register` copies a callable's `__dict__`, and such a copy would become outdated.
    __slots__ = ("batch", "evaluation_count", "has_succeeded", "pid", "problem")

    def __init__(self, problem: Problem, batch: BatchSpec) -> None:
        self.problem = problem
        self.batch: Any = batch
        self.evaluation_count = 0
        self.has_succeeded = False
        self.pid = os.getpid()

    def __call__(self, individual: Any) -> FitnessValues:
        """Return an individual's score in each objective, on the current batch."""
        from deap_nets.system.devices import limit_torch_threads

        # A pool's processes have one core each, and OpenMP hangs in a forked process.
        with nullcontext() if os.getpid() == self.pid else limit_torch_threads(1):
            scores = self.evaluate(to_candidates([individual]), self.batch)
        values = FitnessValues(*to_fitness_values([individual], scores))
        values.weights = scores.weights
        return values

    def evaluate(
        self, candidates: Candidates, batch: BatchSpec, executor: Executor | None = None
    ) -> Scores:
        """Return the candidates' scores on a batch, and count them."""
        return self.record_evaluations(self.problem.evaluate(candidates, batch, executor))

    def record_evaluations(self, scores: Scores) -> Scores:
        """Count and return scores. Raise `InputError` if a first population has only failures."""
        self.evaluation_count += len(scores)
        self.has_succeeded = self.has_succeeded or bool(np.isfinite(scores.fitness).any())
        if len(scores) > 1 and not self.has_succeeded:
            raise build_all_failed_error()
        return scores

    @contextmanager
    def use_batch(self, batch: BatchSpec) -> Iterator[None]:
        """Make calls from DEAP's loops and from the user's code use this batch inside the block."""
        previous, self.batch = self.batch, batch
        try:
            yield
        finally:
            self.batch = previous

    def __reduce__(self) -> tuple[Any, ...]:
        # Unlike pickle, cloudpickle handles models and objectives that a notebook defines.
        state = {name: getattr(self, name) for name in self.__slots__}
        return _unpickle_evaluator, (cloudpickle.dumps(state),)


def _unpickle_evaluator(payload: bytes) -> Evaluator:
    evaluator = object.__new__(Evaluator)
    for name, value in pickle.loads(payload).items():
        setattr(evaluator, name, value)
    return evaluator


class BatchedMap:
    """A `map` that passes whole blocks to an `Evaluator`. It maps any other function as usual."""

    __slots__ = ("executor",)

    def __init__(self, executor: Executor | None = None) -> None:
        self.executor = executor or Executor()

    def __call__(self, function: Callable[..., Any], *iterables: Iterable[Any]) -> list[Any]:
        evaluator = unwrap_partial(function)
        if type(evaluator) is not Evaluator or len(iterables) != 1:
            return list(map(function, *iterables, strict=False))
        if not (individuals := list(iterables[0])):
            return []
        scores = evaluator.evaluate(to_candidates(individuals), evaluator.batch, self.executor)
        return to_fitness_values(individuals, scores)

    def close(self) -> None:
        """Free the data that a cluster's workers hold for this map."""
        self.executor.close()


def dask_map(client: Any) -> BatchedMap:
    """Return a `toolbox.map` that evaluates, and under `lamarckian` refines, on Dask workers.

    Args:
        client: A `distributed.Client`. Its workers get the problem once, until `close()`.
    """
    from deap_nets.executors.cluster import Cluster

    return BatchedMap(Cluster(client))


def evaluate_candidates(toolbox: base.Toolbox, candidates: Candidates, batch: BatchSpec) -> Scores:
    """Evaluate with a toolbox. Individuals are created only for a user's `map` or `evaluate`."""
    evaluator, mapper = toolbox.evaluator, unwrap_partial(toolbox.map)
    if type(mapper) is BatchedMap and not has_custom_evaluate(toolbox):
        return evaluator.evaluate(candidates, batch, mapper.executor)
    weights = evaluator.problem.fitness_weights
    individuals = [create_individual(candidates, n, weights) for n in range(len(candidates))]
    with evaluator.use_batch(batch):
        values = list(toolbox.map(toolbox.evaluate, individuals))
    return Scores(np.array(values, float), weights)


def to_fitness_values(individuals: Sequence[Any], scores: Scores) -> list[tuple[float, ...]]:
    """Return what DEAP assigns to each `fitness.values`, and set each fitness's direction."""
    for individual in individuals:
        if type(fitness := getattr(individual, "fitness", None)) is Fitness:
            fitness.adopt_weights(scores.weights)
    return list(zip(*(scores.to_weighted_values() * scores.weights).T.tolist(), strict=True))


def has_custom_evaluate(toolbox: base.Toolbox) -> bool:
    """Tell whether the user has decorated or replaced `toolbox.evaluate`."""
    return unwrap_partial(toolbox.evaluate) is not toolbox.evaluator


def unwrap_partial(function: Any) -> Any:
    """Remove the `partial` that `Toolbox.register` adds, unless it binds arguments."""
    while type(function) is partial and not function.args and not function.keywords:
        function = function.func
    return function


def build_all_failed_error() -> InputError:
    """Return the error for a population in which no individual has a finite score."""
    return InputError(
        "Every individual scored NaN or infinity. Check the objective, the model's outputs and "
        "the scale of the inputs."
    )
