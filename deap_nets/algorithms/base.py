"""The base class of all algorithms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from math import inf
from types import MappingProxyType
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple, get_type_hints

import numpy as np
from deap import base
from pydantic import Field

from deap_nets.algorithms.deap_loops import run_generate_update
from deap_nets.config import Config
from deap_nets.executors.base import Executor
from deap_nets.genomes.candidates import ScoredPopulation
from deap_nets.genomes.individual import Individual, clone, has_failed, read_genes
from deap_nets.genomes.scores import Scores
from deap_nets.genomes.serialization import Arrays, pack, unpack
from deap_nets.operators.selection import get_weighted_fitness
from deap_nets.options import OperatorOptions
from deap_nets.problems.batches import Batch, BatchSpec
from deap_nets.toolbox.building import assign_fitness
from deap_nets.toolbox.evaluation import evaluate_candidates

if TYPE_CHECKING:  # it imports torch, which the command line's help does not wait for
    from deap_nets.problems.base import Problem

# How often a run that starts from a single genome draws again, if that genome scores NaN.
MAX_INITIAL_DRAWS = 20
# The options that only algorithms with crossover and mutation operators read.
OPERATOR_OPTIONS = frozenset({*OperatorOptions.__annotations__, "encoding", "bits"})
_SET_BY_THE_RUN = frozenset({"toolbox", "config", "executor", "problem"})

Population = list[Individual]
PopulationSize = Annotated[
    int, Field(ge=2), "Candidates in a generation; for islands, on each island."
]


class Progress(NamedTuple):
    """Where a generation stands in the run's budget."""

    # The generation's number, from 1.
    generation: int
    # The share of the budget that earlier generations have used, from 0 to 1.
    spent: float = 0.0
    # An estimate of how many generations the whole budget allows.
    horizon: float = 1.0
    seconds_left: float = inf


