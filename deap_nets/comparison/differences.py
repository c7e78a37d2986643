"""Finds the settings in which methods differ because of their defaults."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any

from deap_nets.comparison.methods import OUTCOME_NEUTRAL_OPTIONS, Method
from deap_nets.options import BudgetOptions, GenomeOptions

_IGNORED_SETTINGS = {"algorithm", "preset", "seed", "pass_again", *OUTCOME_NEUTRAL_OPTIONS}
# These apply to every algorithm, so it is a difference if only some methods set them.
_UNIVERSAL_SETTINGS = {*GenomeOptions.__annotations__, *BudgetOptions.__annotations__, "backbone"}


def describe_implicit_differences(
    methods: Mapping[str, Method], run_settings: Mapping[str, Mapping[str, Any]]
) -> list[str]:
    """Describe each setting that differs between two methods whose options do not differ in it.

    Args:
        methods: The methods by name, with the options that the user gave.
        run_settings: The complete settings of one run of each method.

    Returns:
        A text for each setting, such as "conditioning is True (ga, es) or False (mine)".
    """
    descriptions = []
    for setting in sorted(set().union(*run_settings.values()) - _IGNORED_SETTINGS):
        values = {
            name: str(settings.get(setting, "unset"))
            for name, settings in run_settings.items()
            if setting in settings or setting in _UNIVERSAL_SETTINGS
        }
        if any(
            values[first] != values[second]
            and methods[first].options.get(setting) == methods[second].options.get(setting)
            for first, second in combinations(values, 2)
        ):
            groups = [
                f"{value} ({', '.join(name for name in values if values[name] == value)})"
                for value in dict.fromkeys(values.values())
            ]
            descriptions.append(f"{setting} is {' or '.join(groups)}")
    return descriptions
