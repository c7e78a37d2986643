"""Local search as a map step (Ghosh and Kalidindi, arXiv 2410.20234)."""

import inspect
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

import numpy as np

from deap_nets.errors import InputError
from deap_nets.executors.base import Executor
from deap_nets.genomes.individual import Array, Genes, clone, read_genes, write_genes
from deap_nets.options import Count, Positive, validate_options
from deap_nets.problems.batches import Batch, count_batches_per_epoch
from deap_nets.problems.differentiable import require_differentiable
from deap_nets.toolbox.evaluation import BatchedMap, Evaluator, to_fitness_values, unwrap_partial

if TYPE_CHECKING:  # these import torch, which the command line's help does not wait for
    from deap_nets.problems.base import Problem
    from deap_nets.problems.objectives import Objective

Map = Callable[..., Iterable[Any]]
DEFAULT_STEPS = 5
# Adam gives all genes steps of a similar size, which misses the optimum under a limit on the sum of
# squared weights. A large epsilon keeps its steps closer to the gradient's direction.
DAMPING = 3.0


class _Arguments(TypedDict, total=False):
    steps: Count
    passes: Count
    lr: Positive
    batch_size: Count


class _Descent(NamedTuple):
    """How Adam refines one block of individuals."""

    objective: Objective
    # The batch and the learning rate of each step.
    steps: list[tuple[Batch | None, Array | float]]
    decay: Array | float
    limits_norm: bool


def lamarckian(
    map: Map,
    *,
    steps: int | None = None,
    passes: int | None = None,
    lr: float = 1e-3,
    batch_size: int | None = None,
    objective: "str | Objective | None" = None,  # noqa: UP037 (so that its signature can be read)
    write_back: bool = True,
) -> LamarckianMap:
    """Wrap a toolbox's map so that Adam refines every individual before it is scored.

        toolbox.register("map", lamarckian(toolbox.map, steps=5, lr=1e-3))

    The refined genes are clamped to the bounds and written back. Wrapping a map that already
    refines replaces its settings. An individual's attribute `lr_factor` multiplies `lr`.

    Args:
        map: The map to wrap, usually `toolbox.map`.
        steps: Adam's steps for each individual. Default: 5.
        passes: Passes over the training rows, in place of `steps`.
        lr: The learning rate.
        batch_size: The rows in each step, which are drawn anew. Default: the toolbox's batch.
        objective: What Adam follows. Default: the first objective, or cross-entropy for a metric.
        write_back: If False (the Baldwin effect), keep the refined score and the original genes.

    Returns:
        A function to register as `toolbox.map`.

    Raises:
        InputError: Both `steps` and `passes` are given, or a number is out of range.
    """
    sizes = {"batch_size": batch_size} if batch_size is not None else {}
    validate_options(_Arguments, {"steps": steps, "passes": passes, "lr": lr, **sizes})
    if steps and passes:
        raise InputError("Give the length of refinement in steps or in passes, not both.")
    inner, steps = remove_refinement(map), steps or DEFAULT_STEPS
    return LamarckianMap(inner, steps, passes, lr, batch_size, objective, write_back)


def remove_refinement(map: Map) -> Map:
    """Return the map that only scores."""
    wrapper = unwrap_partial(map)
    return wrapper.inner if isinstance(wrapper, LamarckianMap) else map


