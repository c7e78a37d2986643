"""The island model: several textbook GAs that exchange individuals after each round.

With `meet="ring"`, each island's best individuals replace the worst of the next island. With
`meet="champions"`, all islands restart from a uniform crossover of the two best islands' champions.

Source: Kai Fischer's blog post and its repository, kaifishr/VanillaGeneticClassifier.
"""

import random
import time
from dataclasses import dataclass
from itertools import batched, chain
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from deap import base, tools
from pydantic import Field

from deap_nets.algorithms.base import Population, PopulationSize, Progress
from deap_nets.algorithms.textbook import Generational, SteadyState
from deap_nets.config import Config
from deap_nets.errors import InputError
from deap_nets.executors.base import Executor
from deap_nets.genomes.individual import Genes, Individual, clone, read_genes
from deap_nets.genomes.scores import Scores
from deap_nets.operators import cx_uniform
from deap_nets.operators.selection import create_numpy_generator, sort_by_fitness
from deap_nets.options import Count, Positive
from deap_nets.problems.batches import Batch, count_batches_per_epoch
from deap_nets.toolbox.building import build_toolbox
from deap_nets.toolbox.evaluation import BatchedMap

if TYPE_CHECKING:  # it imports torch, which the command line's help does not wait for
    from deap_nets.problems.base import Problem

DEFAULT_MEET_EVERY = 25


