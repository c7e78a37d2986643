"""The scores that a user's function returns, or that a user passes to `Optimizer.tell`."""

from collections.abc import Callable, Sequence
from math import isnan
from typing import Any

import numpy as np

from deap_nets.errors import InputError
from deap_nets.problems.objectives import Objective


def define_outputs(
    function: Callable[..., Any], maximize: bool | Sequence[bool], names: str | Sequence[str]
) -> list[Objective]:
    """Return an objective for each entry of `maximize`, named "score" or "score_1" and so on."""
    directions = np.ravel(maximize)
    if directions.dtype != bool or not directions.size:
        raise InputError(f"maximize is True, False or a tuple of them, got {maximize!r}.")
    numbered = [f"score_{index + 1}" for index in range(len(directions))]
    listed = [names] if isinstance(names, str) else list(names)
    listed = listed or (numbered if len(numbered) > 1 else ["score"])
    if not len(set(listed)) == len(listed) == len(directions):
        raise InputError(f"names needs {len(directions)} different names, got {names!r}.")
    pairs = zip(directions.tolist(), listed, strict=True)
    return [Objective(function, maximize=direction, name=name) for direction, name in pairs]


def describe_outputs(outputs: Sequence[Objective], measure_ranges: Sequence[Any]) -> str:
    """Return the name and the direction of each output, as a run directory stores them."""
    scores = ", ".join(f"{each.name} {'up' if each.maximize else 'down'}" for each in outputs)
    return f"{scores}, measures in {measure_ranges}" if measure_ranges else scores


def parse_outputs(value: Any, output_count: int, measure_count: int) -> list[float] | None:
    """Return the numbers in `scores` or in `(scores, measures)`, or None for wrong counts."""
    if not measure_count or (isinstance(value, float) and isnan(value)):
        return parse_numbers(value, output_count)
    if not (isinstance(value, tuple | list) and len(value) == 2):
        return None
    scores = parse_numbers(value[0], output_count - measure_count)
    measures = parse_numbers(value[1], measure_count)
    return scores + measures if scores and measures else None


def describe_expected_outputs(output_count: int, measure_count: int) -> str:
    """Return what `parse_outputs` accepts, for an error message."""
    scores = f"one number for each entry of maximize, so {output_count - measure_count}"
    if not measure_count:
        return scores
    return f"(score, measures), with {measure_count} measures as in measure_ranges"


def parse_numbers(value: Any, count: int) -> list[float] | None:
    """Return `count` numbers from a number, array, tensor or sequence, or None if it has others.

    A single NaN stands for `count` of them.
    """
    if isinstance(value, float) and isnan(value):
        return [value] * count
    try:
        items = value if isinstance(value, list | tuple) or count > 1 else [value]
        numbers = [float(each.item() if hasattr(each, "item") else each) for each in items]
    except TypeError, ValueError, RuntimeError:
        return None
    return numbers if len(numbers) == count else None
