"""A run's settings in config.json: writing them, validating them, and continuing from them."""

from collections.abc import Mapping
from typing import Any

from deap_nets.algorithms import ALGORITHMS
from deap_nets.config import Config
from deap_nets.errors import InputError
from deap_nets.options import HardwareOptions, ResumeOptions, validate_options
from deap_nets.problems import objectives
from deap_nets.runs.settings import (
    BUDGETS,
    OPERATORS,
    Settings,
    get_display_name,
    get_options_type,
    is_built_in_algorithm,
    override_options,
    validate_run_options,
)


def serialize_settings(config: Config) -> Settings:
    """Return the options as JSON. Of the user's code only a name remains, under "pass_again"."""
    stored, algorithm = dict(config.options), config.options["algorithm"]
    code_options = [name for name in OPERATORS if callable(stored.get(name))]
    for name in (*code_options, "algorithm", "backbone"):
        if not isinstance(stored.get(name, ""), str):
            stored[name] = get_display_name(stored[name])
    for name in algorithm.get_option_types().keys() & stored:
        is_scalar = isinstance(stored[name], bool | int | float | str)
        if not (is_scalar or is_built_in_algorithm(algorithm)):
            del stored[name]  # the user's instance has this field again
    if not all(isinstance(each, str) for each in stored.get("objectives", ())):
        stored["objectives"] = [
            each.name if objectives.BUILT_IN.get(each.name) is each else {"custom": each.name}
            for each in objectives.resolve_objectives(stored["objectives"])
        ]
    if stored.pop("toolbox", False):
        code_options.append("toolbox")
    if not is_built_in_algorithm(algorithm):
        code_options.append("algorithm")
    return stored | ({"pass_again": code_options} if code_options else {})


def validate_stored_settings(stored: Mapping[str, Any], needs_budget: bool) -> None:
    """Raise `InputError` if a stored option is wrong, or a required one is missing."""
    code_options = stored.get("pass_again", [])
    has_custom_algorithm = "algorithm" in code_options
    known = get_options_type().__annotations__ if has_custom_algorithm else stored
    skipped = {*code_options, "pass_again"}
    validate_run_options({name: stored[name] for name in (stored.keys() & known) - skipped})
    fields = {} if has_custom_algorithm else ALGORITHMS[stored["algorithm"]].get_option_types()
    if "population" in fields.keys() - stored.keys():
        raise InputError("population is missing.")
    if needs_budget and not any(map(stored.get, BUDGETS)):
        raise InputError("generations, evaluations and time_limit are all missing.")


def restore_config(stored: Mapping[str, Any], changes: Mapping[str, Any], code: Settings) -> Config:
    """Return the configuration of a resumed run.

    Args:
        stored: The settings in config.json.
        changes: New values for the options of `ResumeOptions`.
        code: The options whose values are the user's code, passed again.
    """
    settings = {k: v for k, v in stored.items() if k not in HardwareOptions.__annotations__}
    required = list(settings.pop("pass_again", []))
    has_custom_objective = any(isinstance(each, dict) for each in settings.get("objectives", ()))
    if has_custom_objective and "toolbox" not in required:
        required.append("objectives")
    if missing := [name for name in required if name not in code]:
        raise InputError(
            f"This run used your own {missing[0]}, and a run directory holds no code. "
            f"In Python, pass the same again as {missing[0]}."
        )
    if unexpected := sorted(code.keys() - {*required, "objectives"}):
        raise InputError(f"This run began without your own {unexpected[0]}, so it cannot take one.")
    override_options(settings, validate_options(ResumeOptions, changes))
    code = dict(code)
    if toolbox := code.pop("toolbox", None):
        code.setdefault("objectives", list(toolbox.evaluator.problem.objectives))
    settings = validate_run_options(settings | code) | ({"toolbox": True} if toolbox else {})
    if isinstance(settings["algorithm"], str):
        settings["algorithm"] = ALGORITHMS[settings["algorithm"]]()
    config = Config.from_options(settings)
    current = serialize_settings(config)
    for name in {"objectives", "algorithm"} & code.keys():
        if current.get(name) != stored.get(name):
            raise InputError(
                f"This run's {name}: {stored.get(name, 'the default')}. Pass the same as {name}."
            )
    return config
