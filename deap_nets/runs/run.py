"""The state of a run, which `evolve` and `Optimizer` both advance, save and restore."""

import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from deap import base

from deap_nets.algorithms.distribution import DistributionBasedAlgorithm
from deap_nets.algorithms.textbook import SteadyState
from deap_nets.config import Config
from deap_nets.executors.base import Executor
from deap_nets.genomes.individual import Genes, Individual
from deap_nets.genomes.serialization import add_prefix, strip_prefix
from deap_nets.runs.archive import get_archive_metrics
from deap_nets.runs.checkpoint import Checkpoint
from deap_nets.runs.directory import CHECKPOINT, EXTRAS, FRONT, HISTORY, METRICS, RunDirectory
from deap_nets.runs.final_choice import build_front, choose_final_model
from deap_nets.runs.history import History
from deap_nets.runs.migration import restore_format_1
from deap_nets.runs.result import Result
from deap_nets.runs.selection import LatestChampionSelector, ModelSelector, ValidatedModel
from deap_nets.runs.settings import create_algorithm
from deap_nets.runs.setups.base import GivenModel, Setup
from deap_nets.runs.stored_settings import serialize_settings
from deap_nets.system.randomness import seed_all
from deap_nets.toolbox.building import build_toolbox
from deap_nets.toolbox.user_toolbox import copy_toolbox


