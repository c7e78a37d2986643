"""The problem that calls a user's function once for each candidate and seed."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from math import inf
from typing import Any, ClassVar

import numpy as np
from torch import nn

from deap_nets.config import Config
from deap_nets.errors import BudgetExhaustedError, InputError
from deap_nets.executors.base import Executor, Jobs, Task
from deap_nets.genomes.candidates import Candidates, materialize_genomes
from deap_nets.genomes.individual import Array, Genes
from deap_nets.problems.batches import BatchSpec
from deap_nets.problems.black_box.cache import CallCache
from deap_nets.problems.black_box.outputs import describe_expected_outputs, parse_outputs
from deap_nets.problems.black_box.working_copy import WorkingCopy
from deap_nets.problems.objectives import Objective
from deap_nets.problems.simulation import RunContext, SimulationProblem, Simulator
from deap_nets.system.randomness import preserve_generators, seed_all
from deap_nets.system.signatures import get_signature

# How many times a run validates a model after its last generation has been evaluated, at most.
FINAL_VALIDATIONS = 8
# Under a budget of calls, those validations get at most this share of it, and so does the test.
FINAL_SHARE = 0.1
MAX_MATERIALIZED_GENES = 2**22


class BlackBoxProblem(SimulationProblem):
    """Counts every call, and treats the function as deterministic until a repeat differs.

    Attributes:
        is_noisy: Whether scores are averaged over seeds, and old candidates are evaluated again.
        has_hidden_state: Whether the same weights and seed have given different scores, as under
            a generator of the function's own, a changing opponent or a curriculum.
    """

    kind = "black box"
    state_attributes: ClassVar[tuple[str, ...]] = (
        "is_noisy",
        "has_hidden_state",
        "call_count",
        "validation_seed_count",
        "test_seed_count",
    )

    def __init__(
        self,
        module: nn.Module,
        simulator: Simulator,
        function: Callable[..., Any],
        outputs: Sequence[Objective],
        config: Config,
    ) -> None:
        super().__init__(module, simulator, outputs, config)
        self.function, self.seed_parameter = function, find_seed_parameter(function)
        self.task = f"the function {simulator.name}"
        self.is_noisy, self.has_hidden_state = bool(self.seed_parameter), False
        self.call_count, self.call_budget = 0, config.evaluations or inf
        self.cache: CallCache | None = None
        self._has_explicit_workers = bool(config.processes or config.workers or config.scheduler)
        self._final_validations, self._reserves_calls = FINAL_VALIDATIONS, True
        self._fit_seed_counts()

    @property
    def notes(self) -> Sequence[str]:  # type: ignore[override]
        if not self.has_hidden_state or self._has_explicit_workers:
            return ()
        return [
            "The function gave different scores for the same weights and seed, so it ran in one "
            "process, where it sees every change. If that is only noise, pass processes."
        ]

    def start(self, context: RunContext) -> None:
        super().start(context)
        self.call_budget, self.has_call_budget = (
            context.evaluations or inf,
            bool(context.evaluations),
        )
        front_size = context.population if len(self.objectives) > 1 else 0
        self._final_validations = FINAL_VALIDATIONS + front_size
        self._fit_seed_counts()
        self.cache = CallCache(context.journal) if context.journal else None

    def close(self) -> None:
        """Forget the run, since a toolbox keeps its problem for further runs."""
        super().close()
        self.call_count, self.cache = 0, None
        self.call_budget, self._reserves_calls = inf, True
        self._fit_seed_counts()

    def detect_noise(self) -> None:
        """Call the function twice, to see if it draws random numbers or answers differently."""
        if self.is_noisy:
            return
        genomes = [self.codec.sample(1, self.seed)[0]] * 2
        with preserve_generators() as were_used:
            first, second = self.simulate(genomes, np.zeros(2, int), is_training=False)
            self.is_noisy = were_used()
        if not self.is_noisy:
            self.observe_repeat(first.sum(), second.sum())

    def observe_repeat(self, first_score: float, second_score: float) -> None:
        # A vectorized function may round differently in a batch of another size.
        if not np.isclose(first_score, second_score, rtol=1e-5, atol=1e-12, equal_nan=True):
            if not self.is_noisy:
                self._fit_seed_counts()
            self.is_noisy = self.has_hidden_state = True

    def load_recorded_calls(self, has_changed: bool) -> None:
        # With hidden state every repeat differs, so a difference is no sign of an edit.
        if self.cache and (self.has_hidden_state or not has_changed):
            self.cache.load()

    def count_evaluations(self, candidate_count: int) -> int:
        return self.call_count

    def end_training(self) -> None:
        self._reserves_calls = False

    def state(self) -> dict[str, Array]:
        return {name: np.array(getattr(self, name)) for name in self.state_attributes}

    def restore(self, saved: Mapping[str, Array]) -> None:
        vars(self).update({name: value.item() for name, value in saved.items()})

    def score_in_blocks(
        self,
        candidates: Candidates,
        batch: BatchSpec,
        objectives: Sequence[Objective],
        executor: Executor | None = None,
    ) -> Array:
        if self._reserves_calls and batch != "validation":
            reserved = self._final_validations * self.count_samples("validation")
            reserved += self.test_seed_count if self.is_noisy else 1
            reserved += self.reserved_sample_count
            needed = self.call_count + len(candidates) * self.count_samples(batch) + reserved
            if needed > self.call_budget:
                raise BudgetExhaustedError(
                    f"evaluations={self.call_budget} is too few: starting the run and reporting "
                    f"on its model take at least {needed} calls. Raise it, or lower population."
                )
        return super().score_in_blocks(candidates, batch, objectives, executor)

    def run(self, executor: Executor, task: Task, jobs: Jobs) -> list[Any]:
        # Other processes have a copy of the function, which would miss changes to its state.
        if self.has_hidden_state and not self._has_explicit_workers:
            executor = Executor()
        state, calls_before = self.state(), self.call_count
        answers = executor.run(self, _run_with_state, [(state, task, job) for job in jobs])
        self.call_count = calls_before + sum(call_count for _, call_count in answers)
        return [result for result, _ in answers]

    def simulate(self, candidates: Candidates, seeds: Array, is_training: bool) -> Array:
        rows = np.empty((len(candidates), len(self.outputs)))
        # Perturbations are built a few at a time, so that memory does not grow with the population.
        chunk_size = max(1, MAX_MATERIALIZED_GENES // self.layout.size)
        with preserve_generators() if self.is_noisy else nullcontext():
            for start in range(0, len(rows), chunk_size):
                chunk = slice(start, start + chunk_size)
                genomes = materialize_genomes(candidates[chunk])
                rows[chunk] = list(map(self._call, genomes, seeds[chunk].tolist(), strict=True))
        return rows

    def _call(self, genes: Genes, seed: int) -> list[float]:
        self.call_count += 1
        if self.cache and (recorded := self.cache.pop(genes, seed)):
            return recorded
        model, started = self._working_copy.load(genes), time.perf_counter()
        if self.is_noisy:
            seed_all(seed)
        answer = self.function(model, **{self.seed_parameter: seed} if self.seed_parameter else {})
        if (numbers := parse_outputs(answer, len(self.outputs), len(self.measures))) is None:
            expected = describe_expected_outputs(len(self.outputs), len(self.measures))
            raise InputError(
                f"{self.simulator.name} must return {expected}, and returned {answer!r:.80}."
            )
        if self.cache:
            self.cache.record(genes, seed, numbers, time.perf_counter() - started)
        return numbers

    def _fit_seed_counts(self) -> None:
        """Use fewer validation and test seeds where the budget of calls is small."""
        share = FINAL_SHARE * (self.call_budget - self.call_count)
        validation_limit = share / self._final_validations
        self.validation_seed_count = int(
            np.clip(validation_limit, 1, self.simulator.validation_seeds)
        )
        self.test_seed_count = int(np.clip(share, 1, self.simulator.test_seeds))

    @cached_property
    def _working_copy(self) -> WorkingCopy:
        return WorkingCopy(self.module, self.layout)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state.pop("_working_copy", None)
        return state


def find_seed_parameter(function: Callable[..., Any], skipped: int = 1) -> str | None:
    """Return the parameter that takes a seed: `seed`, or a further one without a default."""
    for parameter in [*get_signature(function).parameters.values()][skipped:]:
        is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if is_named and (parameter.name == "seed" or parameter.default is parameter.empty):
            return parameter.name
    return None


def _run_with_state(
    problem: BlackBoxProblem, state: Mapping[str, Array], task: Task, job: Any
) -> tuple[Any, int]:
    """Do a job in any process with the run's current state. Also return how many calls it made."""
    calls_before = problem.call_count
    problem.restore({**state, "call_count": np.array(calls_before)})
    return task(problem, *job), problem.call_count - calls_before
