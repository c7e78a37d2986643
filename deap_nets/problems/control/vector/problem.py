"""The optimization problem of a vector environment."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from deap_nets.errors import InputError
from deap_nets.forward.copying import copy_module
from deap_nets.genomes.candidates import Candidates
from deap_nets.genomes.individual import Array
from deap_nets.problems.batches import BatchSpec
from deap_nets.problems.control.actions import count_outputs
from deap_nets.problems.control.probe import ProbeResult
from deap_nets.problems.control.problem import EnvironmentProblem
from deap_nets.problems.control.vector.probe import probe_vector_environment
from deap_nets.problems.control.vector.rollouts import (
    evaluate_constant_vector_action,
    evaluate_vector_policy,
)
from deap_nets.problems.control.vector.runner import VectorRolloutRunner
from deap_nets.system.devices import limit_torch_threads

# A step costs nearly the same for few rows as for many, so a validation takes almost as long as
# a generation. This interval keeps validation under 5% of a run.
VALIDATION_INTERVAL = 20


class VectorEnvironmentProblem(EnvironmentProblem):
    """Runs each candidate's episode in one row of a vector environment.

    An episode may depend on its row, so blocks do not follow the number of workers.
    """

    kind = "vector environment"
    supports_device = True
    uses_processes = False

    @property
    def default_population(self) -> int | None:  # type: ignore[override]
        return self.pool.population

    @property
    def validation_interval(self) -> int:
        return VALIDATION_INTERVAL

    def split_blocks(self, candidates: Candidates, batch: BatchSpec, steps: int = 1) -> list[slice]:
        return self.pool.split_episodes(len(candidates))

    def distribute(self, task: Callable[..., Array], *sequences: Any, extra: Any) -> Array:
        return task(self, *sequences, extra)

    def test(self, model: Any, seeds: Sequence[int]) -> Array:
        with limit_torch_threads(1):
            rows = evaluate_vector_policy(self.pool, model, seeds, self.measure_function)
        return rows.mean(axis=0, keepdims=True)

    def _evaluate_constant_action(self, action: Array, seeds: Sequence[int]) -> float:
        return evaluate_constant_vector_action(self.pool, action, seeds)

    def _probe_environment(self) -> ProbeResult:
        return probe_vector_environment(self.pool, self.policy.limits.numpy(), self.seed)

    def _create_runner(self) -> VectorRolloutRunner:
        self._check_batch_support()
        sentinels = self.probe.sentinels
        return VectorRolloutRunner(
            self.pool, self.policy, self.noise, sentinels, self.measure_function
        )

    def _check_batch_support(self) -> None:
        """Reject a network that takes a single row only, since test episodes run as one batch."""
        policy = copy_module(self.policy).cpu()
        expected_shape = (2, count_outputs(policy.actions))
        try:
            with torch.no_grad():
                policy.reset()
                shape = tuple(policy.run_network(torch.ones(2, *policy.mean.shape)).shape)
            if shape != expected_shape:
                raise ValueError(f"its outputs have the shape {shape}, expected {expected_shape}")
        except Exception as error:  # a user's module can raise any type
            raise InputError(
                f"With vectorized=True, the model must accept a batch of observations: {error}"
            ) from error