@dataclass(slots=True, eq=False)
class LamarckianMap:
    """The map that `lamarckian` returns."""

    inner: Map
    steps: int
    passes: int | None
    lr: float
    batch_size: int | None
    objective: str | Objective | None
    write_back: bool
    # The weight decay of each step, which an individual's `decay_factor` multiplies.
    decay: float = 0.0
    # Whether refinement may not raise an individual's sum of squared weights.
    limits_norm: bool = False
    _verified: tuple[Problem, Objective] | None = field(default=None, repr=False)

    def __call__(self, function: Callable[..., Any], *iterables: Iterable[Any]) -> list[Any]:
        evaluator = _find_evaluator(function)
        if evaluator is None or len(iterables) != 1:
            return self._pass_through(function, iterables)
        if not (individuals := list(iterables[0])):
            return []
        inner = unwrap_partial(self.inner)
        is_batched = isinstance(inner, BatchedMap)
        # The user's own map or decorated `evaluate` must be called, or its effect would be lost.
        also_evaluates = is_batched and unwrap_partial(function) is evaluator
        problem, genomes = evaluator.problem, list(map(read_genes, individuals))
        batches, objective = self._plan_batches(evaluator), self.get_objective(problem)
        jobs = []
        for block in problem.split_blocks(genomes, evaluator.batch, len(batches)):
            rate = self.lr * _collect_factors(individuals[block], "lr_factor")
            decay = self.decay * _collect_factors(individuals[block], "decay_factor")
            steps = [(batch, rate) for batch in batches]
            descent = _Descent(objective, steps, decay, self.limits_norm)
            jobs.append((genomes[block], descent, evaluator.batch, also_evaluates))
        results = (inner.executor if is_batched else Executor()).run(problem, _refine, jobs)
        refined = individuals if self.write_back else list(map(clone, individuals))
        rows = (genes for block, _ in results for genes in block)
        for individual, genes in zip(refined, rows, strict=True):
            write_genes(individual, genes.copy())  # a view would keep its whole block alive
        if also_evaluates:
            scores = problem.to_scores(np.concatenate([matrix for _, matrix in results]))
            return to_fitness_values(individuals, evaluator.record_evaluations(scores))
        return list(self.inner(function, refined))

    def get_objective(self, problem: Problem) -> Objective:
        """Return what Adam follows on a problem, or refuse one that has no gradient."""
        if self._verified is None or self._verified[0] is not problem:
            objective = require_differentiable(problem).get_differentiable_objective(self.objective)
            self._verified = problem, objective
        return self._verified[1]

    def _plan_batches(self, evaluator: Evaluator) -> list[Batch | None]:
        if not self.batch_size and not self.passes:
            return [evaluator.batch] * self.steps
        rows = evaluator.problem.count_samples(None)
        size = min(rows, self.batch_size or (evaluator.batch.size if evaluator.batch else rows))
        count = self.passes * count_batches_per_epoch(rows, size) if self.passes else self.steps
        first = Batch(size, random.getrandbits(62))
        return [first.advance(step) if size < rows else None for step in range(count)]

    def _pass_through(self, function: Any, iterables: Sequence[Iterable[Any]]) -> list[Any]:
        """Map a function such as `clone`, but refuse to score individuals without refining them."""
        columns = [list(iterable) for iterable in iterables]
        results = list(self.inner(function, *columns))
        if results and hasattr(columns[0][0], "fitness") and _is_fitness(results[0]):
            raise InputError(
                "lamarckian needs the evaluate that make_toolbox registered, to find the model and "
                "its gradient. Keep that one, or decorate it with functools.wraps."
            )
        return results


def _refine(
    problem: Problem,
    genomes: list[Genes],
    descent: _Descent,
    batch: Batch | None,
    also_evaluates: bool,
) -> tuple[Array, Array | None]:
    """Return the refined genes and their scores, since a worker cannot modify the individuals."""
    refined, _ = require_differentiable(problem).run_adam(
        genomes,
        descent.objective,
        descent.steps,
        decay=descent.decay,
        damping=DAMPING * descent.limits_norm,
    )
    if descent.limits_norm:
        norms = problem.codec.norms
        refined = problem.codec.repair_genes(
            norms.project(refined, norms.compute_sums_of_squares(np.stack(genomes)))
        )
    if not also_evaluates:
        return refined, None
    return refined, problem.score(list(refined), batch, problem.score_columns)


def _collect_factors(individuals: Sequence[Any], name: str) -> Array | float:
    """Return each individual's own factor, or 1 if none has any."""
    if not any(hasattr(each, name) for each in individuals):
        return 1.0
    return np.array([getattr(each, name, 1.0) for each in individuals])


def _find_evaluator(function: Any) -> Evaluator | None:
    while type(found := unwrap_partial(function)) is not Evaluator:
        if not hasattr(found, "__wrapped__"):
            return None
        function = inspect.unwrap(found)
    return found


def _is_fitness(value: Any) -> bool:
    if hasattr(value, "fitness") or not isinstance(value, tuple | list | np.ndarray):
        return False
    return all(isinstance(each, Real) or getattr(each, "ndim", None) == 0 for each in value)
