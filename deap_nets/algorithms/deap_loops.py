"""One generation of DEAP's stock loops. Every built-in algorithm but `adam` runs through these."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

from deap import algorithms, base

from deap_nets.genomes.individual import Individual
from deap_nets.options import Operator


class Variation(NamedTuple):
    """The arguments of DEAP's `varOr`, which makes each child by crossover or by mutation."""

    mating_pool: list[Individual]
    offspring_count: int
    crossover_probability: float
    mate: Operator | None
    mutate: Operator


def run_generate_update(
    ask: Callable[[], Any], evaluate: Callable[[Any], Any], tell: Callable[[Any, Any], None]
) -> None:
    """Run `eaGenerateUpdate`, with `ask` as its `generate` and `tell` as its `update`.

    DEAP sees the whole generation as one individual whose fitness is the record of all scores.
    That avoids a Python object for each candidate.
    """
    block = SimpleNamespace(fitness=SimpleNamespace())

    def generate() -> list[SimpleNamespace]:
        block.candidates = ask()
        return [block]

    toolbox = base.Toolbox()
    toolbox.register("generate", generate)
    toolbox.register("evaluate", lambda each: evaluate(each.candidates))
    toolbox.register("update", lambda _: tell(block.candidates, block.fitness.values))
    algorithms.eaGenerateUpdate(toolbox, ngen=1, verbose=False)


def run_mu_plus_lambda(
    toolbox: base.Toolbox,
    variation: Variation,
    select: Callable[[list[Individual]], list[Individual]],
) -> list[Individual]:
    """Run `eaMuPlusLambda`, and return the survivors that `select(offspring)` chooses."""
    pool, count, probability, *_ = variation
    pool_size, toolbox = len(pool), _create_loop_toolbox(toolbox, variation)
    toolbox.select = lambda everyone, _count: select(everyone[pool_size:])
    survivors, _ = algorithms.eaMuPlusLambda(
        list(pool), toolbox, count, count, probability, 1 - probability, ngen=1, verbose=False
    )
    return survivors


def create_offspring(toolbox: base.Toolbox, variation: Variation) -> list[Individual]:
    """Return the offspring that `run_mu_plus_lambda` would create, without evaluating them."""
    pool, count, probability, *_ = variation
    toolbox = _create_loop_toolbox(toolbox, variation)
    return algorithms.varOr(pool, toolbox, count, probability, 1 - probability)


def _create_loop_toolbox(toolbox: base.Toolbox, variation: Variation) -> base.Toolbox:
    loop_toolbox = object.__new__(base.Toolbox)
    vars(loop_toolbox).update(vars(toolbox), mate=variation.mate, mutate=variation.mutate)
    return loop_toolbox
