"""Recording of the first episode of each row of a vector environment."""

from copy import deepcopy
from operator import itemgetter
from typing import Any

from gymnasium.vector import VectorEnv, VectorWrapper

from deap_nets.genomes.individual import Array
from deap_nets.problems.control.backend import Backend, map_leaves, to_numpy
from deap_nets.problems.control.measures import Episode


class VectorEpisodeRecorder(VectorWrapper):
    """Copies each step of the first `episode_count` rows, on the environment's device.

    Attributes:
        infos: The `info` of each step.
    """

    def __init__(self, env: VectorEnv, backend: Backend, episode_count: int) -> None:
        super().__init__(env)
        self.backend, self.episode_count = backend, episode_count
        self._observations: list[Any] = []
        self._actions: list[Any] = []
        self._rewards: list[Any] = []
        self._final_observations: list[Any] = []
        self.infos: list[dict[str, Any]] = []

    def reset(self, **keywords: Any) -> Any:
        result = self.env.reset(**keywords)
        if not self._observations:  # a later call resets only finished rows
            self._observations.append(map_leaves(self._copy_rows, result[0]))
        return result

    def step(self, actions: Any) -> Any:
        self._actions.append(self._copy_rows(actions))
        observations, rewards, _, _, info = result = self.env.step(actions)
        self._observations.append(map_leaves(self._copy_rows, observations))
        self._rewards.append(self._copy_rows(rewards))
        # With autoreset in the same step, `observations` already belongs to the next episode.
        self._final_observations.append(deepcopy(info.get("final_obs")))
        self.infos.append(info)
        return result

    def get_episodes(self, lengths: Array) -> list[Episode]:
        """Return each row's episode, given its number of steps."""
        observations = map_leaves(self._stack_steps, *self._observations)
        actions, rewards = self._stack_steps(*self._actions), self._stack_steps(*self._rewards)
        episodes = []
        for row, length in enumerate(lengths.tolist()):
            row_observations = map_leaves(itemgetter((slice(length + 1), row)), observations)
            if (final_batch := self._final_observations[length - 1]) is not None:
                final = map_leaves(itemgetter(row), final_batch)
                if final is not None:
                    map_leaves(_replace_last_row, row_observations, final)
            episodes.append(Episode(row_observations, actions[:length, row], rewards[:length, row]))
        return episodes

    def _copy_rows(self, values: Any) -> Any:
        return self.backend.copy(values[: self.episode_count])

    def _stack_steps(self, *steps: Any) -> Array:
        return to_numpy(self.backend.xp.stack(steps))


def _replace_last_row(array: Array, row: Any) -> None:
    array[-1] = to_numpy(row)
