"""Creation, reuse and closing of environment instances within one process."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.wrappers import TimeLimit

from deap_nets.errors import InputError
from deap_nets.problems.control.checks import API_ADVICE, check_environment, list_wrappers
from deap_nets.system.randomness import preserve_generators
from deap_nets.system.signatures import get_signature

# The limit for an environment without one, since an endless episode would hang the run.
DEFAULT_MAX_EPISODE_STEPS = 10_000


class EnvironmentPool:
    """Creates instances of one environment, and keeps unused ones for later episodes.

    Args:
        source: A Gymnasium id, or a factory that returns a new environment.
        keywords: Keyword arguments for `gymnasium.make` or for the factory.
        max_episode_steps: A limit that replaces the environment's own, or None.

    Attributes:
        reuses_instances: Whether an instance may run more than one episode. It is False until
            `probe_environment` has shown that this is safe.
    """

    def __init__(
        self,
        source: str | Callable[..., gymnasium.Env],
        keywords: Mapping[str, Any],
        max_episode_steps: int | None,
    ) -> None:
        self.name = get_source_name(source)
        self.keywords, self.max_episode_steps = dict(keywords), max_episode_steps
        self.reuses_instances = False
        self._source = resolve_spec(source) if isinstance(source, str) else source
        self._idle: list[gymnasium.Env] = []
        if callable(source) and not accepts_keywords(source, keywords, is_complete=True):
            raise InputError(
                f"The factory cannot be called with the keywords {list(keywords)} alone. If it "
                "takes the number of rows of a vector environment, pass vectorized=True."
            )
        with preserve_generators(), self.create_instance() as env:
            check_environment(env)
            self.observation_space, self.action_space = env.observation_space, env.action_space

    def create_instance(self, render_mode: str | None = None) -> gymnasium.Env:
        """Return a new instance with a time limit. The caller closes it."""
        factory: Any = getattr(self._source, "entry_point", self._source)
        is_rendered = render_mode and accepts_keywords(factory, ["render_mode"])
        rendering = {"render_mode": render_mode} if is_rendered else {}
        keywords: dict[str, Any] = self.keywords | rendering
        if isinstance(self._source, EnvSpec):
            keywords = {"disable_env_checker": True} | keywords
            try:
                env = gymnasium.make(self._source, self.max_episode_steps, **keywords)
            except (gymnasium.error.Error, TypeError) as error:
                is_vector = "num_envs" in keywords or not self._source.entry_point
                advice = " For a vector environment, pass vectorized=True." * is_vector
                raise InputError(f"Cannot make {self.name}: {error}{advice}") from error
        elif not isinstance(env := self._source(**keywords), gymnasium.Env):
            raise InputError(f"The factory returned {env!r:.60}, not a gymnasium.Env. {API_ADVICE}")
        if render_mode and env.render_mode is None:  # the factory has no such parameter
            env.unwrapped.render_mode = render_mode
        return _limit_episode_length(env, self.max_episode_steps)

    @contextmanager
    def acquire_instances(self, count: int) -> Iterator[list[gymnasium.Env]]:
        """Yield `count` instances for exclusive use. They are closed if the block raises."""
        with ExitStack() as exit_stack:
            envs = [
                exit_stack.enter_context(self._idle.pop() if self._idle else self.create_instance())
                for _ in range(count)
            ]
            yield envs
            if self.reuses_instances:
                self._idle += envs
                exit_stack.pop_all()

    def close(self) -> None:
        """Close the unused instances. The pool stays usable."""
        with ExitStack() as exit_stack:  # closes the others even if one `close` raises
            while self._idle:
                exit_stack.callback(self._idle.pop().close)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle": []}


def get_source_name(source: str | Callable[..., Any]) -> str:
    """Return the name of an id or a factory, for messages."""
    name = source if isinstance(source, str) else getattr(source, "__name__", "")
    return name if name and name != "<lambda>" else "the environment"


def accepts_keywords(
    factory: Callable[..., Any], names: Iterable[str], is_complete: bool = False
) -> bool:
    """Return whether a factory takes the keywords. With `is_complete`, it may require no more."""
    signature = get_signature(factory)
    try:
        (signature.bind if is_complete else signature.bind_partial)(**dict.fromkeys(names))
    except TypeError:
        return False
    return True


def resolve_spec(environment_id: str) -> EnvSpec:
    """Return an id's spec with its entry point loaded, so that workers need no registry entry."""
    module, _, name = environment_id.rpartition(":")
    try:
        if module:
            if str(Path.cwd()) not in sys.path:
                sys.path.append(str(Path.cwd()))
            import_module(module)
        # As in `gymnasium.make`, an id without a version means the latest version.
        versions = [s for s in gymnasium.registry.values() if s.id.rpartition("-v")[0] == name]
        spec = max(versions, key=lambda s: s.version or 0) if versions else gymnasium.spec(name)
        entry_point: Any = spec.entry_point
        if isinstance(entry_point, str):
            entry_point = load_env_creator(entry_point)
        # Episodes always start with `reset`, so the wrapper that enforces this only costs time.
        return replace(spec, entry_point=entry_point, order_enforce=False)
    except (gymnasium.error.Error, ImportError) as error:
        raise InputError(f"Cannot make {name}: {error}") from error


def _limit_episode_length(env: gymnasium.Env, max_episode_steps: int | None) -> gymnasium.Env:
    """Apply `max_episode_steps` in place of any `TimeLimit` that the environment already has."""
    time_limits = [wrapper for wrapper in list_wrappers(env) if isinstance(wrapper, TimeLimit)]
    if max_episode_steps is None:
        return env if time_limits else TimeLimit(env, DEFAULT_MAX_EPISODE_STEPS)
    if time_limits == [env] and time_limits[0]._max_episode_steps == max_episode_steps:
        return env
    for time_limit in time_limits:
        time_limit._max_episode_steps = sys.maxsize  # `TimeLimit` has no public setter
    return TimeLimit(env, max_episode_steps)
