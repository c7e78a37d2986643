"""From the options that a user gives to the `Config` of a run, and to its algorithm.

An option comes from the first of these that sets it: the user, the preset, the table in
`defaults.py`, the algorithm.
"""

import secrets
from collections.abc import Mapping, Sequence
from copy import copy
from functools import cache
from typing import Any, TypedDict

from deap_nets.algorithms import ALGORITHMS
from deap_nets.algorithms.base import OPERATOR_OPTIONS, Algorithm
from deap_nets.config import Config
from deap_nets.errors import InputError, build_unknown_name_error, warn_unused_option
from deap_nets.models.backbones import LOCALLY_PRETRAINED
from deap_nets.options import ModelOptions, Options, validate_options
from deap_nets.presets import PRESETS
from deap_nets.problems.base import Problem
from deap_nets.runs.defaults import choose_default_algorithm, get_default_options
from deap_nets.toolbox.choices import warn_unused_operator_options

Settings = dict[str, Any]
OPERATORS = ("parents", "crossover", "mutation", "survival")
# The options whose value may be the user's code, which a run directory cannot store.
CODE_OPTIONS = ("objectives", "algorithm", "toolbox", *OPERATORS)
BUDGETS = ("generations", "evaluations", "time_limit")
# Only the textbook GA reads these, so passing one selects it in place of a default algorithm.
_TEXTBOOK_OPTIONS = {*OPERATOR_OPTIONS, "crossover_probability", "survival", "elites"} - {
    "mutation_size"
}
# Setting one option of a group removes the defaults of the others.
_ALTERNATIVES = [BUDGETS, ("steps", "passes"), ("meet_every", "local_epochs")]
# Options that have an effect only where another option has a certain value.
_REQUIREMENTS = {"elites": ("survival", "generational"), "migrants": ("meet", "ring")}


def validate_run_options(given: Mapping[str, Any]) -> Settings:
    """Return the options of `evolve` as plain values, or raise `InputError` for a wrong one."""
    algorithm = given.get("algorithm")
    if isinstance(algorithm, type) and issubclass(algorithm, Algorithm):
        algorithm = algorithm()
    if not isinstance(algorithm, Algorithm | None) and str(algorithm) not in ALGORITHMS:
        choices = build_unknown_name_error("algorithm", algorithm, ALGORITHMS)
        raise InputError(f"Cannot use algorithm={algorithm!r}. {choices}")
    custom = tuple(algorithm.get_option_types()) if isinstance(algorithm, Algorithm) else ()
    options = dict(validate_options(get_options_type(custom), {**given, "algorithm": algorithm}))
    if "preset" in options and options["preset"] not in PRESETS:
        raise build_unknown_name_error("preset", options["preset"], PRESETS)
    if "workers" in options and "scheduler" in options:
        raise InputError("Give workers for a local cluster, or scheduler to join one; not both.")
    if options.get("seed", 0) is None:
        options["seed"] = secrets.randbits(32)
    return options


def resolve_problem_config(
    given: Settings, is_named_model: bool, front_objectives: Sequence[str]
) -> Config:
    """Return the configuration that builds the problem, on which the remaining defaults depend.

    Args:
        given: Validated options.
        is_named_model: Whether a preset's backbone applies.
        front_objectives: What `nsga2` optimises by default, before a size is added to a single one.
    """
    preset = dict(PRESETS.get(given.get("preset", ""), {}))
    if not is_named_model:
        preset.pop("backbone", None)
    # All default algorithms agree on the options that a problem reads.
    algorithm = _find_requested_algorithm(given) or ALGORITHMS["ga"]()
    settings = _merge_options(algorithm, {}, preset, given)
    if settings.get("backbone") in (None, "none"):
        settings.pop("backbone", None)
    is_pruning = settings.get("encoding") == "mask"
    if "weights" in settings or settings.get("last_block") or is_pruning:
        settings.setdefault("init", "model")
    # Bounds, masks and the user's operators all refer to real weights.
    has_own_operator = any(callable(settings.get(name)) for name in OPERATORS)
    if (settings.get("bounds") or is_pruning or has_own_operator) and "conditioning" not in given:
        settings["conditioning"] = False
    if isinstance(algorithm, ALGORITHMS["nsga2"]):
        size = ["nonzeros" if is_pruning else "sum-of-squares"] * (len(front_objectives) == 1)
        settings.setdefault("objectives", [*front_objectives, *size])
    return Config.from_options(settings)


