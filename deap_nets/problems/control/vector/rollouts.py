"""The episode loop of a vector environment."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.vector import VectorEnv

from deap_nets.forward.copying import copy_module
from deap_nets.genomes.individual import Array
from deap_nets.problems.control.backend import Backend, to_numpy
from deap_nets.problems.control.gif_recorder import GifRecorder
from deap_nets.problems.control.measures import MeasureFunction
from deap_nets.problems.control.policy import Policy
from deap_nets.problems.control.rollouts import seed_spaces
from deap_nets.problems.control.vector.checks import has_separate_instances
from deap_nets.problems.control.vector.pool import VectorEnvironmentPool
from deap_nets.problems.control.vector.recorder import VectorEpisodeRecorder

# Rewards are summed once in this many steps. On a GPU, only then does the host test for the end.
CHUNK_STEPS = 32

# Maps a batch of observations, and the mask of the rows that are still running, to actions.
Actor = Callable[[Any, Any], Any]


class EpisodeTotals(NamedTuple):
    """The results of a batch of episodes. See `Rollouts` for the fields."""

    returns: Array
    lengths: Array
    nan_reward_counts: Array
    measures: Array


def run_vector_episodes(
    pool: VectorEnvironmentPool,
    env: VectorEnv,
    seeds: Sequence[int],
    actor: Actor,
    measure_function: MeasureFunction | None = None,
    max_steps: int | None = None,
) -> EpisodeTotals:
    """Run one episode for each seed, in the row of the same index.

    Only a row's first episode counts. It keeps stepping afterwards, whatever the autoreset mode,
    and its rewards are masked.

    Args:
        pool: Describes the environment.
        env: An instance with at least one row for each seed.
        seeds: The seed of each episode. If rows cannot be seeded separately, the first seeds all.
        actor: Chooses the actions of all rows.
        measure_function: Computes each episode's measures, or None.
        max_steps: A limit in addition to the pool's.
    """
    backend, count = pool.backend, len(seeds)
    xp, convert, is_host = backend.xp, backend.convert, backend.is_host
    recorder = VectorEpisodeRecorder(env, backend, count) if measure_function else None
    env = recorder or env
    observations = _reset_rows(env, seeds)
    is_running = xp.arange(env.num_envs, device=backend.device) < count
    totals = backend.create_zeros((3, env.num_envs), xp.float64)
    step_limit = min(pool.max_episode_steps, max_steps or pool.max_episode_steps)
    for chunk_start in range(0, step_limit, CHUNK_STEPS):
        masks, rewards = [], []
        for _ in range(min(CHUNK_STEPS, step_limit - chunk_start)):
            step_result = env.step(actor(observations, is_running))
            observations, reward, terminated, truncated, _ = step_result
            masks.append(is_running)
            rewards.append(backend.copy(reward))  # the environment may reuse its buffer
            is_done = xp.logical_or(convert(terminated), convert(truncated))
            if is_host and not backend.contains_true(is_done):
                continue
            is_running = is_running > is_done
            if is_host and not backend.contains_true(is_running):
                break
            if pool.resets_finished_rows:
                reset_mask = is_done | xp.zeros_like(is_running)  # a flag may be a scalar
                observations = env.reset(options={"reset_mask": reset_mask})[0]
        totals += _sum_steps(backend, masks, rewards)
        if not backend.contains_true(is_running):
            break
    returns, *counts = to_numpy(totals)[:, :count]
    lengths, nan_reward_counts = np.array(counts, int)
    measures = np.empty((count, 0))
    if measure_function and recorder:
        episodes = recorder.get_episodes(lengths)
        measures = np.array([measure_function.compute_measures(episode) for episode in episodes])
    return EpisodeTotals(returns, lengths, nan_reward_counts, measures)


def evaluate_vector_policy(
    pool: VectorEnvironmentPool,
    policy: Policy,
    seeds: Sequence[int],
    measure_function: MeasureFunction | None = None,
    gif: Path | None = None,
) -> Array:
    """Return a row of the return and any measures for each seed, and close the pool's instances.

    With `gif`, the first episode is recorded to that path.
    """
    parts: list[Array] = []
    with closing(pool):
        for block in pool.split_episodes(len(seeds)):
            block_seeds, path = seeds[block], None if parts else gif
            render_mode = "rgb_array" if path else None
            with ExitStack() as exit_stack:
                env: Any = exit_stack.enter_context(
                    pool.acquire_instance(len(block_seeds), block_seeds[0], render_mode)
                )
                if path:
                    env = exit_stack.enter_context(GifRecorder(env, path))
                actor = _create_policy_actor(policy, pool.backend)
                totals = run_vector_episodes(pool, env, block_seeds, actor, measure_function)
            parts.append(np.column_stack([totals.returns, totals.measures]))
    return np.concatenate(parts)


def evaluate_constant_vector_action(
    pool: VectorEnvironmentPool, action: Array, seeds: Sequence[int]
) -> float:
    """Return the mean return of taking one action at every step."""
    returns = []
    for block in pool.split_episodes(len(seeds)):
        with pool.acquire_instance(len(seeds[block]), seeds[block][0]) as env:
            actor = create_array_actor(pool, lambda count: np.repeat([action], count, axis=0))
            returns.append(run_vector_episodes(pool, env, seeds[block], actor).returns)
    return np.concatenate(returns).mean()


def create_array_actor(pool: VectorEnvironmentPool, get_actions: Callable[[int], Array]) -> Actor:
    """Return an actor that ignores observations. `get_actions` receives the number of rows."""
    dtype = pool.backend.get_dtype(pool.action_space.dtype)
    return lambda _, is_running: pool.backend.convert(get_actions(len(is_running)), dtype)


def _create_policy_actor(policy: Policy, backend: Backend) -> Actor:
    policy = copy_module(policy).to(backend.device)
    policy.reset()

    def choose_actions(observations: Any, _is_running: Any) -> Any:
        rows = backend.flatten_observations(policy.observations, observations)
        return backend.convert(policy(torch.asarray(rows, copy=True)))

    return choose_actions


def _reset_rows(env: VectorEnv, seeds: Sequence[int]) -> Any:
    """Seed the environment and its spaces, and return the first observations."""
    seed_spaces(env, seeds[0])
    if not has_separate_instances(env):
        return env.reset(seed=seeds[0])[0]
    row_seeds: Any = np.resize(seeds, env.num_envs).tolist()
    for instance, seed in zip(getattr(env.unwrapped, "envs", ()), row_seeds, strict=False):
        seed_spaces(instance, seed)
    return env.reset(seed=row_seeds)[0]


def _sum_steps(backend: Backend, masks: list[Any], rewards: list[Any]) -> Any:
    """Return each row's sum of rewards, number of steps and number of NaN rewards."""
    xp = backend.xp
    is_counted = xp.stack(masks)
    counted = xp.where(is_counted, xp.stack(rewards), 0)
    summands = counted, is_counted, xp.isnan(counted)
    return xp.stack([xp.nansum(backend.convert(each, xp.float64), 0) for each in summands])
