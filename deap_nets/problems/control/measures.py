"""The record of a finished episode, from which a user's function computes measures."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from deap_nets.errors import InputError
from deap_nets.genomes.individual import Array
from deap_nets.problems.black_box.outputs import parse_numbers
from deap_nets.problems.control.checks import convert_reward


class Episode(NamedTuple):
    """A finished episode, as NumPy arrays whose first axis is the time step.

    Attributes:
        observations: The raw observation from `reset`, then the one from each step. A `Dict` or
            `Tuple` space gives a dict or tuple of arrays.
        actions: The action of each step.
        rewards: The reward of each step.
    """

    observations: Any
    actions: Array
    rewards: Array


class MeasureFunction(NamedTuple):
    """A user's function of an `Episode`, and the number of measures that it must return."""

    function: Callable[[Episode], Any]
    measure_count: int

    def compute_measures(self, episode: Episode) -> list[float]:
        """Return the episode's measures, or raise `InputError` if their number is wrong."""
        value = self.function(episode)
        if (measures := parse_numbers(value, self.measure_count)) is None:
            raise InputError(
                f"measures must return {self.measure_count} numbers, one for each entry of "
                f"measure_ranges, got {value!r:.60}."
            )
        return measures


class EpisodeRecorder(gymnasium.Wrapper):
    """Records the episode since the last `reset`."""

    def reset(self, **keywords: Any) -> Any:
        result = self.env.reset(**keywords)
        self._observations = [_copy_value(result[0])]
        self._actions: list[Any] = []
        self._rewards: list[float] = []
        return result

    def step(self, action: Any) -> Any:
        self._actions.append(_copy_value(action))
        result = self.env.step(action)
        self._observations.append(_copy_value(result[0]))
        self._rewards.append(convert_reward(result[1]))
        return result

    def get_episode(self) -> Episode:
        """Return the recorded steps."""
        observations = _stack_values(self.observation_space, self._observations)
        return Episode(observations, np.array(self._actions), np.array(self._rewards))


def _copy_value(value: Any) -> Any:
    """Copy an observation or action, whose buffer the environment may overwrite."""
    return value.copy() if type(value) is np.ndarray else deepcopy(value)


def _stack_values(space: gymnasium.Space, values: Sequence[Any]) -> Any:
    if isinstance(space, gymnasium.spaces.Dict | gymnasium.spaces.Tuple):
        batch: Any = create_empty_array(space, len(values))
        return concatenate(space, values, batch)
    return np.array(values)