class Run:
    """An algorithm on a problem, with its history and its best model.

    All randomness in a generation follows from the seed and the generation's number. So a
    checkpoint holds no generator, and a callback cannot change a run by drawing from one.
    """

    def __init__(
        self,
        setup: Setup,
        config: Config,
        directory: RunDirectory | None,
        executor: Executor,
        user_toolbox: base.Toolbox | None = None,
    ) -> None:
        self.setup, self.problem, self.config, self.directory = (
            setup,
            setup.problem,
            config,
            directory,
        )
        setup.join_run(config, executor, directory)
        self.algorithm = create_algorithm(config)
        if user_toolbox is None:
            self.toolbox = build_toolbox(self.problem, config, executor, config.seed)
        else:
            self.toolbox = copy_toolbox(user_toolbox, executor)
            if isinstance(self.algorithm, SteadyState) and "survival" not in config.options:
                self.algorithm.survival = self.toolbox.select
        self.algorithm.attach(self.toolbox, config, executor)
        selector_class = ModelSelector if self.problem.can_evaluate else LatestChampionSelector
        self.selector = selector_class(self.algorithm)
        self.history = History(self.selector)
        self.generation = self.candidate_count = 0
        # The value of `time.perf_counter()` at which `seconds` was zero.
        self.start_time = time.perf_counter()
        self._saved_generation = -1
        # A weak reference, so that replaced weights are freed before the next checkpoint.
        self._get_saved_weights: Callable[[], Genes | None] = lambda: None

    @property
    def seconds(self) -> float:
        """The run's duration so far, including that before any resuming."""
        return time.perf_counter() - self.start_time

    @property
    def evaluations(self) -> int:
        """What counts against the option `evaluations`."""
        return self.problem.count_evaluations(self.candidate_count)

    @contextmanager
    def enter_generation(self, generation: int) -> Iterator[None]:
        """Seed the global generators for a generation, and use its batch inside the block."""
        seed_all(self.config.seed << 64 | generation)
        with self.toolbox.evaluator.use_batch(self.algorithm.get_batch(generation)):
            yield

    def end_generation(self, generation: int, candidate_count: int) -> None:
        """Count a generation that the algorithm has completed."""
        self.problem.end_generation()
        self.generation, self.candidate_count = generation, self.candidate_count + candidate_count

    def record(self, champion: Individual, statistics: Mapping[str, float] = {}) -> None:
        """Validate the champion, and add a row to the history."""
        columns = self.history.measure(champion, self.generation)
        counters = {
            "generation": self.generation,
            "evaluations": self.evaluations,
            "seconds": self.seconds,
        }
        self.history.add_row({**counters, **columns, **statistics} | counters)

    def set_incumbent(self, model: GivenModel | None, generation: int = 0) -> None:
        """Name a model that the result must not be worse than."""
        if model and not np.array_equal(model.weights, self.selector.best.weights):
            self.selector.incumbent = self.selector.validate_weights(
                model.weights, generation, model.buffers
            )

    def create_directory(self) -> None:
        """Write the first checkpoint and config.json, if the run has a directory."""
        if self.directory:
            description = self.setup.describe(self.create_result(is_read_only=True))
            with self.directory.start_run(description):
                self.save_checkpoint()

    def save_checkpoint(self) -> None:
        """Save the run's state, and beside it the best model and the history so far."""
        if self.directory is None or self._saved_generation == self.generation:
            return
        winner = self.selector.winner
        arrays = {
            **add_prefix("algorithm", self.algorithm.state()),
            **add_prefix("codec", self.problem.codec.state()),
            **add_prefix("problem", self.problem.state()),
            **self.selector.state(),
            **self.history.state(),
        }
        counters = {
            "generation": self.generation,
            "evaluations": self.candidate_count,
            "seconds": self.seconds,
            "best_generation": winner.generation,
        }
        self.directory.write_arrays(CHECKPOINT, arrays, counters)
        self._saved_generation = self.generation
        self.directory.remove(METRICS, EXTRAS, FRONT)  # they describe an earlier end of the run
        if self._get_saved_weights() is not winner.weights:
            result = self.create_result(is_read_only=True)
            self.directory.write_checkpoint_model(result.model, result.evolved)
            self._get_saved_weights = weakref.ref(winner.weights)
        self.directory.write_table(HISTORY, self.history.logbook)

    def restore(self, saved: Checkpoint) -> None:
        """Continue from a checkpoint."""
        self.generation = self._saved_generation = saved.generation
        self.candidate_count, self.start_time = (
            saved.evaluations,
            time.perf_counter() - saved.seconds,
        )
        self.problem.restore(strip_prefix("problem", saved.arrays))
        self.selector.restore(saved.arrays)
        self.history.restore(saved.arrays)
        with self.enter_generation(self.generation):
            if saved.format == 1:
                restore_format_1(saved.arrays, self.selector)
            else:
                self.algorithm.restore(strip_prefix("algorithm", saved.arrays))

    def create_result(self, is_read_only: bool = False) -> Result:
        """Return the best model so far, without its final metrics."""
        result = self.setup.create_result(self.selector.create_model(is_read_only))
        result.settings, result.logbook = serialize_settings(self.config), self.history.logbook
        result.folder = self.directory.path if self.directory else None
        return result

    def finish(self, stopped: str, seconds: float, may_evaluate: bool) -> Result:
        """Return the final result. Unless it `may_evaluate`, its metrics are from the history."""
        is_population_current = may_evaluate or not self.problem.can_evaluate
        front = build_front(self.selector) if is_population_current else None
        final_arrays = self.algorithm.get_final_arrays(may_evaluate)
        if may_evaluate and front is not None:
            self._release_distribution()
            self._add_final_incumbent()
            choose_final_model(self.selector, front, self.generation)
            self.selector.discard_loser()
        result, winner = self.create_result(), self.selector.winner
        if may_evaluate:
            model = result.model.get_submodule("" if self.setup.backbone is None else "head")
            result.metrics, result.arrays = self.problem.report(model)
        else:
            result.metrics = self._get_logged_scores(winner.generation)
        result.metrics |= {
            "seconds": seconds,
            "evaluations": self.evaluations,
            "generations": self.generation,
            "best_generation": winner.generation,
            **self.setup.backbone_seconds,
            **get_archive_metrics(final_arrays),
        }
        if workers := getattr(self.algorithm.executor, "used_workers", None):
            result.metrics["workers"] = len(workers)
        result.arrays |= self.history.get_figure_arrays() | final_arrays
        result.stopped, result.front = stopped, front or result.front
        return result

    def _release_distribution(self) -> None:
        """Free the last two means, to make room for the given model and the returned one."""
        if isinstance(algorithm := self.algorithm, DistributionBasedAlgorithm):
            del algorithm.mean, algorithm.reference, algorithm.individuals

    def _add_final_incumbent(self) -> None:
        if model := self.setup.read_final_incumbent():  # `choose_final_model` validates it
            self.selector.incumbent = ValidatedModel(model.weights, buffers=model.buffers)

    def _get_logged_scores(self, generation: int) -> dict[str, Any]:
        if self.selector.winner is not self.selector.best:  # the history has no row for it
            return {}
        rows = {row["generation"]: row for row in self.history.logbook}
        row = rows.get(generation, {})
        prefixes = ("train_", "validation_") if self.problem.can_evaluate else ("train_",)
        return {name: value for name, value in row.items() if name.startswith(prefixes)}
