"""The optimization problem of an environment: a policy's score is its mean episode return."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from copy import deepcopy
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import nn

from deap_nets.config import Config
from deap_nets.executors.base import Executor, Jobs, Task
from deap_nets.genomes.candidates import Candidates
from deap_nets.genomes.individual import Array, Genes
from deap_nets.genomes.layout import Layout
from deap_nets.problems.control.action_scale import (
    calibrate_action_limits,
    evaluate_constant_action,
)
from deap_nets.problems.control.checks import reject_running_normalization
from deap_nets.problems.control.measures import MeasureFunction
from deap_nets.problems.control.networks import build_policy
from deap_nets.problems.control.policy import Policy
from deap_nets.problems.control.probe import ProbeResult, probe_environment
from deap_nets.problems.control.rollouts import evaluate_policy
from deap_nets.problems.control.runner import RolloutLog, RolloutRunner, concatenate_rollouts
from deap_nets.problems.control.shaping import RewardShaper
from deap_nets.problems.control.spaces import find_one_hot_slices
from deap_nets.problems.control.statistics import (
    PRETRAINED_COUNT,
    ObservationNormalizer,
    RunningStatistics,
)
from deap_nets.problems.objectives import Objective
from deap_nets.problems.simulation import RunContext, SimulationProblem, Simulator
from deap_nets.system.devices import limit_torch_threads
from deap_nets.system.randomness import preserve_generators


class PolicyLayout(Layout):
    """Gives each bias the noise scale of its layer's weights, so that it cannot dominate them."""

    def compute_scales(self) -> dict[str, float]:
        scales = super().compute_scales()
        weight_names = {name: "weight".join(name.rsplit("bias", 1)) for name in scales}
        return {name: scales.get(weight_names[name], scales[name]) for name in scales}


