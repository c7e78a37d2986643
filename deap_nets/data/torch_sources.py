"""Read a torch Dataset or DataLoader into arrays."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch.utils import data as torch_data

from deap_nets.data.arrays import Array, to_numpy
from deap_nets.errors import InputError
from deap_nets.system.memory import require_memory

TORCH_SOURCES = (torch_data.Dataset, torch_data.DataLoader)
TARGET_KEYS = ("labels", "label", "targets", "target", "y")
_FULL_DATASET_SAMPLERS = (
    torch_data.SequentialSampler,
    torch_data.RandomSampler,
    torch_data.WeightedRandomSampler,
)


def read_torch_source(source: Any) -> tuple[Any, Array]:
    """Return the inputs, which are a tuple or dict if there are several, and the targets."""
    if not isinstance(source, torch_data.DataLoader):
        return _combine_items(_read_items(source), np.stack)
    has_all_rows = type(source.sampler) in _FULL_DATASET_SAMPLERS
    is_subset = isinstance(source.sampler, torch_data.SubsetRandomSampler)
    if source.batch_size is None or not (has_all_rows or is_subset):
        is_batched = source.batch_sampler is not None or source.batch_size is not None
        return _combine_items(
            _collect_within_memory(source, None), np.concatenate if is_batched else np.stack
        )
    # Collating all rows as one batch drops none, keeps their order, and pads them equally.
    rows: Any = source.dataset
    if isinstance(source.sampler, torch_data.SubsetRandomSampler):
        rows = torch_data.Subset(rows, sorted(map(int, source.sampler.indices)))
    items = _read_items(rows)
    try:
        batch = source.collate_fn(items)
    except (RuntimeError, IndexError) as error:
        raise InputError(f"The DataLoader cannot put all its rows in one batch: {error}") from error
    return _combine_items([batch], np.concatenate)


def _read_items(dataset: Any) -> list[Any]:
    if isinstance(dataset, torch_data.IterableDataset):
        return _collect_within_memory(dataset, None)
    return _collect_within_memory(map(dataset.__getitem__, range(len(dataset))), len(dataset))


def _collect_within_memory(items: Iterable[Any], count: int | None) -> list[Any]:
    collected, next_check = [], 1
    for item in items:
        collected.append(item)
        if len(collected) == next_check:
            rows = count or len(collected)
            require_memory(
                rows * _count_elements(item) * 12, f"Reading {rows:,} items", "Use a Subset."
            )
            next_check = 0 if count else 2 * next_check
    return collected


def _count_elements(item: Any) -> int:
    if isinstance(item, Mapping | tuple | list):
        return sum(map(_count_elements, item.values() if isinstance(item, Mapping) else item))
    return to_numpy(item).size


def _combine_items(items: list[Any], join: Any) -> tuple[Any, Array]:
    def combine_nested(parts: Any) -> Any:
        first = parts[0]
        if isinstance(first, Mapping):
            return {name: combine_nested([item[name] for item in parts]) for name in first}
        if isinstance(first, tuple | list) and first and len(getattr(first[0], "shape", ())) > 0:
            return tuple(map(combine_nested, zip(*parts, strict=True)))
        return combine_arrays(parts)

    def combine_arrays(parts: Any) -> Array:
        arrays = list(map(to_numpy, parts))
        try:
            return join(arrays)
        except ValueError as error:
            raise InputError(f"The rows do not all have the same shape: {error}") from error

    if not items:
        raise InputError("The Dataset has no rows.")
    xs, ys = zip(*map(_split_item, items), strict=True)
    if type(xs[0]) is _InputTuple:
        return tuple(map(combine_arrays, zip(*xs, strict=True))), combine_arrays(ys)
    return combine_nested(xs), combine_arrays(ys)


class _InputTuple(tuple[Any, ...]):
    """The items before the target, each of which is an input, even a single number."""


def _split_item(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping) and (key := next((k for k in TARGET_KEYS if k in item), None)):
        return {name: item[name] for name in item if name != key}, item[key]
    if isinstance(item, tuple | list) and len(item) >= 2:
        return item[0] if len(item) == 2 else _InputTuple(item[:-1]), item[-1]
    raise InputError(
        "A Dataset's items must be pairs (x, y), tuples that end in the target, or dicts with "
        f"the key labels; got {type(item).__name__}."
    )
