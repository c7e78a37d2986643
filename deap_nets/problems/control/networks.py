"""Construction of a `Policy` from a model name or a user's module."""

from math import prod
from pathlib import Path
from types import SimpleNamespace
from typing import Protocol

import numpy as np
import torch
from gymnasium import Space
from torch import nn

from deap_nets.config import Config
from deap_nets.errors import InputError
from deap_nets.forward.copying import copy_module
from deap_nets.models.named import load_weights, resolve_model
from deap_nets.models.recurrent import Elman
from deap_nets.problems.control.actions import (
    MAX_INTEGER_ACTION,
    compute_action_limits,
    count_outputs,
)
from deap_nets.problems.control.policy import Policy
from deap_nets.problems.control.spaces import get_input_shape, serialize_space
from deap_nets.system.devices import seed_torch_temporarily


class EnvironmentSpaces(Protocol):
    """The name of an environment, and the spaces of one of its episodes."""

    name: str
    observation_space: Space
    action_space: Space


# Each extra weight costs episodes to train, so a policy's hidden layers are narrow by default.
DEFAULT_HIDDEN_SIZES = {"mlp": (16,), "heaviside": (32,), "rnn": (16,)}


def build_policy(model: nn.Module | str, pool: EnvironmentSpaces, config: Config) -> Policy:
    """Return a new policy. One that is passed in or loaded from `weights` keeps its buffers."""
    if isinstance(model, Policy):
        policy = copy_module(model)
    else:
        policy = _wrap_network(_build_network(model, pool, config), pool)
    if config.weights:
        path = Path(config.weights).expanduser()
        try:
            load_weights(policy, path)
        except InputError:  # the file may hold the state dict of the network alone
            load_weights(policy.network, path)
    check_policy_spaces(policy.cpu(), pool)
    policy.state, policy.actions = None, pool.action_space
    return policy.eval()


def check_policy_spaces(policy: Policy, pool: EnvironmentSpaces) -> None:
    """Raise `InputError` unless the policy has the environment's spaces and action bounds."""
    actual = [serialize_space(space) for space in (policy.observations, policy.actions)]
    expected = [serialize_space(space) for space in (pool.observation_space, pool.action_space)]
    if actual != expected:
        raise InputError(
            f"The policy was built for the spaces {actual}, but {pool.name} has {expected}."
        )
    bounds = policy.limits.numpy()[2:], compute_action_limits(pool.action_space)[2:]
    if not np.array_equal(*np.clip(bounds, -MAX_INTEGER_ACTION, MAX_INTEGER_ACTION)):
        raise InputError(
            f"The policy was built for the action bounds {bounds[0].tolist()}, but {pool.name} has "
            f"{bounds[1].tolist()}. Convert them with gymnasium.wrappers.RescaleAction."
        )


def _build_network(model: nn.Module | str, pool: EnvironmentSpaces, config: Config) -> nn.Module:
    if not isinstance(model, nn.Module | str):
        raise InputError(f"The model must be a torch.nn.Module, got {type(model).__name__}.")
    shape, output_count = get_input_shape(pool.observation_space), count_outputs(pool.action_space)
    config = config.override(weights=None)  # `build_policy` loads them
    if isinstance(model, str) and model in DEFAULT_HIDDEN_SIZES:
        config = config.override(hidden=config.hidden or DEFAULT_HIDDEN_SIZES[model])
    if model == "rnn":
        if len(hidden := config.hidden or ()) != 1:
            raise InputError(f"rnn has one hidden layer, so hidden needs one size, got {hidden}.")
        with seed_torch_temporarily(config.seed):
            return Elman(prod(shape), hidden[0], output_count)
    if model == "cnn" and _has_channels_last(shape):
        shape = (shape[2], *shape[:2])
    image_shape = (1, *shape)[-3:] if len(shape) in (2, 3) else None
    transform = SimpleNamespace(image=image_shape)
    data = SimpleNamespace(shape=shape, outputs=output_count, transform=transform)
    return copy_module(resolve_model(model, data, config))


def _wrap_network(network: nn.Module, pool: EnvironmentSpaces) -> Policy:
    """Wrap the network. If it rejects three-dimensional observations, move their channels first."""
    shape, output_count = get_input_shape(pool.observation_space), count_outputs(pool.action_space)
    failures = []
    for moves_channels in (False, True) if len(shape) == 3 else (False,):
        policy = Policy(
            network.cpu().eval(), pool.observation_space, pool.action_space, moves_channels
        )
        trial = copy_module(policy)
        try:
            with torch.no_grad():
                trial.reset()
                # The second call passes the recurrent state of the first.
                counts = {trial.run_network(torch.ones(1, *shape)).numel() for _ in range(2)}
        except Exception as error:  # a user's module can raise any type
            failures.append(f"{type(error).__name__}: {error}")
            continue
        if counts == {output_count}:
            _check_parameters_unchanged(policy, trial)
            return policy
        failures.append(f"It returned {counts.pop()}.")
    raise InputError(
        f"For {pool.name}, the model must turn float32 inputs of shape {shape} into "
        f"{output_count} outputs each. {' With channels first: '.join(failures)}"
    )


def _check_parameters_unchanged(original: Policy, used: Policy) -> None:
    """Reject a `reset` method that reinitializes weights, since it would erase every genome."""
    for name, parameter in original.network.named_parameters():
        if nn.parameter.is_lazy(parameter):
            continue
        if not torch.equal(parameter, used.network.get_parameter(name)):
            raise InputError(
                f"The model's reset() or forward() changes the parameter {name}. reset() is called "
                "before each episode and may only clear recurrent state; rename it otherwise."
            )


def _has_channels_last(shape: tuple[int, ...]) -> bool:
    """Locate the channel axis: the unequal axis of a square image, else the shorter outer axis."""
    if len(shape) != 3 or shape[1] == shape[2]:
        return False
    return shape[0] == shape[1] or shape[2] < shape[0]
