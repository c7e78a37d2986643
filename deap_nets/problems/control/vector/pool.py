"""Creation, reuse and closing of a vector environment's instances within one process."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

import gymnasium
import torch
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv

from deap_nets.errors import InputError
from deap_nets.problems.control.checks import API_ADVICE
from deap_nets.problems.control.pool import (
    DEFAULT_MAX_EPISODE_STEPS,
    accepts_keywords,
    get_source_name,
    resolve_spec,
)
from deap_nets.problems.control.vector.checks import check_vector_environment, requires_masked_reset
from deap_nets.system.randomness import preserve_generators, seed_all, seed_device
from deap_nets.system.signatures import get_signature

# The most rows of an instance, unless `num_envs` is given.
DEFAULT_MAX_ROWS = 16_384
# The rows of the instance that is checked. Few spaces have an axis of this size.
CHECK_ROWS = 7
# Training, validation and the evaluation of one genome each need an instance of another size.
MAX_UNUSED_INSTANCES = 3


class VectorEnvironmentPool:
    """Creates instances with as many rows as there are episodes, and keeps unused ones.

    Args:
        source: A Gymnasium id, or a factory that is called with the number of rows.
        keywords: Keyword arguments for `gymnasium.make_vec` or for the factory. `num_envs` among
            them sets the population.
        max_episode_steps: The number of steps after which episodes are truncated, or None.

    Attributes:
        max_rows: The most rows of an instance.
        has_fixed_size: Whether the factory always returns `max_rows` rows.
        population: The population that the user's number of rows stands for, or None.
        reuses_instances: Whether an instance may run more than one batch of episodes.
    """

    def __init__(
        self,
        source: str | Callable[..., Any],
        keywords: Mapping[str, Any],
        max_episode_steps: int | None,
    ) -> None:
        self.name, self.keywords = get_source_name(source), dict(keywords)
        num_envs = self.keywords.pop("num_envs", None)
        if num_envs is not None and not (isinstance(num_envs, int) and num_envs >= 2):
            raise InputError(f"num_envs must be an integer of at least 2, got {num_envs!r}.")
        self._source = resolve_spec(source) if isinstance(source, str) else source
        if max_episode_steps and self._accepts_keyword("max_episode_steps"):
            self.keywords["max_episode_steps"] = max_episode_steps
        self.reuses_instances = False
        self._idle: dict[int, VectorEnv] = {}
        # A distribution-based algorithm evaluates its mean in one more row than its population.
        self.max_rows: int = num_envs + 1 if num_envs else DEFAULT_MAX_ROWS
        row_count = min(CHECK_ROWS, self.max_rows)
        with preserve_generators(), closing(self._call_factory(row_count, self.keywords)) as env:
            self.backend = check_vector_environment(env)
            self.resets_finished_rows = requires_masked_reset(env, self.backend)
            self.observation_space = env.single_observation_space
            self.action_space = env.single_action_space
            self.has_fixed_size = env.num_envs != row_count or not self._takes_row_count()
            if self.has_fixed_size:
                self.max_rows, num_envs = env.num_envs, num_envs or max(2, env.num_envs - 1)
            own_limit = getattr(env.spec, "max_episode_steps", None)
        self.population: int | None = num_envs
        self.max_episode_steps: int = max_episode_steps or own_limit or DEFAULT_MAX_EPISODE_STEPS

    def split_episodes(self, episode_count: int) -> list[slice]:
        """Split episodes into batches that each fit into one instance."""
        size = self.max_rows
        return [slice(start, start + size) for start in range(0, episode_count, size)]

    def count_rows(self, episode_count: int) -> int:
        """Return the size of the instance for a batch of episodes. Its further rows are unused."""
        return self.max_rows if self.has_fixed_size else episode_count

    def create_instance(self, episode_count: int = 1, render_mode: str | None = None) -> VectorEnv:
        """Return a new instance for a batch of episodes. The caller closes it."""
        row_count, keywords = self.count_rows(episode_count), self.keywords
        if render_mode and self._accepts_keyword("render_mode"):
            keywords = keywords | {"render_mode": render_mode}
        env = self._call_factory(row_count, keywords)
        if env.num_envs != row_count:
            env.close()
            raise InputError(
                f"The factory was given num_envs={row_count}, and made {env.num_envs}."
            )
        if render_mode and env.render_mode is None:  # the factory has no such parameter
            for instance in (env.unwrapped, *getattr(env.unwrapped, "envs", ())):
                instance.unwrapped.render_mode = render_mode
        return env

    @contextmanager
    def acquire_instance(
        self, episode_count: int, seed: int, render_mode: str | None = None
    ) -> Iterator[VectorEnv]:
        """Yield an instance for exclusive use, with the global generators seeded for the block."""
        row_count = self.count_rows(episode_count)
        if render_mode:
            self.close()  # unused instances do not render, and the simulator may allow only one
        with ExitStack() as exit_stack:
            if (env := self._idle.pop(row_count, None)) is None:
                with self._seed_generators(seed):  # a constructor may use the global generators
                    env = self.create_instance(episode_count, render_mode)
            exit_stack.callback(env.close)
            with self._seed_generators(seed), torch.no_grad():
                yield env
            if self.reuses_instances and not render_mode:
                self._idle[row_count] = env
                exit_stack.pop_all()
        if len(self._idle) > MAX_UNUSED_INSTANCES:
            self._idle.pop(next(iter(self._idle))).close()  # the least recently used

    def close(self) -> None:
        """Close the unused instances. The pool stays usable."""
        with ExitStack() as exit_stack:  # closes the others even if one `close` raises
            while self._idle:
                exit_stack.callback(self._idle.popitem()[1].close)

    @contextmanager
    def _seed_generators(self, seed: int) -> Iterator[None]:
        with preserve_generators(), seed_device(torch.device(self.backend.device), seed):
            seed_all(seed)
            yield

    def _call_factory(self, row_count: int, keywords: Mapping[str, Any]) -> VectorEnv:
        factory = self._source
        if isinstance(factory, EnvSpec):
            try:
                spec = replace(factory, disable_env_checker=True)
                return gymnasium.make_vec(spec, row_count, **keywords)
            except (gymnasium.error.Error, TypeError) as error:
                raise InputError(f"Cannot make {self.name}: {error}") from error
        if "num_envs" in get_signature(factory).parameters:
            env = factory(num_envs=row_count, **keywords)
        else:
            env = factory(row_count, **keywords) if self._takes_row_count() else factory(**keywords)
        if not isinstance(env, VectorEnv):
            raise InputError(
                f"With vectorized=True, the factory must return a gymnasium.vector.VectorEnv, got "
                f"{env!r:.60}. {API_ADVICE}"
            )
        if not isinstance(getattr(env, "num_envs", None), int):
            raise InputError(f"{type(env).__name__} must store its number of rows as num_envs.")
        return env

    def _takes_row_count(self) -> bool:
        """Return whether the factory has a parameter `num_envs`, or another required one."""
        factory = self._source
        if isinstance(factory, EnvSpec) or "num_envs" in get_signature(factory).parameters:
            return True
        return not accepts_keywords(factory, self.keywords, is_complete=True)

    def _accepts_keyword(self, name: str) -> bool:
        factory: Any = self._source
        if isinstance(factory, EnvSpec):
            if name == "max_episode_steps" and not factory.vector_entry_point:
                return True  # `gymnasium.make` takes it
            factory = factory.vector_entry_point or factory.entry_point
            factory = load_env_creator(factory) if isinstance(factory, str) else factory
        return accepts_keywords(factory, [name])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle": {}}
