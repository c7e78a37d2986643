"""Reloading a run's data as it was read when the run began.

The rules for reading data differ between versions, and a run directory does not record them. It
does record the fitted transform and a fingerprint. This module encodes the source with that
transform under each earlier rule, and accepts the result whose fingerprint matches.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, get_args

import numpy as np

from deap_nets.data import npz
from deap_nets.data.dataset import Dataset
from deap_nets.data.loading import (
    load_arrays,
    load_data,
    load_image_directory,
    validate_data_options,
)
from deap_nets.data.names import normalize_name, repair_mojibake
from deap_nets.data.options import DataOptions, Task
from deap_nets.data.split_plan import build_split_plan
from deap_nets.data.targets import to_targets
from deap_nets.data.transforms import Columns, Standardize
from deap_nets.errors import InputError


def reload_data(data: Dataset | str | Path | None, config: Mapping[str, Any]) -> Dataset | None:
    """Return the data set of a run, or None if the data has changed.

    Args:
        data: The data set that the user has loaded again, its file's new path, or None for the
            path in `config`.
        config: The content of the run's config.json.

    Raises:
        InputError: The source cannot be read.
    """
    fingerprint, load_error = config["data"]["fingerprint"], None
    if isinstance(data, Dataset):
        arguments = data.source or data.in_memory
    else:
        arguments = dict(config["data"]["source"] or {})
        arguments["source"] = str(data or arguments["source"])
        try:
            data = load_data(**arguments)
        except InputError as error:
            data, load_error = None, error
    if data is not None and data.compute_fingerprint() == fingerprint:
        return data
    for load in _iter_legacy_loaders(data, arguments, config):
        with suppress(OSError, ValueError):
            if (legacy := load()).compute_fingerprint() == fingerprint:
                if arguments and isinstance(arguments["source"], str):
                    path = Path(arguments["source"]).expanduser().resolve()
                    legacy.source = {**(config["data"]["source"] or arguments), "source": str(path)}
                return legacy
    if load_error:
        raise InputError(f"The run's data has changed or cannot be read. {load_error}")
    return None


def _iter_legacy_loaders(
    data: Dataset | None, arguments: Mapping[str, Any] | None, config: Mapping[str, Any]
) -> Iterator[Callable[[], Dataset]]:
    """Yield a function for each way in which a released version may have read the source."""
    if arguments is None:
        if data is not None and data.classes is None:
            splits: dict[str, Any] = dict(data.splits)
            yield partial(Dataset, **splits, task="classification")
        elif data is not None and data.classes:
            yield data.with_numeric_targets
            if data.train.y.ndim == 1 and not isinstance(data.classes[0], str):
                yield partial(_use_labels_as_measurements, data)
        return
    source = arguments["source"]
    options = validate_data_options({key: arguments[key] for key in arguments.keys() - {"source"}})
    for task in get_args(Task):
        options = {**options, "task": task}
        if config["transform"]["kind"] == "columns":
            yield partial(_load_format_2_table, source, options, config)
            for target_type in (np.int64, float, str):
                yield partial(_load_format_1_table, source, options, config, target_type)
        elif isinstance(source, str) and Path(source).suffix.lower() in npz.SUFFIXES:
            for shares_target_scale in (False, True):
                yield partial(_load_archive, source, options, config, shares_target_scale)
        elif isinstance(source, str) and Path(source).is_dir():
            yield partial(load_image_directory, Path(source), options, crops=True)
        else:
            yield partial(load_data, source, **options)


def _use_labels_as_measurements(data: Dataset) -> Dataset:
    labels = np.array(data.classes)
    splits: dict[str, Any] = {name: (x, labels[y.numpy()]) for name, (x, y) in data.splits.items()}
    return Dataset(**splits, task="regression")


def _load_archive(
    source: str, options: DataOptions, config: Mapping[str, Any], shares_target_scale: bool
) -> Dataset:
    splits, class_names = npz.read_splits(Path(source).expanduser())
    saved = config["transform"]
    transform = Standardize.model_validate(saved) if saved["kind"] == "standardize" else None
    return load_arrays(
        splits, options, transform, class_names=class_names, shares_target_scale=shares_target_scale
    )


def _restore_columns(config: Mapping[str, Any]) -> Columns:
    columns = Columns.model_validate(config["transform"])
    columns.shape = (columns.count_features(),)
    return columns


def _load_format_2_table(source: Any, options: DataOptions, config: Mapping[str, Any]) -> Dataset:
    from deap_nets.data.table_loading import load_table  # pandas is slow to import

    source, y = source if isinstance(source, tuple | list) else (source, None)
    source = Path(source).expanduser() if isinstance(source, str) else source
    return load_table(source, y, options, _restore_columns(config))


def _load_format_1_table(
    source: Any, options: DataOptions, config: Mapping[str, Any], target_type: type
) -> Dataset:
    """Read a table as 0.2.0 did: any first row is a header, and NA is a label."""
    # pandas is slow to import.
    from deap_nets.data import table_encoding, table_files, table_targets, tables

    columns = _restore_columns(config)
    names = options.get("target", table_targets.DEFAULT_TARGET_NAMES)
    source, y = source if isinstance(source, tuple | list) else (source, None)
    if isinstance(source, str):
        path = Path(source).expanduser()
        file = table_files.TableFile(path, names, repair=False, detects_quoting=False)
        text_names = [*names, *columns.categories, *map(repair_mojibake, columns.categories)]
        table = file.read_table(True, text_names, options.get("decimal"))
    else:
        table = tables.wrap_frame(source)
    if y is None:
        name = next((name for name in names if normalize_name(name) in table.names), names[0])
        codes, labels = table.parse_text(name, missing_markers=[""])
        table.reject_rows(name, codes == tables.MISSING, "is empty")
        saved = {repair_mojibake(str(label)): label for label in config["target"]["classes"] or ()}
        strings = np.array([str(saved.get(label, label)) for label in labels])
        with suppress(OverflowError):
            is_float = target_type is float
            y = table.parse_numbers(name) if is_float else strings.astype(target_type)[codes]
    plan = build_split_plan(to_targets(y, len(table)), options)
    plan.shares_target_scale = True
    x = table_encoding.encode_table(columns, table)
    return plan.build_dataset(plan.copy_splits(x), columns)
