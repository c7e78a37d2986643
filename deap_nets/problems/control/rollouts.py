"""Episode loops: a batch of candidates in lockstep for training, and one policy for testing."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from math import isnan
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from deap_nets.forward.copying import copy_module
from deap_nets.genomes.individual import Array
from deap_nets.problems.control.actions import cast_actions, decode_actions
from deap_nets.problems.control.checks import convert_reward
from deap_nets.problems.control.measures import EpisodeRecorder, MeasureFunction
from deap_nets.problems.control.policy import Policy
from deap_nets.problems.control.policy_batch import PolicyBatch
from deap_nets.problems.control.pool import EnvironmentPool
from deap_nets.problems.control.spaces import is_discrete, stack_observations
from deap_nets.system.randomness import preserve_generators, seed_all

# Observation statistics sample one step in this many, since consecutive steps are correlated.
SAMPLE_INTERVAL = 7
_SPACE_NAMES = ("action_space", "observation_space")


class Rollouts(NamedTuple):
    """The results of several episodes. The first axis of each array is the episode."""

    # The sum of the rewards that are not NaN.
    returns: Array
    lengths: Array
    # The sum and the sum of squares of the sampled standardized observations, on axis 1. A
    # row may cover several episodes.
    observation_sums: Array
    nan_observation_counts: Array
    nan_reward_counts: Array
    # Which indicators of a discrete observation space were ever 1. No columns for other spaces.
    visited: Array
    # The result of the `MeasureFunction`. No columns if there is none.
    measures: Array


def seed_spaces(env: gymnasium.Env | VectorEnv, seed: int) -> None:
    """Seed the spaces of an environment, which it may sample from."""
    inner = env.unwrapped
    spaces = [getattr(each, name, None) for each in (inner, env) for name in _SPACE_NAMES]
    distinct = {id(space): space for space in spaces if isinstance(space, gymnasium.Space)}
    for index, space in enumerate(distinct.values(), 1):
        space.seed(seed + (index << 32))  # each generator gets a stream of its own


def reset_environment(env: gymnasium.Env, seed: int) -> Any:
    """Seed an environment and its spaces, and return the first observation."""
    seed_spaces(env, seed)
    return env.reset(seed=seed)[0]


def run_lockstep_episodes(
    envs: Sequence[gymnasium.Env],
    seeds: Sequence[int],
    batch: PolicyBatch,
    policy: Policy,
    buffers: Mapping[str, Array],
    sentinels: Array,
    measure_function: MeasureFunction | None,
) -> Rollouts:
    """Run one episode in each environment, with one call of `batch` per time step.

    Args:
        envs: One instance for each candidate.
        seeds: The seed of each episode.
        batch: The candidates' networks.
        policy: Supplies the observation space, the clipping threshold and the action limits.
        buffers: The "mean" and "scale" that standardize observations.
        sentinels: Values to leave out of the observation sums, from `find_sentinels`.
        measure_function: Computes each episode's measures, or None.
    """
    recorders = list(map(EpisodeRecorder, envs)) if measure_function else []
    envs = recorders or envs
    count, observation_space, action_space = len(envs), policy.observations, envs[0].action_space
    mean, scale = buffers["mean"], buffers["scale"]
    clip, limits = policy.farthest.item(), tuple(policy.limits.numpy())
    has_sentinels, tracks_visits = not np.isnan(sentinels).all(), is_discrete(observation_space)
    returns, lengths = [0.0] * count, [0] * count
    nan_observation_counts, nan_reward_counts = np.zeros((2, count), int)
    sums, visited = np.zeros((count, 2, *mean.shape)), np.zeros((count, mean.size * tracks_visits))
    step_functions, running, time_step = [env.step for env in envs], list(range(count)), 0
    observations = [reset_environment(env, seed) for env, seed in zip(envs, seeds, strict=True)]
    while running:
        stacked = stack_observations(observation_space, observations)
        inputs = np.minimum(np.maximum((stacked - mean) / scale, -clip), clip)  # faster than clip
        if isnan(np.vdot(inputs, inputs)):
            is_nan = np.isnan(inputs)
            nan_observation_counts[running] += is_nan.reshape(len(running), -1).any(axis=1)
            inputs[is_nan] = 0
        if tracks_visits:
            visited[running] = np.maximum(visited[running], stacked)
        if time_step % SAMPLE_INTERVAL == 0:
            sample = inputs
            if has_sentinels:
                sample = np.where((stacked[:, None] == sentinels).any(axis=1), 0, inputs)
            sums[running, 0] += sample
            sums[running, 1] += sample**2
        actions = decode_actions(action_space, batch(inputs), limits, np)
        time_step, observations = time_step + 1, []
        for index, action in zip(running, cast_actions(action_space, actions), strict=True):
            observation, reward, terminated, truncated, _ = step_functions[index](action)
            try:
                reward = float(reward)
            except TypeError:
                reward = convert_reward(reward)
            if isnan(reward):
                nan_reward_counts[index] += 1
            else:
                returns[index] += reward
            if terminated or truncated:
                lengths[index] = time_step
            else:
                observations.append(observation)
        if len(observations) < len(running):
            batch.select_candidates([row for row, i in enumerate(running) if not lengths[i]])
            running = [index for index in running if not lengths[index]]
    nan_counts = nan_observation_counts, nan_reward_counts
    measures = np.empty((count, 0))
    if measure_function:
        measures = np.array([measure_function.compute_measures(r.get_episode()) for r in recorders])
    return Rollouts(np.array(returns), np.array(lengths), sums, *nan_counts, visited, measures)


def run_episode(env: gymnasium.Env, policy: Policy, seed: int) -> float:
    """Run a copy of `policy` through `predict`, and return the sum of the non-NaN rewards."""
    policy = copy_module(policy)
    policy.reset()
    seed_all(seed)
    observation, total, is_done = reset_environment(env, seed), 0.0, False
    while not is_done:
        (action,) = cast_actions(env.action_space, policy.predict([observation]))
        observation, reward, terminated, truncated, _ = env.step(action)
        reward = convert_reward(reward)
        total, is_done = total + (0.0 if isnan(reward) else reward), terminated or truncated
    return total


def evaluate_policy(
    pool: EnvironmentPool,
    policy: Policy,
    seeds: Sequence[int],
    measure_function: MeasureFunction | None = None,
) -> Array:
    """Return a row of the return and any measures for each seed, and close the pool's instances."""
    rows = []
    with preserve_generators(), closing(pool):
        for seed in seeds:
            seed_all(seed)  # a constructor may use the global generators
            with pool.acquire_instances(1) as (env,):
                recorder = EpisodeRecorder(env)
                row = [run_episode(recorder if measure_function else env, policy, seed)]
            if measure_function:
                row += measure_function.compute_measures(recorder.get_episode())
            rows.append(row)
    return np.array(rows, ndmin=2)
