"""The loop of `evolve`: generations, logging, callbacks, checkpoints and stopping."""

import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import Any

import numpy as np
from deap import tools

from deap_nets.algorithms.base import Progress
from deap_nets.errors import BudgetExhaustedError
from deap_nets.genomes.candidates import get_population_fitness
from deap_nets.genomes.codecs import Codec
from deap_nets.genomes.individual import Genes, Individual, clone, read_genes, write_genes
from deap_nets.runs.budget import Budget
from deap_nets.runs.directory import EVALUATIONS
from deap_nets.runs.interrupts import Interrupts
from deap_nets.runs.logbook import flatten_statistics
from deap_nets.runs.result import Result
from deap_nets.runs.run import Run
from deap_nets.runs.settings import get_display_name
from deap_nets.runs.storage import save_result
from deap_nets.system.progress import create_progress_bar
from deap_nets.system.randomness import GLOBAL_RNG_LOCK
from deap_nets.toolbox.evaluation import build_all_failed_error

# Checkpoints are this far apart, or further if they would take more than this share of the time.
CHECKPOINT_SECONDS, MAX_CHECKPOINT_SHARE = 10.0, 0.02
# Generations get at least this share of a time limit, however long set-up and the report take.
MIN_TRAINING_SHARE = 0.5


@dataclass(frozen=True)
class State:
    """What a callback receives. The individuals are copies with real weights as their genes.

    Attributes:
        generation: The generation that has just ended.
        population: Its individuals, evaluated on its batch.
        best: Its champion.
        logbook: The history, which has a row for only some generations.
        is_logged: Whether `logbook[-1]` is the row of this generation.
        seconds: The run's duration so far.
        is_last: Whether the run stops after this generation.
    """

    generation: int
    population: list[Individual]
    best: Individual
    logbook: tools.Logbook
    is_logged: bool
    seconds: float
    is_last: bool


Callback = Callable[[State], Any]