@dataclass(kw_only=True, eq=False)
class Islands(Generational):
    """`individuals` lists the islands one after another.

    `step` runs a whole round, with each island as a job for a worker. `ask` and `tell` run one
    generation of all islands.
    """

    name: ClassVar[str] = "islands"
    defaults: ClassVar[dict[str, Any]] = {
        **SteadyState.defaults,
        "generations": 20,
        "batch_size": 1024,
    }
    uses_processes: ClassVar[bool] = True

    population: PopulationSize = 25
    islands: Annotated[int, Field(ge=2), "The number of islands."] = 4
    meet: Annotated[
        Literal["champions", "ring"],
        "Restart all islands from a child of the two best champions, or migrate around a ring.",
    ] = "ring"
    meet_every: Annotated[Count | None, "Generations in each round. Default: 25."] = None
    local_epochs: Annotated[Count | None, "Passes over the rows, in place of meet_every."] = None
    migrants: Annotated[Count, "Individuals that each island sends around the ring."] = 1
    shared_start: Annotated[
        Positive | None, "Start all islands from one genome, uniform within plus and minus this."
    ] = None

    def prepare(self) -> None:
        if self.meet_every and self.local_epochs:
            raise InputError("Give meet_every or local_epochs, not both.")
        if max(self.migrants, self.elites) >= self.population:
            raise InputError(
                f"migrants and elites must be fewer than an island's {self.population}."
            )
        self._round_length = self.meet_every or DEFAULT_MEET_EVERY
        if self.local_epochs:
            batch, row_count = self.get_batch(0), self.problem.count_samples(None)
            epoch_length = count_batches_per_epoch(row_count, batch.size) if batch else 1
            self._round_length = self.local_epochs * epoch_length
        if not self.config.toolbox:  # only whole islands are worth sending to other processes
            self.toolbox.register("map", BatchedMap())

    def create_initial_population(self) -> Population:
        individuals = self.draw_individuals(self.islands * self.population)
        if not (limit := self.shared_start):
            return individuals
        genes = create_numpy_generator().uniform(-limit, limit, len(individuals[0]))
        individuals[0].genes = self.problem.codec.repair_genes(genes)
        return [clone(individuals[0]) for _ in individuals]

    def step(self, progress: Progress) -> None:
        evaluator, config = self.toolbox.evaluator, self.config
        count_before, deadline = evaluator.evaluation_count, time.time() + progress.seconds_left
        # The user's toolbox stays in this process, as does a problem that limits its calls.
        own_toolbox = self.toolbox if config.toolbox else None
        executor = Executor() if own_toolbox or self.problem.has_call_budget else self.executor
        *seeds, next_seed = (random.getrandbits(62) for _ in range(self.islands + 1))
        shared = self._create_island_algorithm(), config, own_toolbox, self._round_length, deadline
        islands = zip(self._split_islands(), seeds, strict=True)
        jobs = [(island, seed, *shared) for island, seed in islands]
        results = self.problem.run(executor, _evolve_island, jobs)
        evaluator.evaluation_count = count_before + sum(count for _, count in results)
        random.seed(next_seed)  # islands that ran in this process have used the generator
        self.individuals = self._migrate([island for island, _ in results])

    def ask(self, progress: Progress) -> list[Genes]:
        self._island_algorithms = []
        for island in self._split_islands():
            algorithm = self._create_island_algorithm()
            algorithm.attach(self.toolbox, self.config, self.executor)
            algorithm.individuals = island
            self._island_algorithms.append(algorithm)
        return [genes for each in self._island_algorithms for genes in each.ask(progress)]

    def tell(self, candidates: list[Genes], scores: Scores, progress: Progress) -> None:
        size = len(candidates) // self.islands
        for index, algorithm in enumerate(self._island_algorithms):
            rows = slice(index * size, (index + 1) * size)
            algorithm.tell(candidates[rows], scores[rows], progress)
        islands = [algorithm.individuals for algorithm in self._island_algorithms]
        is_round_over = progress.generation % self._round_length == 0
        self.individuals = self._migrate(islands) if is_round_over else list(chain(*islands))

    def _split_islands(self) -> list[Population]:
        return list(map(list, batched(self.individuals, self.population, strict=True)))

    def _create_island_algorithm(self) -> SteadyState:
        return SteadyState(**{name: getattr(self, name) for name in SteadyState.get_option_types()})

    def _migrate(self, islands: list[Population]) -> Population:
        can_evaluate = self.problem.can_evaluate
        if self.meet == "ring":
            tools.migRing(islands, self.migrants, tools.selBest, tools.selWorst)
            # Each island had batches of its own, so their scores are not comparable yet.
            return (self.scored if can_evaluate else list)(list(chain(*islands)))
        champions = [clone(sort_by_fitness(island)[0]) for island in islands]
        if can_evaluate:
            scores = self.problem.evaluate(list(map(read_genes, champions)), "validation")
            for champion, values in zip(champions, scores.to_weighted_values(), strict=True):
                champion.fitness.wvalues = tuple(values.tolist())
        child: Individual = cx_uniform(*sort_by_fitness(champions)[:2])[0]
        if can_evaluate:
            (child,) = self.scored([child])
        else:  # the child has no score, so it ranks below the offspring that replace it
            child.fitness.values = (float("nan"),) * len(child.fitness.weights)
        return [clone(child) for _ in range(self.islands * self.population)]


def _evolve_island(
    problem: Problem,
    individuals: Population,
    seed: int,
    algorithm: SteadyState,
    config: Config,
    toolbox: base.Toolbox | None,
    generation_count: int,
    deadline: float,
) -> tuple[Population, int]:
    """Run one island for a round, and return its individuals and the number of evaluations."""
    from deap_nets.system.devices import limit_torch_threads
    from deap_nets.system.randomness import seed_all

    toolbox = toolbox or build_toolbox(problem, config, Executor(), seed)
    algorithm.attach(toolbox, config, Executor())
    algorithm.individuals, count_before = individuals, toolbox.evaluator.evaluation_count
    first_batch: Batch | None = problem.get_first_batch(config.sample_count, seed)
    seed_all(seed)
    with limit_torch_threads(1):  # so that every process computes the same bits
        for generation in range(generation_count):
            with toolbox.evaluator.use_batch(first_batch and first_batch.advance(generation)):
                algorithm.step(Progress(generation))
            if time.time() > deadline:
                break
    return algorithm.individuals, toolbox.evaluator.evaluation_count - count_before
