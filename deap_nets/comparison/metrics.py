"""The metric that a study compares, and whether higher values of it are better."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from deap_nets.comparison.methods import Method
from deap_nets.errors import InputError, build_unknown_name_error
from deap_nets.problems import objectives
from deap_nets.runs.result import Result

COST_METRICS = ("generations", "evaluations", "seconds")


def choose_metric(results: Sequence[Result], name: str | None) -> str:
    """Return the key of `Result.metrics` that `name` stands for.

    Without a prefix, `name` refers to test data if there is any, or else to validation data.
    None stands for the accuracy if there is one, or else for the first objective.
    """
    shared = [key for key in results[0].metrics if all(key in run.metrics for run in results)]
    prefix = "test_" if any(key.startswith("test_") for key in shared) else "validation_"
    held_out = [key for key in shared if key.startswith(prefix)]
    candidates = [name, f"{prefix}{name}"] if name else [f"{prefix}accuracy", *held_out]
    if metric := next((key for key in candidates if key in shared), None):
        return metric
    if name:
        raise build_unknown_name_error("metric", name, shared)
    raise InputError("These methods report no score in common. Give them the same objectives.")


def is_maximized(metric: str, data: Any, methods: Iterable[Method]) -> bool:
    """Return whether higher values of `metric` are better, or raise `InputError` if unknown."""
    name = re.sub(r"^(train|validation|test)_", "", metric)
    if name == metric and name in (*COST_METRICS, "environment_steps"):
        return False
    custom = [
        objective
        for method in methods
        for objective in method.options.get("objectives", ())
        if not isinstance(objective, str)
    ]
    known = [
        *getattr(data, "scores", ()),  # those of a black box
        *(objectives.resolve_objectives(custom) if custom else ()),
        *objectives.BUILT_IN.values(),
    ]
    for objective in known:
        if objective.name == name:
            return objective.maximize
    if re.fullmatch(r"return|r2(_\d+)?", name):
        return True
    raise InputError(
        f"Methods cannot be ranked by metric={metric!r}, which is neither an objective nor a cost."
    )
