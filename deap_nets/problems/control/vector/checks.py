"""Checks that a vector environment implements the Gymnasium API and matches its own spaces."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from deap_nets.errors import InputError
from deap_nets.problems.control.actions import compute_action_limits, count_outputs, decode_actions
from deap_nets.problems.control.backend import Backend, detect_backend, map_leaves, to_numpy
from deap_nets.problems.control.checks import check_observation, check_reset_signature
from deap_nets.problems.control.spaces import serialize_space
from deap_nets.problems.simulation import TRAINING_SEEDS


def check_vector_environment(env: VectorEnv) -> Backend:
    """Check the spaces, one `reset` and one `step`, and return the environment's backend.

    Raises:
        InputError: If the environment cannot be trained on. The message names the defect.
    """
    for name in ("single_observation_space", "single_action_space"):
        if not isinstance(space := getattr(env, name, None), gymnasium.Space):
            raise InputError(f"{name} must be a gymnasium.spaces.Space, got {space!r:.60}.")
    serialize_space(env.single_observation_space)  # raises for an unsupported space
    check_reset_signature(env)
    result: Any = env.reset(seed=TRAINING_SEEDS[0])
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise InputError(
            f"reset() must return (observations, info) with a dict as info, got {result!r:.60}."
        )
    _check_observations(env, result[0])
    backend = detect_backend(result[0])
    result = env.step(_create_default_actions(env, backend))
    if not (isinstance(result, tuple) and len(result) == 5 and isinstance(result[4], dict)):
        raise InputError(
            "step() must return (observations, rewards, terminated, truncated, info) with a dict "
            f"as info, got {result!r:.60}."
        )
    _check_observations(env, result[0])
    for name, values in zip(("rewards", "terminated", "truncated"), result[1:4], strict=True):
        shape = to_numpy(values).shape
        if shape != (env.num_envs,) and (shape or name == "rewards"):  # a flag may cover all rows
            raise InputError(
                f"step() must return {name} of shape (num_envs,) = ({env.num_envs},), got {shape}."
            )
    return backend


def has_separate_instances(env: VectorEnv) -> bool:
    """Return whether each row is a single environment, which takes a seed of its own."""
    return isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)


def requires_masked_reset(env: VectorEnv, backend: Backend) -> bool:
    """Return whether finished rows must be reset through `options["reset_mask"]`.

    That is Gymnasium's protocol when autoreset is disabled. An environment that ignores the option
    would restart all of its rows, so its finished rows keep stepping instead.
    """
    mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
    if mode not in (AutoresetMode.DISABLED, AutoresetMode.DISABLED.value):
        return False
    if has_separate_instances(env):
        return True

    def copy_other_rows(observations: Any) -> Any:
        rows = backend.flatten_observations(env.single_observation_space, observations)
        return to_numpy(rows)[1:].copy()

    seed, mask = TRAINING_SEEDS[0], backend.convert(np.arange(env.num_envs) == 0)
    initial = copy_other_rows(env.reset(seed=seed)[0])
    stepped = copy_other_rows(env.step(_create_default_actions(env, backend))[0])
    try:
        masked = copy_other_rows(env.reset(options={"reset_mask": mask})[0])
    except Exception:  # a `reset` without this option may fail in any way, for lack of a seed too
        return False
    is_conclusive = not np.array_equal(initial, stepped, equal_nan=True)
    return is_conclusive and np.array_equal(stepped, masked, equal_nan=True)


def _create_default_actions(env: VectorEnv, backend: Backend) -> Any:
    space = env.single_action_space
    outputs = np.zeros((env.num_envs, count_outputs(space)))
    actions = decode_actions(space, outputs, compute_action_limits(space), np)
    return backend.convert(actions, backend.get_dtype(space.dtype))


def _check_observations(env: VectorEnv, observations: Any) -> None:
    def select_first_row(leaf: Any) -> Any:
        if (array := to_numpy(leaf)).shape[:1] != (env.num_envs,):
            raise InputError(
                f"Observations must have a row for each of num_envs={env.num_envs}, "
                f"got the shape {array.shape}."
            )
        return array[0]

    check_observation(env.single_observation_space, map_leaves(select_first_row, observations))
