"""Checks that the saved runs of a method are the runs that the current call would produce.

Code cannot be compared, so its effects are. The first generations of a seeded run are replayed,
which detects a changed operator or algorithm. The saved models are scored again, which detects a
change that affects only good solutions, such as the reward for reaching a goal.
"""

import hashlib
import shutil
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from deap_nets.algorithms.base import Algorithm
from deap_nets.comparison.directory import StudyDirectory
from deap_nets.comparison.methods import OUTCOME_NEUTRAL_OPTIONS, Method
from deap_nets.data.dataset import Dataset
from deap_nets.errors import InputError

REPLAY_GENERATIONS = 2
# Another processor or thread count may round a float32 score differently.
RELATIVE_TOLERANCE = 1e-5
_MAX_DESCRIPTION_LENGTH = 60
# The descriptions of code and of long values start with this character.
_OPAQUE_PREFIX = "#"
_CODE = f"{_OPAQUE_PREFIX}code"

Scores = Mapping[str, float | str]


def register_method(directory: StudyDirectory, method: Method, data: Any, verify: bool) -> None:
    """Check a method's saved runs, if there are any, and record what the method does now.

    Args:
        directory: The study's directory.
        method: The method of the current call.
        data: The problem of the current call.
        verify: Whether to compare scores. Options are always compared.

    Raises:
        InputError: If the saved runs were made with other options, data or code.
    """
    options = _describe_options(method)
    run_paths = directory.find_runs(method.name)
    record = directory.read_record(method.name) if run_paths else {"of": options}

    def build_error(reason: str) -> InputError:
        return InputError(
            f"The saved runs of {method.name!r} cannot be reused: {reason}. To start anew, rename "
            f"the method, pass another `out`, or delete {directory.get_method_path(method.name)}."
        )

    if changes := _find_changed_options(record, options):
        raise build_error("; ".join(changes))
    with warnings.catch_warnings(action="ignore"):  # the real runs issue the same warnings
        try:
            difference = _rescore_saved_models(method, data, run_paths) if verify else None
        except InputError as error:
            raise build_error(str(error).rstrip(".")) from None
        history = _replay(method, data)
        if verify and (difference := difference or _find_difference(record.get("replay"), history)):
            if _find_difference(history, _replay(method, data)):
                raise build_error(
                    "two runs with one seed differ, so the saved runs cannot be verified. Make "
                    "your code depend only on the seed, or pass verify=False to reuse them"
                )
            raise build_error(
                f"{difference}, so the model, the data, your code or something that it reads has "
                "changed. Pass verify=False only if you know that nothing has"
            )
    directory.write_record(method.name, {"of": options, "replay": history})


def _replay(method: Method, data: Any) -> dict[str, str]:
    """Return the logged scores of a short run with seed 0, as text because JSON has no NaN."""
    logbook = method.shorten(REPLAY_GENERATIONS).run(data, 0, None, progress=False).logbook
    return {
        f"{column} in generation {row['generation']}": str(value)
        for row in logbook
        for column, value in row.items()
        if column.startswith(("train_", "validation_", "mean_", "diversity"))
    }


def _rescore_saved_models(method: Method, data: Any, run_paths: list[Path]) -> str | None:
    """Describe the first saved score that the saved model no longer gets, if there is one."""
    method = replace(method, callback=None)
    for path in run_paths:
        if (saved := method.load_finished_run(path)) is None:
            continue  # `resume` checks an unfinished run when it continues
        with TemporaryDirectory() as temporary_directory:
            copy_path = shutil.copytree(path, Path(temporary_directory, path.name))
            try:  # with its budget exhausted, a resumed run only scores its model
                metrics = method.resume(data, copy_path, time_limit=1e-9, progress=False).metrics
            except InputError as error:
                raise InputError(str(error).replace(str(copy_path), str(path))) from None
        scores = {key: metrics[key] for key in metrics if key.startswith(("validation_", "test_"))}
        if difference := _find_difference(saved.metrics, scores):
            return f"in {path.name}, {difference}"
        if isinstance(data, Dataset):
            break  # `resume` has compared the whole data set by its hash
    return None


def _find_difference(saved: Scores | None, current: Scores) -> str | None:
    for key in current:
        if saved and key in saved:
            old, new = float(saved[key]), float(current[key])
            if not np.isclose(old, new, rtol=RELATIVE_TOLERANCE, atol=0, equal_nan=True):
                return f"{key} was {old:.7g} and is {new:.7g}"
    return None


def _describe_options(method: Method) -> dict[str, str]:
    """Return a text for the model and for each option that affects a run's outcome."""
    options = {"model": method.model, **method.options}
    options |= {"callback": method.callback} if method.callback else {}
    # These parameters may take effect only after the generations that are replayed.
    for name, value in list(options.items()):
        if isinstance(value, Algorithm | partial):
            parameters = value.keywords if isinstance(value, partial) else vars(value)
            options |= {f"{name}.{key}": parameters[key] for key in parameters if key[0] != "_"}
    descriptions = {
        name: _describe_value(value)
        for name, value in options.items()
        if name not in OUTCOME_NEUTRAL_OPTIONS
    }
    if (weights_path := Path(options.get("weights", "")).expanduser()).is_file():
        descriptions["weights"] = _compute_hash(weights_path.read_bytes())
    return descriptions


def _describe_value(value: Any) -> str:
    if not _is_literal(value):
        return _CODE
    text = repr(dict(sorted(value.items(), key=str)) if isinstance(value, dict) else value)
    return text if len(text) <= _MAX_DESCRIPTION_LENGTH else _compute_hash(text.encode())


def _is_literal(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_literal, value.items() if isinstance(value, dict) else value))
    return isinstance(value, bool | int | float | str | None)


def _compute_hash(content: bytes) -> str:
    return _OPAQUE_PREFIX + hashlib.sha256(content).hexdigest()[:16]


def _find_changed_options(record: Mapping[str, Any], current: Mapping[str, str]) -> list[str]:
    changes = []
    for name in sorted({*record["of"], *current}):
        old, new = record["of"].get(name, "unset"), current.get(name, "unset")
        is_opaque = [text.startswith(_OPAQUE_PREFIX) for text in (old, new)]
        # A record of version 0.3.0 has no replay, and hashes that cannot be computed again.
        is_incomparable = name == "data" or "." in name or (all(is_opaque) and name != "weights")
        if old != new and ("replay" in record or not is_incomparable):
            changes.append(
                f"{name} has changed" if any(is_opaque) else f"{name} was {old} and is {new}"
            )
    return changes
