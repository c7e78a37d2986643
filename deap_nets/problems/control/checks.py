"""Checks that an environment implements the Gymnasium API and matches its own spaces."""

import warnings
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import passive_env_checker
from gymnasium.vector import SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, vector

from deap_nets.errors import InputError
from deap_nets.problems.control import spaces
from deap_nets.problems.control.actions import (
    cast_actions,
    compute_action_limits,
    count_outputs,
    decode_actions,
)
from deap_nets.problems.simulation import TRAINING_SEEDS
from deap_nets.system.signatures import get_signature

OLD_API_ADVICE = "An environment written for the old Gym API must be updated to Gymnasium's."
API_ADVICE = (
    "A class that steps one episode must derive from gymnasium.Env and set observation_space and "
    "action_space. One that steps a batch must derive from gymnasium.vector.VectorEnv and set "
    "num_envs, single_observation_space and single_action_space; pass it as "
    "dn.Environment(make_env, vectorized=True), where make_env(num_envs) returns a new instance."
)
_NORMALIZING_WRAPPERS = (
    NormalizeObservation | NormalizeReward | vector.NormalizeObservation | vector.NormalizeReward
)


def check_environment(env: gymnasium.Env) -> None:
    """Check the spaces, one `reset` and one `step`. The instance must be discarded afterwards.

    Gymnasium's `check_env` is too strict for this: it rejects environments that train well, such
    as those that ignore their seed or exceed their declared observation bounds.

    Raises:
        InputError: If the environment cannot be trained on. The message names the defect.
    """
    for name in ("observation_space", "action_space"):
        if not isinstance(space := getattr(env, name, None), gymnasium.Space):
            raise InputError(f"{name} must be a gymnasium.spaces.Space, got {space!r:.60}.")
    spaces.serialize_space(env.observation_space)  # raises for an unsupported space
    outputs = np.zeros((1, count_outputs(env.action_space)))
    limits = compute_action_limits(env.action_space)
    (action,) = cast_actions(
        env.action_space, decode_actions(env.action_space, outputs, limits, np)
    )
    check_reset_signature(env)
    # Wrappers unpack the results of `reset` and `step`, so the check goes below all of them.
    if isinstance(env, gymnasium.Wrapper):
        innermost = list_wrappers(env)[-1]
        innermost.env = _ResultChecker(innermost.env)
    else:
        env = _ResultChecker(env)
    check_observation(env.observation_space, env.reset(seed=TRAINING_SEEDS[0])[0])
    observation, reward, terminated, truncated, _ = env.step(action)
    convert_reward(reward)
    if not (terminated or truncated):
        check_observation(env.observation_space, observation)


def check_reset_signature(env: gymnasium.Env | VectorEnv) -> None:
    """Raise `InputError` unless `reset` has the keywords of the Gymnasium API."""
    try:
        get_signature(env.unwrapped.reset).bind_partial(seed=0, options=None)
    except TypeError as error:
        raise InputError(
            f"reset() must accept the keywords seed and options. {OLD_API_ADVICE}"
        ) from error


def check_observation(space: gymnasium.Space, observation: Any) -> None:
    """Raise `InputError` unless an observation has the structure and shape of its space."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about dtypes and bounds: both are harmless
            passive_env_checker.check_obs(observation, space, "reset` or `step")
        shape = spaces.stack_observations(space, [observation]).shape[1:]
        if shape != spaces.get_input_shape(space):
            raise ValueError(f"its shape is {shape}, expected {spaces.get_input_shape(space)}")
    except (AssertionError, ValueError, TypeError, LookupError) as error:
        raise InputError(
            f"An observation does not match observation_space={space}: {error}."
        ) from error


def convert_reward(reward: Any) -> float:
    """Return a scalar, or an array or tensor with one element, as a float."""
    try:
        return float(reward if isinstance(reward, float) else np.asarray(reward).item())
    except (TypeError, ValueError) as error:
        raise InputError(f"step() must return one number as reward, got {reward!r:.60}.") from error


def reject_running_normalization(env: gymnasium.Env | VectorEnv) -> None:
    """Raise `InputError` if a wrapper normalizes with statistics that it keeps updating."""
    for wrapper in list_wrappers(env):
        if isinstance(wrapper, _NORMALIZING_WRAPPERS):
            if not wrapper.update_running_mean:
                continue
            raise InputError(
                f"Remove the {type(wrapper).__name__} wrapper, or set its update_running_mean to "
                "False. Its statistics differ between instances and are not saved with the policy. "
                "The policy standardizes observations itself, and rewards need no scaling."
            )


def list_wrappers(env: gymnasium.Env | VectorEnv) -> list[Any]:
    """Return an environment's wrappers, outermost first, and those in a `SyncVectorEnv`'s row."""
    if isinstance(env, gymnasium.Wrapper | VectorWrapper):
        return [env, *list_wrappers(env.env)]
    return list_wrappers(env.envs[0]) if isinstance(env, SyncVectorEnv) else []


class _ResultChecker(gymnasium.Wrapper):
    """Rejects the return values of the old Gym API, about which Gymnasium's checker only warns."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        result: Any = self.env.reset(seed=seed, options=options)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise InputError(
                "reset() must return (observation, info) with a dict as info, "
                f"got {result!r:.60}. {OLD_API_ADVICE}"
            )
        return result

    def step(self, action: Any) -> Any:
        result: Any = self.env.step(action)
        if not (isinstance(result, tuple) and len(result) == 5 and isinstance(result[4], dict)):
            raise InputError(
                "step() must return (observation, reward, terminated, truncated, info) with a dict "
                f"as info, got {result!r:.60}. {OLD_API_ADVICE}"
            )
        return result