class EnvironmentProblem(SimulationProblem):
    """Genes are the parameters of a policy's network, which reads standardized observations.

    The observation statistics start from random episodes. Under a distribution-based algorithm,
    they then follow the training episodes, and `RewardShaper` adjusts the training fitness. Other
    algorithms keep individuals across generations, so their genes and scores must keep one meaning.
    """

    kind = "environment"
    network_path = "network"
    layout_class = PolicyLayout
    prefers_later_ties = True

    def __init__(
        self,
        model: nn.Module | str,
        simulator: Simulator,
        pool: Any,
        measure_function: MeasureFunction | None,
        config: Config,
    ) -> None:
        self.measure_function = measure_function
        self.pool, self.policy = pool, build_policy(model, pool, config)
        episode_return = Objective(np.add, maximize=True, name="return")
        super().__init__(self.policy.network, simulator, [episode_return], config)
        self.policy.network, self.task = self.module, f"control of {pool.name}"
        self.is_warm = config.is_warm_start
        if not (self.is_warm or isinstance(model, Policy)):
            self._prepare_new_policy()
        self.probe = self._probe_environment()
        pool.reuses_instances = self.probe.is_reusable
        self.runner = self._create_runner()
        self.log, self.shaper, self.is_adaptive = RolloutLog(), RewardShaper(0.0), False
        self._initialize_normalizer()

    @property
    def notes(self) -> list[str]:  # type: ignore[override]
        notes = []
        if bonus := self.shaper.survival_bonus:
            notes.append(
                f"Training subtracted the survival bonus of {bonus:.3g} per step while that "
                "improved the return. The returns below include the bonus."
            )
        if not self.probe.is_concurrent:
            notes.append(
                "Episodes ran one at a time in each process, because a seeded episode did not "
                "repeat beside a second instance of the environment."
            )
        if self.log.nan_observations or self.log.nan_rewards:
            notes.append(
                f"{self.log.nan_observations:,} observations and {self.log.nan_rewards:,} rewards "
                f"contained NaN in {self.log.steps:,} steps. Such features were replaced by their "
                f"mean, and such rewards by {self.probe.nan_reward:.3g} (by 0 in test episodes)."
            )
        return notes

    def start(self, context: RunContext) -> None:
        super().start(context)
        self.log, self.is_adaptive = RolloutLog(), not context.keeps_candidates
        self.shaper = RewardShaper(self.probe.survival_bonus if self.is_adaptive else 0.0)
        if self.is_adaptive and self.codec.init == "fresh":
            self.codec.init = [self._sample_initial_genome().tolist()]

    def close(self) -> None:
        self.pool.close()
        super().close()

    def run(self, executor: Executor, task: Task, jobs: Jobs) -> list[Any]:
        context = self.buffers, self.shaper
        outcomes = executor.run(self, _run_job, [(*context, task, job) for job in jobs])
        for _, log in outcomes:
            self.log.merge(log)
        return [result for result, _ in outcomes]

    def simulate(self, candidates: Candidates, seeds: Array, is_training: bool) -> Array:
        rollouts = self.runner.run_episodes(candidates, seeds.tolist(), self.buffers)
        rollouts.returns[:] += self.probe.nan_reward * rollouts.nan_reward_counts
        self.log.record(rollouts)
        if not (is_training and self.is_adaptive):
            return np.column_stack([rollouts.returns, rollouts.measures])
        self.log.training_rollouts.append(rollouts)
        return np.column_stack([self.shaper.compute_fitness(rollouts), rollouts.measures])

    def end_generation(self) -> None:
        parts, self.log.training_rollouts = self.log.training_rollouts, []
        if not parts:
            return
        rollouts = concatenate_rollouts(parts)
        self.shaper.update(rollouts)
        self.buffers = self.normalizer.update(self.buffers, rollouts)

    def state(self) -> dict[str, Array]:
        statistics = self.normalizer.statistics
        return self.shaper.get_state() | {
            "steps": np.array(self.log.steps),
            "nan_counts": np.array([self.log.nan_observations, self.log.nan_rewards]),
            **dict(zip(("seen", "mean", "variance"), statistics, strict=True)),
            "scale": self.buffers["scale"],
            "centre": self.buffers["mean"],
        }

    def restore(self, saved: Mapping[str, Array]) -> None:
        nan_observations, nan_rewards = map(int, saved.get("nan_counts", (0, 0)))
        self.log = RolloutLog(saved["steps"].item(), nan_observations, nan_rewards)
        self.buffers = {"mean": saved["centre"], "scale": saved["scale"]}
        statistics = RunningStatistics(saved["seen"].reshape(()), saved["mean"], saved["variance"])
        self.normalizer.restore(statistics, saved["scale"])
        self.shaper.set_state(saved)

    def to_model(self, weights: Genes) -> Policy:
        policy = deepcopy(self.policy).cpu()
        self.layout.write(policy.network, torch.from_numpy(weights))
        buffers = {name: torch.tensor(values) for name, values in self.buffers.items()}
        policy.load_state_dict(buffers, strict=False)
        return policy

    def report(self, model: Any) -> tuple[dict[str, float], dict[str, Array]]:
        buffers, log = self.buffers, self.log
        self.buffers, self.log = _read_buffers(model), RolloutLog()
        try:
            metrics, arrays = super().report(model)
        finally:
            self.buffers, self.log = buffers, log
        nan_counts = {"nan_observations": log.nan_observations, "nan_rewards": log.nan_rewards}
        metrics |= {name: count for name, count in nan_counts.items() if count}
        return metrics | {"environment_steps": log.steps}, arrays

    def describe_model(self, model: Any) -> dict[str, Any]:
        return {"policy": model.get_config()}

    def test(self, model: nn.Module, seeds: Sequence[int]) -> Array:
        # NumPy and torch round differently, and a simulation amplifies the difference. Test
        # episodes therefore run the torch module, exactly as `play` does.
        rows = self.distribute(_test_policy, seeds, extra=cloudpickle.dumps(model))
        return rows.mean(axis=0, keepdims=True)

    def _prepare_new_policy(self) -> None:
        with preserve_generators(), closing(self.pool.create_instance()) as env:
            reject_running_normalization(env)
        limits = self.policy.limits.numpy()
        limits[:] = calibrate_action_limits(
            self.pool.action_space, limits, self._evaluate_constant_action, self.seed
        )

    def _evaluate_constant_action(self, action: Array, seeds: Sequence[int]) -> float:
        return evaluate_constant_action(self.pool, action, seeds)

    def _probe_environment(self) -> ProbeResult:
        return probe_environment(self.pool, self.policy.limits.numpy(), self.seed)

    def _create_runner(self) -> Any:
        return RolloutRunner(self.pool, self.policy, self.layout, self.probe, self.measure_function)

    def _sample_initial_genome(self) -> Genes:
        """Sample a genome whose output layer is zero. A random one often ends in a poor gait."""
        genes = self.codec.sample(1, self.seed)[0]
        layer_names = {name: name.rpartition(".")[0] for name in self.layout.shapes}
        output_layer = [*layer_names.values()][-1]
        if isinstance(self.module.get_submodule(output_layer), nn.Linear):
            for name, layer in layer_names.items():
                if layer == output_layer:
                    genes[self.layout.slices[name]] = 0
        return self.codec.repair_genes(genes)

    def _initialize_normalizer(self) -> None:
        """A trained policy keeps its statistics, and a trained network reads raw observations."""
        self.buffers = _read_buffers(self.policy)
        mean, scale = self.buffers["mean"], self.buffers["scale"]
        space = self.pool.observation_space
        # A convolution applies the same weights at every pixel, so the pixels need one scale.
        is_convolutional = any(isinstance(layer, nn.Conv2d) for layer in self.module.modules())
        shares_scale = is_convolutional and space.dtype == np.uint8
        self.normalizer = ObservationNormalizer(
            self.probe.statistics, find_one_hot_slices(space), shares_scale
        )
        if mean.any() or (scale != 1).any():
            count = np.array(PRETRAINED_COUNT)
            self.normalizer.statistics = RunningStatistics(count, mean, scale**2)
        elif self.is_warm:
            self.normalizer.is_frozen = True
            self.policy.farthest.fill_(np.inf)
        else:
            self.buffers = self.normalizer.create_buffers()


def _read_buffers(policy: Policy) -> dict[str, Array]:
    return {"mean": policy.mean.numpy().copy(), "scale": policy.scale.numpy().copy()}


def _run_job(
    problem: EnvironmentProblem,
    buffers: dict[str, Array],
    shaper: RewardShaper,
    task: Callable[..., Any],
    job: Any,
) -> tuple[Any, RolloutLog]:
    """Run a job in any process with the run's current state, and return its result and log."""
    outer_log = problem.log
    problem.log, problem.buffers, problem.shaper = RolloutLog(), buffers, shaper
    try:
        return task(problem, *job), problem.log
    finally:
        problem.log = outer_log


def _test_policy(problem: EnvironmentProblem, seeds: Sequence[int], pickled_policy: bytes) -> Array:
    with limit_torch_threads(1):
        policy = cloudpickle.loads(pickled_policy)
        return evaluate_policy(problem.pool, policy, seeds, problem.measure_function)