def resolve_run_config(given: Settings, problem_config: Config, problem: Problem) -> Config:
    """Return the complete configuration. Its option "algorithm" is an instance."""
    # A simulator with several scores has no order among them, so it always gets a front.
    needs_front = len(problem.objectives) > 1 and not problem.is_stationary
    fallback = "map-elites" if problem.measures else "nsga2" if needs_front else None
    requested = _find_requested_algorithm(given, fallback)
    algorithm: Algorithm = requested or ALGORITHMS[choose_default_algorithm(problem)]()
    defaults = get_default_options(
        problem, get_display_name(algorithm), problem_config, given.get("population")
    )
    if isinstance(given.get("algorithm"), Algorithm):  # the user's instance has its fields set
        defaults = {k: v for k, v in defaults.items() if k not in algorithm.get_option_types()}
    preset = PRESETS.get(given.get("preset", ""), {})
    settings = _merge_options(algorithm, defaults, preset, given)
    settings.pop("backbone", None)
    built = problem_config.options
    settled = {"backbone", "init", "objectives", *["conditioning"] * problem.is_stationary}
    settings |= {name: built[name] for name in settled & built.keys()}
    if problem.uses_processes and "processes" in given:
        settings["processes"] = given["processes"]
    config = Config.from_options(dict(sorted((settings | {"algorithm": algorithm}).items())))
    _warn_unused_options(given, config)
    return config


def create_algorithm(config: Config) -> Algorithm:
    """Return a copy of the configured algorithm, with its options set."""
    algorithm, options = copy(config.options["algorithm"]), config.options
    vars(algorithm).update(
        {name: options[name] for name in algorithm.get_option_types().keys() & options}
    )
    return algorithm


def override_options(settings: Settings, overrides: Mapping[str, Any]) -> None:
    """Update `settings`, and remove the options to which an override is an alternative."""
    for group in _ALTERNATIVES:
        if not overrides.keys().isdisjoint(group):
            for name in group:
                settings.pop(name, None)
    settings.update(overrides)


def get_display_name(value: Any) -> str:
    """Return what a summary calls an algorithm, a function or a module."""
    if is_built_in_algorithm(value):
        return value.name
    value = getattr(value, "func", value)
    return getattr(value, "__name__", type(value).__name__)


def is_built_in_algorithm(value: Any) -> bool:
    """Tell whether a name is enough to create this algorithm again."""
    return type(value) in ALGORITHMS.values()


@cache
def get_options_type(custom_names: tuple[str, ...] = ()) -> Any:
    """Return a `TypedDict` of the shared options, every algorithm's, and `custom_names`."""
    types = dict.fromkeys(custom_names, Any)
    for algorithm_class in reversed(ALGORITHMS.values()):
        types |= algorithm_class.get_option_types()
    return TypedDict("AllOptions", types | Options.__annotations__, total=False)  # type: ignore[operator]


def _find_requested_algorithm(given: Settings, fallback: str | None = None) -> Algorithm | None:
    """Return the algorithm that the options name or imply, or None if it is left to the problem."""
    preset = PRESETS.get(given.get("preset", ""), {})
    requested = given.get("algorithm") or preset.get("algorithm") or fallback
    if requested in (None, "ga") and not _TEXTBOOK_OPTIONS.isdisjoint(given):
        requested = "steady-state"
    return ALGORITHMS[requested]() if isinstance(requested, str) else requested


def _merge_options(
    algorithm: Algorithm, defaults: Settings, preset: Mapping[str, Any], given: Settings
) -> Settings:
    """Return the options that the algorithm uses, each from its first source."""
    chosen = {**preset, **given}
    used = _get_used_options(algorithm) - _get_unused_backbone_options(chosen.get("backbone"))
    fields = {name: getattr(algorithm, name) for name in algorithm.get_option_types()}
    settings = {
        "seed": 0,
        **algorithm.defaults,
        **{k: v for k, v in fields.items() if v is not None},
    }
    if settings.keys().isdisjoint(BUDGETS):
        settings |= Algorithm.defaults
    for source in (algorithm.get_conditional_defaults(chosen), defaults, preset, given):
        override_options(settings, {name: source[name] for name in source.keys() & used})
    return settings


def _get_used_options(algorithm: Algorithm) -> set[str]:
    unused = algorithm.unused_options | (set() if algorithm.uses_processes else {"processes"})
    return (Options.__annotations__.keys() - unused) | algorithm.get_option_types().keys()


def _get_unused_backbone_options(backbone: Any) -> set[str]:
    is_from_hub = isinstance(backbone, str) and backbone not in (*LOCALLY_PRETRAINED, "none")
    unused = set() if is_from_hub else {"input_size"}
    if backbone not in LOCALLY_PRETRAINED:
        unused |= {"pretrain_epochs", "augmentation", "last_block"}
    return unused


def _warn_unused_options(given: Settings, config: Config) -> None:
    algorithm, settings = config.options["algorithm"], config.options
    for name in sorted(given.keys() - settings.keys() - {"backbone"}):
        is_model_option = name in ModelOptions.__annotations__
        warn_unused_option(
            name, "this backbone" if is_model_option else get_display_name(algorithm)
        )
    used = given.keys() & settings.keys()
    if "crossover" not in algorithm.unused_options:
        own_options = {"mutation_size"} & algorithm.get_option_types().keys()
        warn_unused_operator_options(used - own_options, config)
    for name, (other, value) in _REQUIREMENTS.items():
        if name in used and settings.get(other) != value:
            warn_unused_option(name, f"{other}={settings.get(other)!r}")
