"""The textbook genetic algorithm.

    parents    = select(population)
    offspring  = mutate(crossover(two parents)), `population` times
    population = the best of offspring and population together      (steady-state), or
                 the best `elites` of the population, and offspring (generational)

Source: the GA of Ghosh and Kalidindi, arXiv 2410.20234, who compare both survival rules.
"""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from deap_nets.algorithms.base import Algorithm, Population, Progress
from deap_nets.algorithms.deap_loops import Variation, create_offspring, run_mu_plus_lambda
from deap_nets.errors import InputError
from deap_nets.genomes.individual import Genes, Individual, clone, read_genes
from deap_nets.genomes.scores import Scores
from deap_nets.operators.selection import TRUNCATION_SHARE, sel_truncation, sort_by_fitness
from deap_nets.options import Natural, Operator, Probability
from deap_nets.toolbox.choices import SELECTORS

# `eaMuPlusLambda` draws parents uniformly from a mating pool, so the pool holds each individual as
# often as selection would choose it. With this many entries for each child, rounding those counts
# adds under a tenth to the variance of the draws.
MATING_POOL_FACTOR = 2
Survival = Annotated[
    Literal["generational", "steady-state"] | Operator,
    "Offspring replace all but the elites, or compete with their parents.",
]


@dataclass(kw_only=True, eq=False)
class SteadyState(Algorithm):
    """The best of parents and offspring together survive."""

    name: ClassVar[str] = "steady-state"
    defaults: ClassVar[dict[str, Any]] = {
        "generations": 200,
        "conditioning": True,
        "parents": "tournament",
    }
    selects_survivors: ClassVar[bool] = True

    crossover_probability: Annotated[
        Probability, "The chance that a child has two parents. Every child is mutated."
    ] = 0.9
    survival: Survival = "steady-state"
    elites: Annotated[Natural, "The best parents that outlive a generational replacement."] = 1

    def prepare(self) -> None:
        if self.survival == "generational" and self.elites >= self.population:
            raise InputError(
                f"elites={self.elites} leaves no room in a population of {self.population}."
            )

    def step(self, progress: Progress) -> None:
        """Run the generation through `eaMuPlusLambda`."""
        variation, parents = self._plan_generation(progress)
        if parents and self.has_outdated_fitness:
            parents = self.scored(parents)
        select = partial(self.select_survivors, parents)
        self.individuals = run_mu_plus_lambda(self.toolbox, variation, select)

    def ask(self, progress: Progress) -> list[Genes]:
        """Return the offspring that `step` would evaluate, then any parents that it would."""
        variation, self._parents = self._plan_generation(progress)
        self._offspring = create_offspring(self.toolbox, variation)
        self._unscored = list(self._offspring)
        if self.has_outdated_fitness:
            self._parents = list(map(clone, self._parents))
            self._unscored += self._parents
        return list(map(read_genes, self._unscored))

    def tell(self, candidates: list[Genes], scores: Scores, progress: Progress) -> None:
        all_values = scores.to_weighted_values().tolist()
        for individual, values in zip(self._unscored, all_values, strict=True):
            individual.fitness.wvalues = tuple(values)
        self.individuals = self.select_survivors(self._parents, self._offspring)

    @property
    def has_outdated_fitness(self) -> bool:
        """Whether the parents were evaluated on another batch than the offspring will be."""
        return bool(self.current_batch)

    def create_mating_pool(self, progress: Progress) -> Population:
        """Return the individuals from which each child's parents are drawn uniformly."""
        select, size = self.config.parents, self.population
        if select is None:
            return list(self.individuals)
        if callable(select):
            return call_selection(select, self.individuals, size)
        if select == "truncation":  # all parents are equally likely, so each needs one entry
            return sel_truncation(self.individuals, max(1, round(TRUNCATION_SHARE * size)))
        return SELECTORS[select](self.individuals, MATING_POOL_FACTOR * size, evenly=True)

    def select_survivors(self, parents: Population, offspring: Population) -> Population:
        """Return the next population. A child wins a tie, so that plateaus can be crossed."""
        if callable(self.survival):
            return call_selection(self.survival, offspring + parents, self.population)
        if self.survival == "generational":
            offspring = sort_by_fitness(offspring)[: self.population - self.elites]
        return sort_by_fitness(offspring + parents)[: self.population]

    def _plan_generation(self, progress: Progress) -> tuple[Variation, Population]:
        """Return how to create the offspring, and the parents that will compete with them."""
        pool, parents = self.create_mating_pool(progress), self.individuals
        if self.survival == "generational":
            parents = sort_by_fitness(parents)[: self.elites]
        pool = pool * 2 if len(pool) == 1 else pool  # crossover draws two different entries
        probability = 0 if self.config.crossover == "none" else self.crossover_probability
        mate, mutate = self._cross_then_mutate, self.toolbox.mutate
        return Variation(pool, self.population, probability, mate, mutate), parents

    def _cross_then_mutate(self, first: Individual, second: Individual) -> tuple[Any, Any]:
        """DEAP's loop applies only one of the operators, and keeps only the first child."""
        first, second = self.toolbox.mate(first, second)
        return self.toolbox.mutate(first)[0], second


@dataclass(kw_only=True, eq=False)
class Generational(SteadyState):
    """Offspring replace all parents but the elites."""

    name: ClassVar[str] = "generational"

    survival: Survival = "generational"


def call_selection(select: Operator, individuals: Population, count: int) -> Population:
    """Call the user's selection on a copy of the list, and check what it returns."""
    chosen = select(list(individuals), count)
    chosen = [] if chosen is None else list(chosen)
    if not chosen or not all(hasattr(each, "fitness") for each in chosen):
        raise InputError(
            f"As in DEAP, a selection must return a list of individuals, got {chosen!r:.60}."
        )
    return chosen
