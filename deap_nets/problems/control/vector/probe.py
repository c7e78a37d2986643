"""Measurements with random actions on a vector environment."""

import random

import numpy as np

from deap_nets.genomes.individual import Array
from deap_nets.problems.control.actions import count_outputs, decode_actions
from deap_nets.problems.control.backend import Backend, to_numpy
from deap_nets.problems.control.probe import (
    PROBE_STEPS,
    REPLAY_STEPS,
    ProbeResult,
    Transition,
    is_prefix,
    summarize_transitions,
)
from deap_nets.problems.control.vector.pool import VectorEnvironmentPool
from deap_nets.problems.control.vector.recorder import VectorEpisodeRecorder
from deap_nets.problems.control.vector.rollouts import create_array_actor, run_vector_episodes
from deap_nets.problems.simulation import TRAINING_SEEDS

PROBE_EPISODES = 8


def probe_vector_environment(pool: VectorEnvironmentPool, limits: Array, seed: int) -> ProbeResult:
    """Record a batch of random episodes, then replay it on the used instance and on a new one.

    Args:
        pool: Creates the instances. All of them are closed afterwards.
        limits: The policy's action limits.
        seed: Determines the actions and the episodes.

    Raises:
        InputError: If no reward is finite.
    """
    count = min(PROBE_EPISODES, pool.max_rows)
    seeds = random.Random(f"probe {seed}").sample(TRAINING_SEEDS, count)
    pool.close()
    pool.reuses_instances = True
    try:
        recorded = _record_episodes(pool, limits, seeds, PROBE_STEPS)
        on_used = _record_episodes(pool, limits, seeds, REPLAY_STEPS)
        pool.close()
        with pool.acquire_instance(count, seed):
            pass  # creating the instance under another seed exposes a random constructor
        on_new = _record_episodes(pool, limits, seeds, REPLAY_STEPS)
    finally:
        pool.close()
    repeats_on_used, repeats_on_new = (
        all(map(is_prefix, replayed, recorded, strict=True)) for replayed in (on_used, on_new)
    )
    transitions = [transition for episode in recorded for transition in episode]
    return summarize_transitions(
        pool.name, transitions, is_reusable=repeats_on_used == repeats_on_new, is_concurrent=True
    )


def _record_episodes(
    pool: VectorEnvironmentPool, limits: Array, seeds: list[int], max_steps: int
) -> list[list[Transition]]:
    """Return the transitions of each random episode. Images stay uint8, to save memory."""
    space, generator = pool.action_space, np.random.default_rng(seeds)

    def sample_actions(row_count: int) -> Array:
        outputs = generator.uniform(-1, 1, (row_count, count_outputs(space)))
        return decode_actions(space, outputs, limits, np)

    with pool.acquire_instance(len(seeds), seeds[0]) as env:
        recorder = VectorEpisodeRecorder(env, pool.backend, len(seeds))
        actor = create_array_actor(pool, sample_actions)
        totals = run_vector_episodes(pool, recorder, seeds, actor, max_steps=max_steps)
    bonus = max(to_numpy(info.get("reward_survive", 0)).max() for info in recorder.infos)
    host, episodes = Backend("float64"), []
    for observations, _, rewards in recorder.get_episodes(totals.lengths):
        if getattr(observations, "dtype", None) != np.uint8 or observations.ndim < 3:
            observations = host.flatten_observations(pool.observation_space, observations)
        steps = enumerate(zip(observations, rewards.tolist(), strict=False))
        episodes.append([Transition(*step, index == 0, float(bonus)) for index, step in steps])
    return episodes
