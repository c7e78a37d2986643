"""Seeded splits: stratified, by group, or in order."""

import numpy as np

from deap_nets.data.arrays import Array, iter_row_chunks
from deap_nets.errors import InputError


def split_rows(
    y: Array, fractions: dict[str, float], seed: int, stratify: bool, unit: str = "rows"
) -> dict[str, Array]:
    """Return the shuffled row indices of "train" and of each split in `fractions`.

    With `stratify`, each split has the class proportions of `y`, and every class keeps at least
    one row in "train". `unit` names the rows in the error that is raised if they are too few.
    """
    rng = np.random.default_rng(seed)
    classes = np.unique(y, return_inverse=True)[1] if stratify else np.zeros(len(y), int)
    order = np.argsort(rng.random(len(y)))
    # NumPy sorts narrow integers in linear time.
    classes = classes.astype(np.min_scalar_type(classes.max(initial=0)))
    order = order[np.argsort(classes[order], kind="stable")]
    sizes = np.bincount(classes)
    rank_in_class = np.arange(len(y)) - np.repeat(sizes.cumsum() - sizes, sizes)
    # Each class is spread evenly from 0 to 1, so every interval of quantiles is stratified.
    quantiles = (rank_in_class + 0.5) / np.repeat(sizes, sizes)
    quantiles[sizes.cumsum() - 1] = np.inf
    order = order[np.argsort(quantiles, kind="stable")]
    counts = [max(1, round(fraction * len(y))) for fraction in fractions.values()]
    if sum(counts) > len(y) - len(sizes):
        raise _build_too_few_error(len(y), unit, fractions)
    *held_out, train = np.split(order, np.cumsum(counts, dtype=int))
    splits = {"train": train, **dict(zip(fractions, held_out, strict=True))}
    return {name: rng.permutation(rows) for name, rows in splits.items()}


def split_groups(
    y: Array, groups: Array, fractions: dict[str, float], seed: int, stratify: bool
) -> dict[str, Array]:
    """Like `split_rows`, but keep each group's rows in one split. `fractions` count groups.

    A group is stratified by its rarest class, so that every class reaches "train".
    """
    codes = np.unique(groups, return_inverse=True)[1]
    strata = np.zeros(codes.max() + 1, int)
    if stratify:
        _, classes, sizes = np.unique(y, return_inverse=True, return_counts=True)
        np.maximum.at(strata, codes, np.argsort(np.argsort(-sizes, kind="stable"))[classes])
    splits = split_rows(strata, fractions, seed, stratify, unit="groups")
    rng = np.random.default_rng(seed)
    return {
        name: rng.permutation(np.flatnonzero(np.isin(codes, members)))
        for name, members in splits.items()
    }


def split_in_order(
    keys: Array, groups: Array | None, fractions: dict[str, float], seed: int
) -> dict[str, Array]:
    """Give the rows with the lowest `keys` to "train", and the later ones to `fractions` in order.

    Rows with equal keys stay in one split. So do the rows of a group, by its lowest key.
    """
    if groups is not None:
        codes = np.unique(groups, return_inverse=True)[1]
        first_keys = np.full(codes.max() + 1, keys.max())
        np.minimum.at(first_keys, codes, keys)
        keys = first_keys[codes]
    _, ranks, counts = np.unique(keys, return_inverse=True, return_counts=True)
    if len(counts) <= len(fractions):
        raise _build_too_few_error(len(counts), "distinct values of order_by", fractions)
    # A split starts at the rank nearest to its fraction that leaves every split one rank.
    rows_before = counts.cumsum() - counts
    boundaries, held_out_fraction = [len(counts)], 0.0
    for remaining, fraction in reversed(list(enumerate(fractions.values(), 1))):
        held_out_fraction += fraction
        nearest = int(np.abs(rows_before - (1 - held_out_fraction) * len(keys)).argmin())
        boundaries.insert(0, min(max(nearest, remaining), boundaries[0] - 1))
    if held_out_fraction >= 1:
        raise _build_too_few_error(len(keys), "rows", fractions)
    split_indices = np.searchsorted(boundaries, ranks, side="right")
    rng = np.random.default_rng(seed)
    return {
        name: rng.permutation(np.flatnonzero(split_indices == index))
        for index, name in enumerate(["train", *fractions])
    }


def reorder_in_place(x: Array, order: Array) -> None:
    """Make `x` equal `x[order]` without allocating a second copy of it."""
    location = np.arange(len(x))  # the current index of each original row
    occupant = np.arange(len(x))  # the original row at each index
    for rows in iter_row_chunks(x):
        indices = np.arange(*rows.indices(len(x)))
        sources = location[order[rows]]
        chunk = x[sources]
        vacated = sources[sources > indices[-1]]
        evicted = np.setdiff1d(indices, sources, assume_unique=True)
        x[vacated], occupant[vacated] = x[evicted], occupant[evicted]
        location[occupant[vacated]] = vacated
        x[rows] = chunk


def _build_too_few_error(count: int, unit: str, fractions: dict[str, float]) -> InputError:
    return InputError(f"{count} {unit} are too few to hold out {fractions} and train on the rest.")
