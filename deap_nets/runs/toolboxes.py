"""The configuration of a run that is given a toolbox in place of a model and data."""

from typing import Any

from deap import base

from deap_nets.algorithms.base import OPERATOR_OPTIONS
from deap_nets.config import Config
from deap_nets.errors import InputError
from deap_nets.options import ModelOptions, ToolboxOptions
from deap_nets.runs.settings import OPERATORS, Settings, get_display_name, resolve_run_config
from deap_nets.runs.setups.base import Setup

# The entries of a toolbox that only the algorithms with operators call.
OPERATOR_ENTRIES = ("mate", "mutate", "select")
_MAKE_TOOLBOX_OPTIONS = {*ToolboxOptions.__annotations__, *ModelOptions.__annotations__} - {
    "batch_size",
    "parents",
}


def get_toolbox_setup(toolbox: base.Toolbox) -> Setup:
    """Return the setup that `make_toolbox` built."""
    if not hasattr(toolbox, "setup"):
        raise InputError("Start from dn.make_toolbox(model, data), and register your own entries.")
    return toolbox.setup


def resolve_toolbox_config(toolbox: base.Toolbox, data: Any, given: Settings) -> Config:
    """Return the run's configuration. The options of `make_toolbox` are its defaults."""
    setup = get_toolbox_setup(toolbox)
    problem, toolbox_options = setup.problem, setup.config.options
    default = "nsga2" if problem.objectives[1:] else "steady-state"
    requested = given.get("algorithm") or ("map-elites" if problem.measures else default)
    own_options = {"mutation_size"} if requested in ("ga", "es", "ars", "cma") else set()
    conflicts = sorted(given.keys() & _MAKE_TOOLBOX_OPTIONS - own_options)
    if conflicts := ["data"] * (data is not None) + conflicts:
        raise InputError(
            f"{conflicts[0]} cannot be passed to evolve() with a toolbox. "
            "Pass it to make_toolbox()."
        )
    options = dict(
        resolve_run_config({**given, "algorithm": requested}, setup.config, problem).options
    )
    _require_operators_used(toolbox, options["algorithm"])
    # As in DEAP's loop, parents are drawn uniformly and the toolbox's `select` is survival.
    if "parents" not in given:
        options.pop("parents", None)
    if "survival" not in given and requested != "generational":
        options.pop("survival", None)
    inherited = toolbox_options.keys() - given.keys() - {*OPERATORS, "mutation_size"}
    options |= {"conditioning": False, **{name: toolbox_options[name] for name in inherited}}
    return Config.from_options(options | {"objectives": list(problem.objectives), "toolbox": True})


def _require_operators_used(toolbox: base.Toolbox, algorithm: Any) -> None:
    if not algorithm.unused_options >= OPERATOR_OPTIONS:
        return
    original = toolbox.original_operators
    chosen = [name for name in OPERATOR_ENTRIES if getattr(toolbox, name) is not original[name]]
    if chosen := chosen or sorted(toolbox.setup.config.options.keys() & OPERATORS):
        raise InputError(
            f"algorithm={get_display_name(algorithm)!r} has no operators, so it would never call "
            f"the toolbox's {chosen[0]}. Use steady-state, generational, islands, memetic or nsga2."
        )
