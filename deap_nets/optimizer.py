"""`Optimizer`: ask and tell, for evaluations that happen outside the program."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from deap_nets.algorithms.base import Algorithm, Progress
from deap_nets.config import Config
from deap_nets.errors import InputError
from deap_nets.executors.base import Executor
from deap_nets.genomes.candidates import materialize_genomes
from deap_nets.genomes.individual import Genes, read_genes
from deap_nets.problems.base import Problem
from deap_nets.problems.black_box.external import ExternalScores
from deap_nets.problems.black_box.outputs import describe_expected_outputs, parse_outputs
from deap_nets.runs.budget import Budget
from deap_nets.runs.directory import CONFIG, EVALUATIONS, RunDirectory
from deap_nets.runs.result import Result
from deap_nets.runs.resuming import load_saved_run, restore_run, update_description
from deap_nets.runs.run import Run
from deap_nets.runs.settings import BUDGETS, CODE_OPTIONS, resolve_run_config, validate_run_options
from deap_nets.runs.setups.choice import build_setup
from deap_nets.runs.storage import save_result
from deap_nets.runs.stored_settings import restore_config
from deap_nets.system.journal import Journal
from deap_nets.system.randomness import (
    GLOBAL_RNG_LOCK,
    GeneratorStates,
    preserve_generators,
    seed_all,
)

# These control evaluations or the clock, which are the user's.
_UNSUPPORTED_OPTIONS = {
    *("time_limit", "patience", "batch_size", "log_every", "checkpoint_every"),
    *("workers", "scheduler", "processes"),
}


@dataclass(eq=False)
class Candidate:
    """A set of weights to evaluate.

    Attributes:
        id: Its key in `Optimizer.tell`. No two candidates of a run have the same one.
        generation: The generation that it belongs to.
    """

    id: int
    generation: int
    _build_genes: Callable[[], Genes] = field(repr=False)
    _problem: Problem = field(repr=False)

    @cached_property
    def genes(self) -> Genes:
        """A copy of the weights, as one vector in `parameters()` order."""
        return self._build_genes().copy()

    def to_model(self) -> nn.Module:
        """Return a new module with these weights."""
        return self._problem.to_model(self._build_genes())


class Optimizer:
    """Proposes candidates, and learns from the scores that you measure. It evaluates nothing.

    >>> optimizer = Optimizer(nn.Linear(2, 1), maximize=False, population=8, generations=40)
    >>> while candidates := optimizer.ask():
    ...     optimizer.tell({each.id: ((each.genes - 3) ** 2).sum() for each in candidates})
    >>> optimizer.get_result().metrics["train_score"] < 0.01
    True

    Args:
        model: The module whose weights evolve. It is not modified.
        maximize: Whether a higher score is better, or a tuple with an entry for each score.
        names: What the history calls the scores. Default: "score", or "score_1" and so on.
        noisy: Whether scores vary between measurements. If so, an algorithm that keeps parents
            asks for their scores again in each generation.
        measure_ranges: The lowest and highest value of each measure, for `map-elites`. You then
            tell `(score, measures)` for each candidate.
        out: A directory in which every score is saved. `load_optimizer` opens it.
        **options: Those of `evolve`. Without `generations` or `evaluations` the run has no end.

    Raises:
        InputError: An option is wrong, or the algorithm needs more than scores.
    """

    def __init__(
        self,
        model: nn.Module | str,
        *,
        maximize: bool | Sequence[bool] = True,
        names: str | Sequence[str] = (),
        noisy: bool = False,
        measure_ranges: Sequence[tuple[float, float]] = (),
        out: str | Path | None = None,
        **options: Any,
    ) -> None:
        given, directory = validate_run_options(options), None if out is None else RunDirectory(out)
        _require_supported(given)
        scores = ExternalScores(
            maximize=maximize, names=names, noisy=noisy, measure_ranges=measure_ranges
        )
        with directory.lock(is_new=True) if directory else nullcontext(), _use_generators():
            seed_all(given.get("seed", 0))
            setup = build_setup(model, scores, given, progress=False)
            config = _adapt_config(resolve_run_config(given, setup.config, setup.problem), given)
            self._attach(Run(setup, config, directory, Executor()), is_started=False)
            if directory:
                with directory.start_run(setup.describe(self._run.create_result())):
                    directory.write_model(self._run.create_result().model)
            self._catch_up()

    @property
    def generation(self) -> int:
        """The generation whose candidates `ask` returns."""
        return self._run.generation + self._is_started

    def ask(self) -> list[Candidate]:
        """Return this generation's candidates that have no score yet.

        It returns the same ones until they are told, and none once the budget is spent.
        """
        with self._synchronize():
            first_id, problem = self._run.candidate_count, self._run.problem
            return [
                Candidate(
                    id_,
                    self.generation,
                    partial(_get_genes, self._candidates, id_ - first_id),
                    problem,
                )
                for id_ in self._get_current_ids()
                if id_ not in self._scores
            ]

    def tell(self, scores: Mapping[int, Any]) -> None:
        """Record scores. The next generation begins once every candidate has one.

        Args:
            scores: A number, or one for each entry of `maximize`, by candidate id. With
                `measure_ranges`, it is `(score, measures)`. Any subset will do, in any order. NaN
                stands for a failure, and ranks last.

        Raises:
            InputError: An id is unknown or already has a score, or a score is not a number. None
                of the call's scores is recorded then.
        """
        if not isinstance(scores, Mapping):
            raise InputError(f"tell needs a dict from candidate id to score, got {scores!r:.60}.")
        with self._synchronize():
            record = [self._validate_score(id_, score) for id_, score in scores.items()]
            if self._journal and record:
                self._journal.append(record, sync=True)
            self._scores.update(record)
            self._catch_up()

    def get_result(self) -> Result:
        """Return the champion of the latest complete generation, with any front or archive.

        Raises:
            InputError: No generation is complete yet.
        """
        with self._synchronize():
            run = self._run
            if not run.history.logbook:
                raise InputError("There is no result until a whole generation has been told.")
            with run.enter_generation(run.generation):
                stopped = self._get_stop_reason() or "unfinished"
                result = run.finish(stopped, run.seconds, may_evaluate=False)
            if run.directory:
                save_result(run.directory, result)
            return result

    def __repr__(self) -> str:
        return f"Optimizer(generation {self.generation}, {self._run.candidate_count:,} scores used)"

    def _attach(self, run: Run, is_started: bool) -> None:
        if type(run.algorithm).ask is Algorithm.ask:
            raise InputError("An Optimizer needs an algorithm that defines ask and tell.")
        self._run, self._is_started, self._budget = run, is_started, Budget.from_config(run.config)
        self._journal = run.directory and Journal(run.directory.path / EVALUATIONS)
        self._scores: dict[int, list[float]] = {}
        self._propose()
        if not is_started:  # config.json describes a model, and none has been selected yet
            weights = run.problem.layout.read(run.problem.codec.module).numpy()
            run.selector.best = run.selector.best._replace(weights=weights)

    @contextmanager
    def _synchronize(self) -> Iterator[None]:
        """Exclude other processes inside the block, and take in the scores that they were told."""
        directory = self._run.directory
        lock = directory.lock(is_new=False, waits=True) if directory else nullcontext()
        with lock, _use_generators():
            self._catch_up()
            yield

    def _catch_up(self) -> None:
        """Complete each generation for which all scores are known, and propose the next."""
        for record in self._journal.read_new_records() if self._journal else ():
            self._scores.update(pair for pair in record if pair[0] >= self._run.candidate_count)
        while (ids := self._get_current_ids()) and all(id_ in self._scores for id_ in ids):
            self._complete_generation(np.array([self._scores.pop(id_) for id_ in ids]))
            self._run.save_checkpoint()  # before `ask`, which may change the algorithm's state
            self._propose()

    def _propose(self) -> None:
        """Create the next generation's candidates. The same state always gives the same ones."""
        run, algorithm = self._run, self._run.algorithm
        self._candidates: Any = []
        if not self._is_started:
            with run.enter_generation(0):
                algorithm.individuals = algorithm.create_initial_population()
                self._candidates = list(map(read_genes, algorithm.individuals))
                # A single starting point has no rival, so its score is not worth a round of asking.
                if len(self._candidates) == 1:
                    self._assign_initial_fitness(
                        np.full((1, len(run.problem.score_columns)), np.nan)
                    )
                self._generator_states = GeneratorStates.capture()
        if self._is_started:
            self._candidates = []
            if not self._get_stop_reason():
                with run.enter_generation(self.generation):
                    self._candidates = algorithm.propose(self._get_progress())
                    self._generator_states = GeneratorStates.capture()

    def _complete_generation(self, matrix: np.ndarray) -> None:
        run, generation = self._run, self.generation
        with run.enter_generation(generation):
            self._generator_states.restore()
            if self._is_started:
                scores = run.problem.to_scores(matrix)
                run.algorithm.accept(self._candidates, scores, self._get_progress())
            else:
                self._assign_initial_fitness(matrix)
            run.end_generation(generation, len(matrix))
            run.record(run.algorithm.champion())

    def _assign_initial_fitness(self, matrix: np.ndarray) -> None:
        algorithm = self._run.algorithm
        all_values = self._run.problem.to_scores(matrix).to_weighted_values().tolist()
        for individual, values in zip(algorithm.individuals, all_values, strict=True):
            individual.fitness.wvalues = tuple(values)
        algorithm.initialize_state()
        self._is_started = True

    def _validate_score(self, id_: Any, score: Any) -> tuple[int, list[float]]:
        ids, problem = self._get_current_ids(), self._run.problem
        if not isinstance(id_, int | np.integer) or not 0 <= id_ < ids.stop:
            raise InputError(f"No candidate has the id {id_!r:.60}. Use the ids that ask returned.")
        if id_ < ids.start or id_ in self._scores:
            raise InputError(f"The candidate with the id {id_} already has a score.")
        counts = len(problem.score_columns), len(problem.measures)
        if (numbers := parse_outputs(score, *counts)) is None:
            raise InputError(
                f"The score for the id {id_} must be {describe_expected_outputs(*counts)}, and is "
                f"{score!r:.60}. For a failed measurement, tell NaN."
            )
        return int(id_), numbers

    def _get_current_ids(self) -> range:
        return range(self._run.candidate_count, self._run.candidate_count + len(self._candidates))

    def _get_progress(self) -> Progress:
        return self._budget.get_progress(self._run.generation, self._run.evaluations, 0)

    def _get_stop_reason(self) -> str | None:
        return self._budget.get_stop_reason(self._run.generation, self._run.evaluations, 0)


