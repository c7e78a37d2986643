"""`Environment`, which `evolve` accepts in place of a data set."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np
from torch import nn

from deap_nets.config import Config
from deap_nets.errors import InputError
from deap_nets.genomes.individual import Array
from deap_nets.problems.control.checks import API_ADVICE
from deap_nets.problems.control.gif_recorder import GifRecorder, prepare_rendering
from deap_nets.problems.control.measures import Episode, MeasureFunction
from deap_nets.problems.control.networks import check_policy_spaces
from deap_nets.problems.control.policy import Policy
from deap_nets.problems.control.pool import EnvironmentPool
from deap_nets.problems.control.problem import EnvironmentProblem
from deap_nets.problems.control.rollouts import evaluate_policy, run_episode
from deap_nets.problems.control.spaces import serialize_space
from deap_nets.problems.control.vector.pool import VectorEnvironmentPool
from deap_nets.problems.control.vector.problem import VectorEnvironmentProblem
from deap_nets.problems.control.vector.rollouts import evaluate_vector_policy
from deap_nets.problems.simulation import Simulator
from deap_nets.system.pickles import set_public_module
from deap_nets.system.randomness import preserve_generators, seed_all


class HasModel(Protocol):
    """An object that holds a trained module, such as a `Result`."""

    @property
    def model(self) -> nn.Module: ...


@set_public_module
class Environment(Simulator):
    """A Gymnasium environment to train a policy on.

    >>> import deap_nets as dn
    >>> cart = Environment("CartPole-v1", max_episode_steps=50, test_seeds=3)
    >>> result = dn.evolve("linear", cart, generations=5)
    >>> cart.play(result, episodes=3)
    array([50., 50., 50.])

    Args:
        env: A Gymnasium id, or a factory that returns a new environment on each call.
        vectorized: Whether to step a whole population in one vector environment. An id then goes
            to `gymnasium.make_vec`, and a factory is called with `num_envs` and returns a
            `VectorEnv` of arrays or tensors. The keyword `num_envs` sets the default population.
        validation_seeds: The number of episodes on which the returned model is selected.
        test_seeds: The number of other episodes on which it is reported.
        max_episode_steps: Replaces the environment's `TimeLimit`. The default is that limit, or
            10,000 if there is none.
        measures: For `map-elites`, a function from a finished `Episode` to its measures.
        measure_ranges: The lowest and highest value of each measure.
        **keywords: Passed to `gymnasium.make` or to the factory.

    Raises:
        InputError: If the environment cannot be created, does not implement the Gymnasium API, or
            has a space that a policy cannot use.
    """

    kind = "Environment"

    def __init__(
        self,
        env: str | Callable[..., Any],
        *,
        vectorized: bool = False,
        validation_seeds: int = Simulator.validation_seeds,
        test_seeds: int = Simulator.test_seeds,
        max_episode_steps: int | None = None,
        measures: Callable[[Episode], Any] | None = None,
        measure_ranges: Sequence[tuple[float, float]] = (),
        **keywords: Any,
    ) -> None:
        super().__init__(
            validation_seeds=validation_seeds, test_seeds=test_seeds, measure_ranges=measure_ranges
        )
        if not (callable(measures) if self.measure_ranges else measures is None):
            raise InputError(
                "measures, a function of an episode, and measure_ranges must be given together, "
                f"got measures={measures!r:.60} and measure_ranges={measure_ranges!r}."
            )
        self.measure_function = (
            MeasureFunction(measures, len(self.measure_ranges)) if measures else None
        )
        if not (isinstance(env, str) or callable(env)):
            raise InputError(
                "env must be an id, or a function that makes a new environment on each call, "
                f"such as lambda: gymnasium.make(...). Got {env!r:.60}. {API_ADVICE}"
            )
        limit = max_episode_steps
        if limit is not None and not (isinstance(limit, int) and limit >= 1):
            raise InputError(f"max_episode_steps must be an integer of at least 1, got {limit!r}.")
        self.env, self.keywords, self.max_episode_steps = env, keywords, max_episode_steps
        self.vectorized = vectorized
        pool_class = VectorEnvironmentPool if vectorized else EnvironmentPool
        self.pool: Any = pool_class(env, keywords, max_episode_steps)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "pool" not in state:  # a pickle of version 0.3.0
            names = ("validation_seeds", "test_seeds", "max_episode_steps")
            arguments = {name: state[name] for name in names} | state["keywords"]
            state = vars(Environment(state["env"], **arguments))
        vars(self).update(state)

    @property
    def name(self) -> str:
        return self.pool.name

    @property
    def source(self) -> dict[str, Any] | None:
        if self.measure_function:
            return None
        names = ("validation_seeds", "test_seeds", "max_episode_steps")
        source = {"source": self.env, **{name: getattr(self, name) for name in names}}
        if self.vectorized:
            source["vectorized"] = True
        try:
            return json.loads(json.dumps(source | self.keywords))
        except TypeError:
            return None

    @classmethod
    def from_source(cls, source: dict[str, Any], trust: bool) -> Environment:
        """Invert `source`. An id that names a module to import requires `trust`."""
        keywords = dict(source)
        environment_id = keywords.pop("source")
        if ":" in environment_id and not trust:
            raise InputError(
                f"Making this run's environment would import and run {environment_id!r}. "
                "If you trust that code, pass --trust (trust=True)."
            )
        return cls(environment_id, **keywords)

    def compute_fingerprint(self) -> str:
        spaces = self.pool.observation_space, self.pool.action_space
        flags = ["vectorized"] if self.vectorized else []
        return json.dumps([*map(serialize_space, spaces), *self.measure_ranges, *flags])

    @property
    def output_names(self) -> list[str]:
        return ["return"]

    def is_trained_model(self, model: nn.Module | str) -> bool:
        return isinstance(model, Policy) or super().is_trained_model(model)

    def create_problem(self, model: nn.Module | str, config: Config) -> EnvironmentProblem:
        problem_class = VectorEnvironmentProblem if self.vectorized else EnvironmentProblem
        return problem_class(model, self, self.pool, self.measure_function, config)

    def play(
        self,
        policy: HasModel | Policy,
        episodes: int = 20,
        *,
        seed: int = 0,
        gif: str | Path | None = None,
    ) -> Array:
        """Run a trained policy.

        Args:
            policy: A `Result`, or its `model`.
            episodes: The number of episodes.
            seed: The seed of the first episode. Each further episode adds 1. A vector
                environment that cannot seed its rows separately gets this seed for all of them.
            gif: A path for a recording of the first episode.

        Returns:
            The return of each episode. A reward of NaN counts as 0.

        Raises:
            InputError: If the policy was built for other spaces or action bounds, or the
                environment cannot be rendered.
        """
        model = getattr(policy, "model", policy)
        if not isinstance(model, Policy):
            raise InputError(
                f"policy must have been trained on an Environment, got a {type(model).__name__}."
            )
        check_policy_spaces(model, self.pool)
        if episodes < 1 or seed < 0:
            raise InputError(f"Expected episodes >= 1 and seed >= 0, got {episodes} and {seed}.")
        seeds = range(seed, seed + episodes)
        path = None if gif is None else Path(gif)
        if path:
            prepare_rendering(path)
        if self.vectorized:
            return evaluate_vector_policy(self.pool, model, seeds, gif=path)[:, 0]
        if path is None:
            return evaluate_policy(self.pool, model, seeds)[:, 0]
        self.close()  # the simulator may allow only one instance
        with preserve_generators():
            seed_all(seed)
            with self.pool.create_instance("rgb_array") as env, GifRecorder(env, path) as recorder:
                first_return = run_episode(cast(Any, recorder), model, seed)
        return np.append(first_return, evaluate_policy(self.pool, model, seeds[1:]))

    def close(self) -> None:
        """Close unused instances. This is only needed after using a toolbox outside `evolve`."""
        self.pool.close()

    def __repr__(self) -> str:
        pool = self.pool
        return f"Environment({self.name}: {pool.observation_space} to {pool.action_space})"