@dataclass(kw_only=True, eq=False)
class Loop:
    """Advances a run until its budget, a callback or a signal stops it."""

    run: Run
    callback: Callback | None = None
    stats: Any = None
    halloffame: Any = None
    shows_progress: bool = True

    def __post_init__(self) -> None:
        self._budget = Budget.from_config(self.run.config)
        self._validation_seconds = 0.0

    def start(self) -> None:
        """Create, evaluate and log generation 0."""
        run = self.run
        with run.enter_generation(0):
            self._run_generation(0, run.algorithm.start)
            self._record()
            run.set_incumbent(run.setup.given_model)
        run.create_directory()

    def complete(self) -> Result:
        """Run generations until something stops them, then report on the best model and save it."""
        run = self.run
        signals = (signal.SIGINT, signal.SIGTERM) if run.directory else (signal.SIGINT,)
        with Interrupts(signals) as interrupts:
            try:
                stopped, is_forced = self._run_generations(interrupts), False
            except KeyboardInterrupt:  # the user's function may hang, so it is not called again
                stopped, is_forced = "interrupted", True
            seconds = run.seconds
            if interrupts.received:
                stopped = "terminated" if interrupts.received == signal.SIGTERM else "interrupted"
            with GLOBAL_RNG_LOCK, run.enter_generation(run.generation):
                run.problem.end_training()
                if not is_forced:
                    # The checkpoint comes first, since an unbroken run would not have this row.
                    run.save_checkpoint()
                    if run.history.last_generation < run.generation:
                        self._record()
                result = run.finish(stopped, seconds, may_evaluate=not is_forced)
            if run.directory:
                save_result(run.directory, result)
                run.directory.remove(*() if is_forced else (EVALUATIONS,))
        return result

    def _run_generations(self, interrupts: Interrupts) -> str:
        """Return the reason for stopping."""
        run, bar_format = self.run, "{desc}: {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
        name, interval = get_display_name(run.algorithm), run.config.checkpoint_every
        next_checkpoint = run.seconds + (CHECKPOINT_SECONDS if interval is None else interval)
        with create_progress_bar(name, self.shows_progress, total=1, bar_format=bar_format) as bar:
            stopped = self._get_stop_reason(checks_patience=True)
            while not (stopped or interrupts.received):
                budget, seconds = self._get_training_budget()
                progress = budget.get_progress(run.generation, run.evaluations, seconds)
                problem_state = run.problem.state() if run.directory else {}
                try:
                    stopped = self._advance(progress)
                except BudgetExhaustedError:
                    return "evaluations"
                except Exception:  # from a lost cluster, or from the user's code
                    if run.directory and run.generation < progress.generation:
                        run.problem.restore(problem_state)  # resuming repeats this generation
                    run.save_checkpoint()
                    raise
                if run.directory and run.seconds >= next_checkpoint:
                    next_checkpoint = self._save_checkpoint()
                if not bar.disable:
                    bar.set_postfix_str(self._format_status(), refresh=False)
                    bar.update(progress.spent - bar.n)
        return stopped or "interrupted"

    def _advance(self, progress: Progress) -> str | None:
        """Run one generation, and return the reason for stopping after it, if there is one."""
        run = self.run
        with GLOBAL_RNG_LOCK, run.enter_generation(progress.generation):
            self._run_generation(progress.generation, partial(run.algorithm.step, progress))
            stopped = self._get_stop_reason(checks_patience=False)
            is_due = bool(stopped) or run.history.is_due(run.generation)
            champion = run.algorithm.champion() if is_due or self.callback else None
            if is_due:
                self._record(champion)
                stopped = stopped or self._get_stop_reason(checks_patience=True)
        if not (self.callback and champion is not None):
            return stopped
        population, best = self._decode_population(), self._decode(champion)
        logbook, is_last = run.history.logbook, bool(stopped)
        state = State(run.generation, population, best, logbook, is_due, run.seconds, is_last)
        try:
            return stopped or "callback" if _is_true_boolean(self.callback(state)) else stopped
        except KeyboardInterrupt:
            return "interrupted"

    def _run_generation(self, generation: int, make_generation: Callable[[], None]) -> None:
        evaluator = self.run.toolbox.evaluator
        count_before = evaluator.evaluation_count
        make_generation()
        self.run.end_generation(generation, evaluator.evaluation_count - count_before)
        if self.halloffame is not None:
            self.halloffame.update(self._decode_population())

    def _record(self, champion: Individual | None = None) -> None:
        run = self.run
        has_no_score = not np.isfinite(get_population_fitness(run.algorithm.individuals)).any()
        if has_no_score and run.selector.best.score == -inf:
            raise build_all_failed_error()
        statistics = self.stats.compile(self._decode_population()) if self.stats is not None else {}
        champion, started = (
            run.algorithm.champion() if champion is None else champion,
            time.perf_counter(),
        )
        run.record(champion, flatten_statistics(statistics))
        self._validation_seconds = time.perf_counter() - started

    def _save_checkpoint(self) -> float:
        """Save the run, and return the time at which the next checkpoint is due."""
        run, started = self.run, self.run.seconds
        run.save_checkpoint()
        if run.directory:
            run.directory.remove(EVALUATIONS)
        affordable = max(CHECKPOINT_SECONDS, (run.seconds - started) / MAX_CHECKPOINT_SHARE)
        interval = run.config.checkpoint_every
        return started + (affordable if interval is None else interval)

    def _get_training_budget(self) -> tuple[Budget, float]:
        """Return the budget without the time for set-up and report, and the seconds used of it."""
        run, budget = self.run, self._budget
        setup_seconds = run.history.logbook[0]["seconds"]
        if budget.seconds < inf:
            size_ratio = run.problem.count_report_samples() / run.problem.count_samples(
                "validation"
            )
            remaining = budget.seconds - setup_seconds - self._validation_seconds * size_ratio
            if reserved := run.problem.reserved_sample_count:
                batch_size = run.problem.count_samples(run.algorithm.get_batch(0))
                evaluated = max(1, run.candidate_count * batch_size)
                remaining -= (run.seconds - setup_seconds) * reserved / evaluated
            budget = replace(budget, seconds=max(MIN_TRAINING_SHARE * budget.seconds, remaining))
        return budget, run.seconds - setup_seconds

    def _get_stop_reason(self, checks_patience: bool) -> str | None:
        run, (budget, seconds) = self.run, self._get_training_budget()
        since_best = run.history.last_generation - run.selector.best.generation
        return budget.get_stop_reason(
            run.generation, run.evaluations, seconds, since_best * checks_patience
        )

    def _decode_population(self) -> list[Individual]:
        return list(map(self._decode, self.run.algorithm.individuals))

    def _decode(self, individual: Individual) -> Individual:
        """Return a copy whose genes are the model's weights. They are decoded when first read."""
        decoded = clone(individual)
        write_genes(decoded, partial(_read_weights, self.run.problem.codec, clone(individual)))
        return decoded

    def _format_status(self) -> str:
        name = self.run.problem.reported[-1].name
        value = self.run.history.logbook[-1][f"validation_{name}"]
        return f"generation {self.run.generation:,}, validation {name} {value:.4g}"


def _read_weights(codec: Codec, individual: Individual) -> Genes:
    return codec.to_weights(read_genes(individual)).copy()


def _is_true_boolean(value: Any) -> bool:
    """Accept Python's, NumPy's and torch's True, and no other value that is merely truthy."""
    is_boolean = isinstance(value, bool) or "bool" in str(getattr(value, "dtype", ""))
    return is_boolean and bool(value)