def load_optimizer(
    path: str | Path, *, model: nn.Module | None = None, trust: bool = False, **options: Any
) -> Optimizer:
    """Open the directory of an `Optimizer`, with every score that it has been told.

    Several processes may have the same directory open, and each sees the others' scores.

    Args:
        path: The directory that was passed as `out`.
        model: Any instance of the model, if it is a class of your own.
        trust: Import the "package.module:factory" that the run names for its model.
        **options: `generations` or `evaluations` as a new total, and your own `algorithm` or
            operators again.

    Raises:
        InputError: The directory holds no `Optimizer`, is damaged, or needs your code.
    """
    directory = RunDirectory(path)
    description = directory.read_config()
    if description.get("simulator") != ExternalScores.kind:
        raise InputError(f"{directory.path} holds a run of evolve. Continue it with dn.resume.")
    _require_supported(options)
    code = {name: options.pop(name) for name in options.keys() & CODE_OPTIONS}
    with directory.reading(CONFIG):
        config = restore_config(description["settings"], options, code)
        source = description["data"]["source"]
        scores = ExternalScores(
            **{name: source[name] for name in ("maximize", "names", "noisy")},
            measure_ranges=source.get("measure_ranges", ()),
        )
    optimizer = object.__new__(Optimizer)
    with directory.lock(is_new=False, waits=True), _use_generators():
        seed_all(config.seed)
        saved = load_saved_run(
            directory, description, config, data=scores, model=model, trust=trust
        )
        run = Run(saved.setup, config, directory, Executor())
        restore_run(run, saved, has_user_code=False)
        optimizer._attach(run, is_started=bool(saved.checkpoint))
        update_description(run, description)
        optimizer._catch_up()
    return optimizer


def _require_supported(options: Mapping[str, Any]) -> None:
    if unsupported := sorted(options.keys() & _UNSUPPORTED_OPTIONS):
        raise InputError(
            f"An Optimizer does not take {unsupported[0]}, since you do the evaluating."
        )


def _adapt_config(config: Config, given: Mapping[str, Any]) -> Config:
    """Remove the default budget, and make `population` the number of candidates in a generation."""
    options = {k: v for k, v in config.options.items() if k in given or k not in BUDGETS}
    extra_count = options["algorithm"].extra_candidate_count
    if "population" in options:
        options["population"] = max(2, options["population"] - extra_count)
    return Config.from_options(options)


@contextmanager
def _use_generators() -> Iterator[None]:
    with GLOBAL_RNG_LOCK, preserve_generators():
        yield


def _get_genes(candidates: Any, index: int) -> Genes:
    return materialize_genomes(candidates[index : index + 1])[0]
