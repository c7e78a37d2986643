"""Calls reward functions with the keywords that TRL's trainers pass."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np

from deap_nets.errors import InputError
from deap_nets.genomes.individual import Array
from deap_nets.problems.text.prompts import Row
from deap_nets.system.signatures import get_signature

RewardFunction = Callable[..., Any]


class Completion(NamedTuple):
    """What a model generated for a row. `token_ids` ends with the stop token, if there was one."""

    row: Row
    prompt_ids: list[int]
    token_ids: list[int]
    text: str


def compute_rewards(
    functions: Sequence[RewardFunction], completions: Sequence[Completion], trainer_state: Any
) -> tuple[Array, list[Exception]]:
    """Return each completion's sum of rewards, and the exceptions that the functions raised.

    As in TRL, None or NaN leaves a function out of a completion's sum. The sum is NaN if no
    function gave a reward, or if one raised an exception for that completion.
    """
    errors: list[Exception] = []
    rewards = np.array([_call_isolated(f, completions, trainer_state, errors) for f in functions])
    has_failed = np.isnan(rewards).all(axis=0) | np.isinf(rewards).any(axis=0)
    sums = np.nan_to_num(rewards, posinf=0, neginf=0).sum(axis=0)
    return np.where(has_failed, np.nan, sums), errors


def _call_isolated(
    function: RewardFunction,
    completions: Sequence[Completion],
    trainer_state: Any,
    errors: list[Exception],
) -> list[float]:
    """Return the rewards. After an exception, call again for each half; a failure gets -inf."""
    keywords = _select_keywords(function, _build_keywords(completions, trainer_state))
    try:
        answer = function(**keywords)
        if inspect.iscoroutine(answer):
            with ThreadPoolExecutor(1) as pool:  # a notebook's thread already has an event loop
                answer = pool.submit(asyncio.run, answer).result()
    except Exception as error:  # the user's code may fail in any way
        errors.append(error)
        if len(completions) == 1:
            return [-np.inf]
        halves = completions[: len(completions) // 2], completions[len(completions) // 2 :]
        return [r for half in halves for r in _call_isolated(function, half, trainer_state, errors)]
    try:
        pairs = zip(answer, completions, strict=True)
        return [np.nan if reward is None else float(reward) for reward, _ in pairs]
    except (TypeError, ValueError) as error:
        raise InputError(
            f"reward_function must return a number or None for each of the {len(completions)} "
            f"completions, and returned {answer!r:.80}."
        ) from error


def _build_keywords(completions: Sequence[Completion], trainer_state: Any) -> dict[str, Any]:
    rows = [each.row for each in completions]
    names = {name for row in rows for name in row} - {"prompt", "completion"}
    return {name: [row.get(name) for row in rows] for name in names} | {
        "prompts": [deepcopy(row["prompt"]) for row in rows],
        "completions": list(map(_format_completion, completions)),
        "completion_ids": [list(each.token_ids) for each in completions],
        "trainer_state": trainer_state,
        "log_extra": _discard_log,
        "log_metric": _discard_log,
    }


def _format_completion(completion: Completion) -> str | list[dict[str, str]]:
    if isinstance(completion.row["prompt"], str):
        return completion.text
    return [{"role": "assistant", "content": completion.text}]


def _select_keywords(function: RewardFunction, keywords: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords that the function declares, or all of them if it has `**kwargs`."""
    parameters = get_signature(function).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return keywords
    return {name: value for name, value in keywords.items() if name in parameters}


def _discard_log(*args: Any, **kwargs: Any) -> None:
    """Stand in for TRL's logging callbacks."""
