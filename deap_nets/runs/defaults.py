"""The default algorithm and options for each kind of problem.

An algorithm's own `defaults` suit data sets. The entries here replace them.
"""

from typing import Any

from deap_nets.algorithms import ALGORITHMS
from deap_nets.algorithms.map_elites import MapElites
from deap_nets.config import Config
from deap_nets.problems.base import Problem

# The first of these for which `is_suitable_default` holds, by `Problem.kind`.
DEFAULT_ALGORITHMS = {
    "data set": ("units", "ga"),
    "black box": ("cma", "ga"),
    "environment": ("ars",),
    "vectorized black box": ("cma", "ga"),
    "noisy vectorized black box": ("ars",),
    "vector environment": ("ars",),
    "text": ("es",),
    "external": ("cma", "ga"),
}

ANY_ALGORITHM = "*"
_SIMULATION = {"population": 32, "batch_size": 1, "conditioning": False}
_BATCHED = {**_SIMULATION, "population": 256}
_BATCHED_ARS = {"population": 512, "momentum": 0.5}
_SIMULATED_ISLANDS = {"population": 16, "meet_every": 5, "log_every": 1}
DEFAULT_OPTIONS: dict[tuple[str, str], dict[str, Any]] = {
    ("black box", ANY_ALGORITHM): {**_SIMULATION, "generations": 300},
    ("black box", "islands"): _SIMULATED_ISLANDS,
    ("environment", ANY_ALGORITHM): {**_SIMULATION, "generations": 100},
    ("environment", "islands"): _SIMULATED_ISLANDS,
    ("vectorized black box", ANY_ALGORITHM): {**_BATCHED, "generations": 300},
    ("vectorized black box", "islands"): _SIMULATED_ISLANDS,
    ("noisy vectorized black box", ANY_ALGORITHM): {**_BATCHED, "generations": 100},
    ("noisy vectorized black box", "ars"): _BATCHED_ARS,
    ("noisy vectorized black box", "islands"): _SIMULATED_ISLANDS,
    ("vector environment", ANY_ALGORITHM): {**_BATCHED, "generations": 100},
    ("vector environment", "ars"): _BATCHED_ARS,
    ("vector environment", "islands"): _SIMULATED_ISLANDS,
    ("text", ANY_ALGORITHM): {**_SIMULATION, "generations": 100},
    ("text", "es"): {"mutation_size": 1.0},
    ("external", ANY_ALGORITHM): _SIMULATION,
    ("external", "islands"): _SIMULATED_ISLANDS,
}
# Further options for a run that starts from random weights.
COLD_START_OPTIONS: dict[tuple[str, str], dict[str, Any]] = {
    ("noisy vectorized black box", "ars"): {"mutation_size": 1.0},
    ("environment", "ga"): {"mutation_size": 0.5},
    ("vector environment", "ga"): {"mutation_size": 0.5},
}
# A small budget of calls lowers the default population, so that it allows this many generations.
MIN_GENERATIONS, MIN_POPULATION = 8, 4
# The updates of a smaller population are too noisy for the default momentum.
MIN_MOMENTUM_POPULATION = 256


def choose_default_algorithm(problem: Problem) -> str:
    """Return the name of the algorithm for a run that names neither one nor any operator."""
    names = DEFAULT_ALGORITHMS[problem.kind]
    return next(name for name in names if ALGORITHMS[name].is_suitable_default(problem))


def get_default_options(
    problem: Problem, algorithm_name: str, config: Config, given_population: int | None
) -> dict[str, Any]:
    """Return the options that replace the algorithm's own defaults on this problem."""
    key = problem.kind, algorithm_name
    options = DEFAULT_OPTIONS.get((problem.kind, ANY_ALGORITHM), {}) | DEFAULT_OPTIONS.get(key, {})
    if algorithm_name == "map-elites":  # its emitters determine the population
        options |= {"population": MapElites.population, **MapElites.defaults}
    elif problem.default_population and algorithm_name != "islands":
        options["population"] = problem.default_population
    if not config.is_warm_start:
        options |= COLD_START_OPTIONS.get(key, {})
    if problem.kind.endswith("black box") and config.evaluations:
        affordable = max(MIN_POPULATION, config.evaluations // MIN_GENERATIONS)
        options["population"] = min(options["population"], affordable)
    if (given_population or options.get("population", 0)) < MIN_MOMENTUM_POPULATION:
        options.pop("momentum", None)
    return options
