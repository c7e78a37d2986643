"""Prompts as rows with a column "prompt", and their split into training, validation and test."""

import json
import random
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from deap_nets.errors import InputError

Row = Mapping[str, Any]
# Each held-out split gets this share of the distinct prompts, up to its maximum count.
HELD_OUT_SHARE, MAX_VALIDATION_PROMPTS, MAX_TEST_PROMPTS = 0.15, 32, 64


class PromptSplits(NamedTuple):
    """The rows of each split."""

    train: list[Row]
    validation: list[Row]
    test: list[Row]


def read_rows(prompts: Any, parameter: str) -> list[Row]:
    """Return a row for each prompt.

    Args:
        prompts: Strings, conversations or rows; a mapping of columns; or a data frame.
        parameter: The name of the argument, for error messages.

    Raises:
        InputError: There is no prompt, or one is neither a string nor a list of messages.
    """
    if hasattr(prompts, "columns") and hasattr(prompts, "to_dict"):
        prompts = prompts.to_dict("records")
    elif isinstance(prompts, Mapping):
        if "prompt" not in prompts or len({len(column) for column in prompts.values()}) > 1:
            raise InputError(
                f"{parameter} needs columns of one length, including 'prompt'. It has the keys "
                f"{list(prompts)}. Of a data set with several splits, pass one split."
            )
        cells = zip(*prompts.values(), strict=True)
        prompts = [dict(zip(prompts, row, strict=True)) for row in cells]
    if isinstance(prompts, str) or not isinstance(prompts, Iterable):
        raise InputError(f"{parameter} must be a list or a data set, got {prompts!r:.60}.")
    rows = [each if isinstance(each, Mapping) else {"prompt": each} for each in prompts]
    if not rows:
        raise InputError(f"{parameter} is empty.")
    for index, row in enumerate(rows):
        if "prompt" not in row:
            raise InputError(
                f"{parameter}[{index}] needs the column 'prompt', and has {list(row)}. "
                "A conversation is a list of messages, and so one item of the list of prompts."
            )
        if not (isinstance(row["prompt"], str) or _is_conversation(row["prompt"])):
            raise InputError(
                f"{parameter}[{index}] must be a string or a list of messages with 'role' and "
                f"'content', got {row['prompt']!r:.60}."
            )
    return rows


def split_rows(
    rows: list[Row], validation: list[Row] | None, test: list[Row] | None
) -> PromptSplits:
    """Hold out each split that is not given. Rows with equal prompts stay in one split.

    Raises:
        InputError: No prompt would remain for training.
    """
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(serialize_prompt(row), []).append(row)
    remaining, held_out = list(groups.values()), []
    random.Random(0).shuffle(remaining)
    for given, max_count in ((validation, MAX_VALIDATION_PROMPTS), (test, MAX_TEST_PROMPTS)):
        count = 0 if given else min(max_count, max(1, round(HELD_OUT_SHARE * len(groups))))
        held_out.append(given or [group[0] for group in remaining[:count]])
        remaining = remaining[count:]
    if not remaining:
        raise InputError(
            f"{len(groups)} distinct prompts are too few to hold some out. Pass more prompts, or "
            "pass validation_prompts and test_prompts."
        )
    return PromptSplits([row for group in remaining for row in group], *held_out)


def serialize_prompt(row: Row) -> str:
    """Return a string that is equal for equal prompts."""
    return json.dumps(row["prompt"], sort_keys=True, default=str)


def _is_conversation(prompt: Any) -> bool:
    is_filled_list = isinstance(prompt, list) and bool(prompt)
    return is_filled_list and all(isinstance(each, Mapping) and "role" in each for each in prompt)