@dataclass(kw_only=True, eq=False)
class Algorithm:
    """Subclass it as a dataclass whose fields are its options, and define `ask` and `tell`.

    >>> import deap_nets as dn
    >>> @dataclass
    ... class HillClimber(Algorithm):
    ...     sigma: float = 0.1
    ...     def ask(self, progress):
    ...         best = self.champion().genes
    ...         return best + self.sigma * np.random.randn(self.population, len(best))
    >>> dn.evolve("linear", dn.load_data("digits"), algorithm=HillClimber(), generations=2).stopped
    'generations'

    A run sets `toolbox`, `problem` and `config`, and calls `prepare`. It then calls `start`, or
    `restore` if it resumes, and `step` for each generation. The global random generators are
    seeded anew for each generation. A checkpoint holds every attribute that does not begin with _.

    Attributes:
        individuals: The latest generation, with its fitness.
    """

    # The value of the option `algorithm` that selects a built-in algorithm.
    name: ClassVar[str]
    # Its defaults for the options that all algorithms share.
    defaults: ClassVar[dict[str, Any]] = {"generations": 200}
    # Shared options that it does not read. Passing one gives a warning.
    unused_options: ClassVar[frozenset[str]] = frozenset()
    # Whether its work is worth a pool of processes, when there is no cluster.
    uses_processes: ClassVar[bool] = False
    # Whether it evaluates old candidates again, so that their genes have to keep their meaning.
    keeps_candidates: ClassVar[bool] = True
    # Whether `tell` sets `individuals` itself. Otherwise they are the latest candidates.
    selects_survivors: ClassVar[bool] = False
    # How many candidates `ask` returns in addition to `population`.
    extra_candidate_count: ClassVar[int] = 0

    population: PopulationSize = 100

    # What a subclass usually defines.

    def prepare(self) -> None:
        """Check the options, and compute what follows from them. A resumed run calls it too."""

    def initialize_state(self) -> None:
        """Set the attributes that `ask` and `tell` use, from generation 0 in `individuals`."""

    def ask(self, progress: Progress) -> Any:
        """Return the next candidates: a matrix with a genome in each row, or a list of genomes."""
        raise NotImplementedError(f"{type(self).__name__} must define ask and tell, or step.")

    def tell(self, candidates: Any, scores: Scores, progress: Progress) -> None:
        """Update the state. The candidates are those of `ask`, moved within any bounds."""

    def champion(self) -> Individual:
        """Return the individual that the run validates."""
        return max(self.individuals, key=get_weighted_fitness)

    def figures(self) -> dict[str, float]:
        """Return the algorithm's own columns of the history."""
        return {}

    def get_final_arrays(self, may_evaluate: bool) -> Arrays:
        """Return arrays for `result.arrays`. Unless it `may_evaluate`, it must evaluate nothing."""
        return {}

    # What a subclass may use.

    @property
    def options(self) -> Mapping[str, Any]:
        """All of the run's options by name."""
        return MappingProxyType(self.config.options)

    @property
    def current_batch(self) -> Batch | None:
        """The batch of this generation, or None if every generation has the same data."""
        return self.toolbox.evaluator.batch

    def scored(self, individuals: Sequence[Individual]) -> Population:
        """Return copies of the individuals, evaluated on the current batch."""
        copies = list(map(clone, individuals))
        assign_fitness(self.toolbox, copies)
        return copies

    def to_individuals(self, candidates: Any, scores: Scores) -> Population:
        """Return the arguments of `tell` as individuals with their fitness."""
        return list(ScoredPopulation(candidates, scores))

    # How a run drives it.

    def attach(self, toolbox: base.Toolbox, config: Config, executor: Executor) -> None:
        """Join a run."""
        self.toolbox, self.config, self.executor = toolbox, config, executor
        self.problem: Problem = toolbox.evaluator.problem
        self.individuals: Any = []
        self.prepare()
        self._prepared_attributes = dict(vars(self))

    def get_batch(self, generation: int) -> Batch | None:
        """Return the batch on which a generation is evaluated."""
        first = self.problem.get_first_batch(self.config.sample_count, self.config.seed)
        return first and first.advance(generation)

    def create_initial_population(self) -> Population:
        """Return generation 0, without fitness."""
        return self.draw_individuals(self.population)

    def draw_individuals(self, count: int) -> Population:
        """Return new individuals as the option `init` specifies."""
        individuals = self.toolbox.population(n=count)
        self.problem.calibrate(read_genes(individuals[0]))
        return individuals

    def start(self) -> None:
        """Create and evaluate generation 0."""
        for _ in range(MAX_INITIAL_DRAWS):
            self.individuals = self.scored(self.create_initial_population())
            if len(self.individuals) > 1 or not has_failed(self.individuals[0]):
                break
        self.initialize_state()

    def step(self, progress: Progress) -> None:
        """Run a generation, and leave it with its fitness in `individuals`."""
        run_generate_update(
            partial(self.propose, progress),
            partial(self.evaluate, batch=self.current_batch),
            partial(self.accept, progress=progress),
        )

    def propose(self, progress: Progress) -> Any:
        """Return the result of `ask` as float32 genomes within the bounds."""
        candidates, codec = self.ask(progress), self.problem.codec
        if hasattr(candidates, "requires_grad"):  # a tensor
            candidates = candidates.numpy(force=True)
        if isinstance(candidates, np.ndarray):
            return codec.repair_genes(np.ascontiguousarray(candidates, np.float32))
        if isinstance(candidates, list | tuple):
            return [codec.repair_genes(read_genes(genes)) for genes in candidates]
        return candidates

    def evaluate(self, candidates: Any, batch: BatchSpec) -> Scores:
        """Return the candidates' scores on a batch."""
        return evaluate_candidates(self.toolbox, candidates, batch)

    def accept(self, candidates: Any, scores: Scores, progress: Progress) -> None:
        """Store the evaluated generation in `individuals`, and call `tell`."""
        if not self.selects_survivors:
            self.individuals = ScoredPopulation(candidates, scores)
        self.tell(candidates, scores, progress)

    def state(self) -> Arrays:
        """Return everything that `restore` needs, as named arrays."""
        attributes = {
            name: value
            for name, value in vars(self).items()
            if name not in _SET_BY_THE_RUN and not name.startswith("_")
        }
        # `prepare` runs again on resuming, so what it set need not be storable unless it changed.
        prepared = self._prepared_attributes
        unchanged = {
            name for name in attributes.keys() & prepared if prepared[name] is attributes[name]
        }
        return pack(attributes, optional=unchanged)

    def restore(self, saved: Arrays) -> None:
        """Continue from a `state()`."""
        vars(self).update(unpack(saved))

    def refresh_fitness(self) -> None:
        """Evaluate the stored individuals again, since the objective has changed."""
        self.individuals = self.scored(self.individuals)

    # What the settings and the history ask of it.

    @classmethod
    def is_suitable_default(cls, problem: Problem) -> bool:
        """Tell whether a run that names no algorithm may use it. See `runs.defaults`."""
        return True

    @classmethod
    def get_option_types(cls) -> dict[str, Any]:
        """Return the type of each of its own options. A text in `Annotated` is the flag's help."""
        hints = get_type_hints(cls, include_extras=True)
        return {field.name: hints[field.name] for field in fields(cls) if field.init}

    def get_conditional_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the defaults that depend on which options are given."""
        return {}

    @property
    def passes_per_generation(self) -> int:
        """About how many forward passes over a batch a generation costs."""
        return self.population

    @property
    def shrinks_weights(self) -> bool:
        """Whether its models' weights may be too small to give useful class probabilities."""
        return False
