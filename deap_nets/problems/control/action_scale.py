"""A line search for the magnitude of actions whose space declares no bounds."""

import random
from collections.abc import Callable, Sequence

import numpy as np
from gymnasium import Space

from deap_nets.genomes.individual import Array
from deap_nets.problems.control.actions import (
    decode_actions,
    find_unbounded_dimensions,
)
from deap_nets.problems.control.checks import convert_reward
from deap_nets.problems.control.pool import EnvironmentPool
from deap_nets.problems.control.rollouts import reset_environment
from deap_nets.problems.simulation import TRAINING_SEEDS
from deap_nets.system.randomness import preserve_generators, seed_all

# Training reaches outputs of about 4 unaided, so the search multiplies by 4, up to about a million.
MAGNITUDES = tuple(4.0**exponent for exponent in range(1, 11))
EPISODE_COUNT = 4


def calibrate_action_limits(
    space: Space, limits: Array, evaluate_action: Callable[[Array, Sequence[int]], float], seed: int
) -> Array:
    """Return `limits` with each unbounded action centered on its best constant value.

    For each unbounded dimension and each direction, a constant action grows until its return
    falls. If one beats the default action, it becomes the offset, and its distance the scale.
    `evaluate_action(action, seeds)` returns the mean return of a constant action.
    """
    limits = limits.copy()
    if not (dimensions := find_unbounded_dimensions(space)):
        return limits
    offset, scale, low, high = limits  # views
    seeds = random.Random(f"action scale {seed}").sample(TRAINING_SEEDS, EPISODE_COUNT)

    def evaluate_offset(trial: Array) -> float:
        (action,) = decode_actions(space, np.zeros((1, limits.shape[1])), trial, np)
        return evaluate_action(action.astype(space.dtype), seeds)

    best_return = evaluate_offset(limits)
    for index in dimensions:
        origin = offset[index]
        for direction in (1, -1):
            for magnitude in MAGNITUDES:
                trial = limits.copy()
                trial[0, index] = value = origin + direction * magnitude
                if not low[index] <= value <= high[index]:
                    break
                mean_return = evaluate_offset(trial)
                if mean_return > best_return:
                    best_return, offset[index], scale[index] = mean_return, value, magnitude
                elif mean_return != best_return:  # a tie is a plateau, so the search continues
                    break
    return limits


def evaluate_constant_action(pool: EnvironmentPool, action: Array, seeds: Sequence[int]) -> float:
    """Return the mean return of taking one action at every step."""
    total = 0.0
    with preserve_generators():
        for seed in seeds:
            seed_all(seed)
            with pool.acquire_instances(1) as (env,):
                reset_environment(env, seed)
                is_done, rewards = False, []
                while not is_done:
                    _, reward, terminated, truncated, _ = env.step(action.copy())
                    rewards.append(convert_reward(reward))
                    is_done = terminated or truncated
            total += np.nansum(rewards)
    return total / len(seeds)
