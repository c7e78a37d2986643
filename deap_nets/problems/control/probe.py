"""Measurements with random actions that decide how an environment's episodes are run."""

import random
from collections.abc import Iterator, Sequence
from copy import deepcopy
from itertools import islice
from math import isfinite
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from deap_nets.errors import InputError
from deap_nets.genomes.individual import Array
from deap_nets.problems.control.actions import cast_actions, count_outputs, decode_actions
from deap_nets.problems.control.checks import check_observation, convert_reward
from deap_nets.problems.control.pool import EnvironmentPool
from deap_nets.problems.control.rollouts import reset_environment
from deap_nets.problems.control.spaces import get_input_shape, stack_observations
from deap_nets.problems.control.statistics import RunningStatistics, estimate_statistics
from deap_nets.problems.simulation import TRAINING_SEEDS
from deap_nets.system.randomness import preserve_generators, seed_all

PROBE_STEPS, REPLAY_STEPS = 1000, 200


class ProbeResult(NamedTuple):
    """What `probe_environment` measured."""

    statistics: RunningStatistics
    sentinels: Array
    min_reward: float
    # The part of each step's reward that is paid for not terminating. See `RewardShaper`.
    survival_bonus: float
    # Whether an instance can run another episode. BipedalWalker's depend on the previous one.
    is_reusable: bool
    # Whether two instances can exist at once, and be stepped alternately without interference.
    is_concurrent: bool

    @property
    def nan_reward(self) -> float:
        """The reward that replaces NaN, which must not be a way to avoid negative rewards."""
        return min(0.0, self.min_reward)


class Transition(NamedTuple):
    """An observation, and the outcome of the step that followed it."""

    observation: Array
    reward: float
    is_first: bool
    survival_bonus: float


def probe_environment(pool: EnvironmentPool, limits: Array, seed: int) -> ProbeResult:
    """Record random episodes, then replay them on a used, a new and a concurrent instance.

    Args:
        pool: Creates the instances. All of them are closed afterwards.
        limits: The policy's action limits.
        seed: Determines the actions and the episodes.

    Raises:
        InputError: If the factory returns one instance twice, an observation does not match its
            space, or no reward is finite.
    """
    space = pool.action_space
    outputs = np.random.default_rng(seed).uniform(-1, 1, (PROBE_STEPS, count_outputs(space)))
    actions = cast_actions(space, decode_actions(space, outputs, limits, np))
    pool.close()
    with preserve_generators():
        seed_all(seed)
        with pool.create_instance() as first:
            recorded = _record_transitions(first, actions, seed)
            on_used = _record_transitions(first, actions[:REPLAY_STEPS], seed)
        seed_all(seed + 1)  # exposes a constructor that uses the global generators
        with pool.create_instance() as second:
            if second.unwrapped is first.unwrapped:
                raise InputError("The factory must return a new environment each time.")
            on_new = _record_transitions(second, actions[:REPLAY_STEPS], seed)
        repeats_on_used, repeats_on_new = (is_prefix(each, recorded) for each in (on_used, on_new))
        is_concurrent = repeats_on_new and _can_interleave(pool, actions, seed, recorded)
    # If neither replay matches, the environment ignores its seed and new instances do not help.
    is_reusable = repeats_on_used == repeats_on_new
    return summarize_transitions(pool.name, recorded, is_reusable, is_concurrent)


def summarize_transitions(
    name: str, recorded: Sequence[Transition], is_reusable: bool, is_concurrent: bool
) -> ProbeResult:
    """Return the statistics of random episodes, or raise `InputError` if no reward is finite."""
    rewards = [each.reward for each in recorded if isfinite(each.reward)]
    if not rewards:
        raise InputError(f"{name} returned no finite reward in {len(recorded):,} random steps.")
    return ProbeResult(
        *estimate_statistics(np.array([each.observation for each in recorded])),
        min_reward=min(rewards),
        survival_bonus=_estimate_survival_bonus(recorded, max(rewards)),
        is_reusable=is_reusable,
        is_concurrent=is_concurrent,
    )


def _generate_transitions(
    env: gymnasium.Env, actions: Sequence[Any], seed: int
) -> Iterator[Transition]:
    """Take the actions, and start a new episode whenever one ends."""
    space, is_done = env.observation_space, True
    shape = get_input_shape(space)
    seeds = random.Random(f"survey {seed}")  # changing this string changes every seeded run
    for action in actions:
        if is_first := is_done:
            observation = reset_environment(env, seeds.choice(TRAINING_SEEDS))
        if is_first or getattr(observation, "shape", None) != shape:
            check_observation(space, observation)
        # This copies the observation, whose buffer the environment may overwrite.
        (stacked,) = stack_observations(space, [observation])
        if getattr(observation, "dtype", None) == np.uint8:  # images need an eighth of the memory
            stacked = stacked.astype(np.uint8)
        observation, reward, terminated, truncated, info = env.step(deepcopy(action))
        is_done = bool(terminated or truncated)
        bonus = convert_reward(info.get("reward_survive", 0))
        yield Transition(stacked, convert_reward(reward), is_first, bonus)


def _record_transitions(env: gymnasium.Env, actions: Sequence[Any], seed: int) -> list[Transition]:
    seed_all(seed)
    return list(_generate_transitions(env, actions, seed))


def is_prefix(replayed: Sequence[Transition], recorded: Sequence[Transition]) -> bool:
    """Return whether a replay has exactly the observations and rewards of the recording."""
    return all(
        np.array_equal(actual.observation, expected.observation, equal_nan=True)
        and np.array_equal(actual.reward, expected.reward, equal_nan=True)
        for actual, expected in zip(replayed, recorded, strict=False)
    )


def _can_interleave(
    pool: EnvironmentPool, actions: Sequence[Any], seed: int, recorded: Sequence[Transition]
) -> bool:
    """Return whether the recording repeats while a second instance runs other episodes."""
    try:
        with pool.create_instance() as env, pool.create_instance() as other:
            seed_all(seed)
            pairs = zip(
                _generate_transitions(env, actions, seed),
                _generate_transitions(other, actions[::-1], seed + 1),
                strict=True,
            )
            replayed = [first for first, _ in islice(pairs, REPLAY_STEPS)]
    except Exception:  # one instance has just run alone, so the cause is the second instance
        return False
    return is_prefix(replayed, recorded)


def _estimate_survival_bonus(recorded: Sequence[Transition], max_reward: float) -> float:
    """Return the bonus that `info["reward_survive"]` declares, or 0 if there is no other reward.

    The result is at most the best reward of a first step. Subtracting more would make every early
    step negative, which rewards terminating at once.
    """
    declared = max(each.survival_bonus for each in recorded)
    if max_reward <= declared:
        return 0.0
    first_rewards = [each.reward for each in recorded if each.is_first and isfinite(each.reward)]
    return max(0.0, min(declared, max(first_rewards, default=0.0)))
