"""A `deap.base.Toolbox` for a problem."""

import random
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from deap import base

from deap_nets.config import Config
from deap_nets.executors.base import Executor
from deap_nets.genomes.individual import Individual, clone, read_genes
from deap_nets.system.memory import require_memory
from deap_nets.toolbox.choices import register_operators
from deap_nets.toolbox.evaluation import BatchedMap, Evaluator
from deap_nets.toolbox.lamarckian import remove_refinement

if TYPE_CHECKING:  # it imports torch, which the command line's help does not wait for
    from deap_nets.problems.base import Problem

# Parents, offspring and a stacked copy exist at once, and each individual is a few objects.
GENOME_COPIES, OVERHEAD_BYTES = 3, 600


def build_toolbox(
    problem: Problem, config: Config, executor: Executor, batch_seed: int
) -> base.Toolbox:
    """Return a toolbox with every entry that `make_toolbox` documents."""
    toolbox = base.Toolbox()
    # This attribute stays available when the user decorates or replaces `evaluate`.
    toolbox.evaluator = Evaluator(problem, problem.get_first_batch(config.sample_count, batch_seed))
    toolbox.register("clone", clone)
    toolbox.register("evaluate", toolbox.evaluator)
    toolbox.register("map", BatchedMap(executor))
    register_operators(toolbox, problem, config)
    toolbox.register("individual", _create_individual, problem, toolbox.mutate)
    toolbox.register("population", _create_population, toolbox)
    toolbox.register("to_model", _to_model, problem)
    toolbox.register("next_batch", _advance_batch, toolbox)
    return toolbox


def assign_fitness(toolbox: base.Toolbox, individuals: Sequence[Any]) -> None:
    """Evaluate the individuals on the current batch, without refining them."""
    all_values = remove_refinement(toolbox.map)(toolbox.evaluate, individuals)
    for individual, values in zip(individuals, all_values, strict=True):
        individual.fitness.values = values


def require_population_memory(population_size: int, gene_count: int) -> None:
    """Raise `InputError` for a population that cannot fit in memory.

    `gene_count` is 0 where a candidate is only a seed.
    """
    genes = f" with {gene_count:,} genes each" if gene_count else ""
    require_memory(
        population_size * GENOME_COPIES * (4 * gene_count + OVERHEAD_BYTES),
        f"A population of {population_size:,}{genes}",
        "Use a smaller population" + (" or model, or evolve fewer parameters." if genes else "."),
    )


def _draw_individuals(problem: Problem, mutate: Any, count: int) -> list[Individual]:
    """Return the initial genomes and then mutants of them, or random genomes if there are none."""
    require_population_memory(count, problem.layout.size)
    initial, weights = problem.codec.get_initial_genomes(), problem.fitness_weights
    if not len(initial):
        genomes = problem.codec.sample(count, random.getrandbits(62))
        return [Individual(genes, weights) for genes in genomes]
    copies = [Individual(initial[index % len(initial)], weights) for index in range(count)]
    return copies[: len(initial)] + [mutate(each)[0] for each in copies[len(initial) :]]


def _create_individual(problem: Problem, mutate: Any) -> Individual:
    return _draw_individuals(problem, mutate, 1)[0]


def _create_population(toolbox: base.Toolbox, n: int) -> list[Any]:
    if getattr(toolbox.individual, "func", None) is _create_individual:
        problem, mutate = toolbox.individual.args
        return _draw_individuals(problem, mutate, n)
    return [toolbox.individual() for _ in range(n)]  # the user has replaced `individual`


def _to_model(problem: Problem, individual: Any) -> Any:
    return problem.to_model(problem.codec.to_weights(read_genes(individual)))


def _advance_batch(toolbox: base.Toolbox, population: Sequence[Any] = ()) -> None:
    """Move to the next batch, and evaluate the population on it."""
    if toolbox.evaluator.batch:
        toolbox.evaluator.batch = toolbox.evaluator.batch.advance()
        assign_fitness(toolbox, population)
