"""Evaluation of genomes on episodes, within one process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from deap_nets.genomes.candidates import Candidates, materialize_genomes
from deap_nets.genomes.individual import Array, Genes
from deap_nets.genomes.layout import Layout
from deap_nets.problems.control.measures import MeasureFunction
from deap_nets.problems.control.policy import Policy
from deap_nets.problems.control.policy_batch import PolicyBatchFactory
from deap_nets.problems.control.pool import EnvironmentPool
from deap_nets.problems.control.probe import ProbeResult
from deap_nets.problems.control.rollouts import Rollouts, run_lockstep_episodes
from deap_nets.system.randomness import preserve_generators, seed_all

MAX_CONCURRENT_EPISODES = 32


@dataclass
class RolloutLog:
    """Totals over all episodes, and the training episodes of the current generation."""

    steps: int = 0
    nan_observations: int = 0
    nan_rewards: int = 0
    training_rollouts: list[Rollouts] = field(default_factory=list)

    def record(self, rollouts: Rollouts) -> None:
        """Add episodes to the totals."""
        self.steps += int(rollouts.lengths.sum())
        self.nan_observations += int(rollouts.nan_observation_counts.sum())
        self.nan_rewards += int(rollouts.nan_reward_counts.sum())

    def merge(self, other: RolloutLog) -> None:
        """Add the log of a job, which may have run in another process."""
        self.steps += other.steps
        self.nan_observations += other.nan_observations
        self.nan_rewards += other.nan_rewards
        self.training_rollouts += other.training_rollouts


class RolloutRunner:
    """Runs episodes so that each result depends only on its genome and its seed.

    Episodes run in lockstep if instances are independent of each other. Otherwise they run one at
    a time, with the global random generators seeded for each.
    """

    def __init__(
        self,
        pool: EnvironmentPool,
        policy: Policy,
        layout: Layout,
        probe: ProbeResult,
        measure_function: MeasureFunction | None,
    ) -> None:
        self.measure_function = measure_function
        self.pool, self.policy, self.create_batch = pool, policy, PolicyBatchFactory(policy, layout)
        self.is_concurrent, self.sentinels = probe.is_concurrent, probe.sentinels

    def run_episodes(
        self, candidates: Candidates, seeds: Sequence[int], buffers: Mapping[str, Array]
    ) -> Rollouts:
        """Run one episode for each candidate, with the seed at the same index."""
        genomes = materialize_genomes(candidates)
        with preserve_generators() as have_generators_advanced:
            if self.is_concurrent:
                starts = range(0, len(seeds), MAX_CONCURRENT_EPISODES)
                blocks = [slice(start, start + MAX_CONCURRENT_EPISODES) for start in starts]
                results = [self._run_block(genomes[each], seeds[each], buffers) for each in blocks]
                # The policy, or a state that the probe never reached, may use a global generator.
                # The episodes have then affected each other, and are run again.
                self.is_concurrent = not have_generators_advanced()
            if not self.is_concurrent:
                pairs = zip(genomes, seeds, strict=True)
                results = [self._run_block([genes], [seed], buffers) for genes, seed in pairs]
        return concatenate_rollouts(results)

    def _run_block(
        self, genomes: Sequence[Genes], seeds: Sequence[int], buffers: Mapping[str, Array]
    ) -> Rollouts:
        is_seeded = not self.is_concurrent
        if is_seeded and not self.pool.reuses_instances:
            seed_all(seeds[0])  # a constructor may use the global generators
        with self.pool.acquire_instances(len(seeds)) as envs:
            batch = self.create_batch(genomes)
            if is_seeded:
                seed_all(seeds[0])
            return run_lockstep_episodes(
                envs, seeds, batch, self.policy, buffers, self.sentinels, self.measure_function
            )


def concatenate_rollouts(parts: Sequence[Rollouts]) -> Rollouts:
    """Join the results of several blocks of episodes."""
    return Rollouts(*map(np.concatenate, zip(*parts, strict=True)))
