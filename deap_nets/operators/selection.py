"""Selection. Each function returns exactly `k` references, whatever the sign of the fitness.

With `evenly`, each individual is picked as often as it would be on average, to within one
(Baker's stochastic universal sampling).

Every `sel_` function takes DEAP's arguments: `individuals`, which must have a fitness, and the
number `k` to select.
"""

import random
from collections.abc import Callable, Sequence
from itertools import pairwise
from operator import attrgetter
from typing import Any

import moocore
import numpy as np
from deap import tools
from numpy.typing import NDArray

from deap_nets.errors import InputError
from deap_nets.genomes.individual import get_primary_scores, has_failed

Selector = Callable[[Sequence[Any], int], list[Any]]
TRUNCATION_SHARE = 0.25
get_weighted_fitness = attrgetter("fitness.wvalues")


def create_numpy_generator() -> np.random.Generator:
    """Return a NumPy generator seeded from the global `random`, so `random.seed` governs it."""
    return np.random.default_rng(random.getrandbits(64))


def sort_by_fitness(individuals: Sequence[Any]) -> list[Any]:
    """Return the individuals from best to worst. Ties keep their order."""
    return sorted(individuals, key=get_weighted_fitness, reverse=True)


def sel_roulette(individuals: Sequence[Any], k: int, *, evenly: bool = False) -> list[Any]:
    """Draw in proportion to the first objective.

    A positive score is its own share when maximised, and its reciprocal is when minimised. Other
    scores are shifted until the worst has a small share. Failed individuals have none.
    """
    scores = get_primary_scores(individuals)
    finite = np.isfinite(scores)
    shares = np.zeros(len(scores))
    valid = scores[finite]
    if len(np.unique(valid)) < 2:
        shares[finite if finite.any() else ~finite] = 1
    elif individuals[0].fitness.weights[0] > 0 and valid.min() >= 0:
        shares[finite] = valid / valid.max()
    elif individuals[0].fitness.weights[0] < 0 and valid.max() < 0:
        shares[finite] = valid.max() / valid
    else:
        shares[finite] = (valid - valid.min()) / np.ptp(valid) + 1 / len(valid)
    edges = shares.cumsum()
    return _select_indices(
        individuals, (edges / edges[-1]).searchsorted(_sample_quantiles(k, evenly), side="right")
    )


def sel_tournament(
    individuals: Sequence[Any], k: int, tournsize: int = 3, *, evenly: bool = False
) -> list[Any]:
    """Take the best of `tournsize` random individuals, `k` times."""
    return _run_tournaments(sort_by_fitness(individuals), k, tournsize, evenly)


def sel_truncation(
    individuals: Sequence[Any], k: int, share: float = TRUNCATION_SHARE
) -> list[Any]:
    """Take the best `share` of the individuals, each equally often."""
    best = sort_by_fitness(individuals)[: max(1, round(share * len(individuals)))]
    return (best * -(-k // len(best)))[:k]


def sel_elitist(
    individuals: Sequence[Any], k: int, elites: int = 1, select: Selector = sel_tournament
) -> list[Any]:
    """Keep the best `elites`, and `select` the others."""
    kept = sort_by_fitness(individuals)[: min(elites, k)]
    return kept + select(individuals, k - len(kept))


def sel_nsga2(individuals: Sequence[Any], k: int) -> list[Any]:
    """DEAP's `selNSGA2` with its fast sort. Failed individuals are chosen last."""
    if len(individuals[0].fitness.weights) < 2:
        raise InputError("NSGA-II needs at least two objectives.")
    contenders: list[Any] = []
    # DEAP's sort compares each individual with every front, so omit the fronts beyond `k`.
    for front in sort_into_fronts(individuals):
        contenders += front if len(contenders) < k else ()
    chosen = tools.selNSGA2(contenders, k, nd="log") if contenders else []
    failures = list(filter(has_failed, individuals))
    for each in failures:
        each.fitness.crowding_dist = 0.0  # `selTournamentDCD` reads it
    return [*chosen, *failures[: k - len(chosen)]]


def sel_crowded(individuals: Sequence[Any], k: int, *, evenly: bool = False) -> list[Any]:
    """NSGA-II's binary tournaments: the better front wins, then the larger crowding distance."""
    order = []
    for front in sort_into_fronts(individuals):
        tools.emo.assignCrowdingDist(front)
        order += sorted(front, key=attrgetter("fitness.crowding_dist"), reverse=True)
    return _run_tournaments(order or individuals, k, 2, evenly)


def sort_into_fronts(individuals: Sequence[Any]) -> list[list[Any]]:
    """Sort the individuals that did not fail into fronts, the non-dominated one first."""
    scores = np.array(list(map(get_weighted_fitness, individuals)), ndmin=2)
    valid_indices = np.flatnonzero(np.isfinite(scores).all(axis=1))
    if not len(individuals) or not valid_indices.size:
        return []
    ranks = moocore.pareto_rank(scores[valid_indices], maximise=True)
    ordered, ends = (
        _select_indices(individuals, valid_indices[ranks.argsort(kind="stable")]),
        np.bincount(ranks).cumsum(),
    )
    return [ordered[start:end] for start, end in pairwise([0, *ends.tolist()]) if start < end]


def _run_tournaments(best_first: Sequence[Any], k: int, size: int, evenly: bool) -> list[Any]:
    # The minimum of `size` uniform numbers, from one of them, by inverting its distribution.
    minima = 1 - (1 - _sample_quantiles(k, evenly)) ** (1 / size)
    return _select_indices(best_first, (minima * len(best_first)).astype(int))


def _sample_quantiles(k: int, evenly: bool) -> NDArray[np.float64]:
    """Return `k` numbers from 0 to just below 1, independent or evenly spaced."""
    if evenly:
        return (np.arange(k) + random.getrandbits(24) / 2**24) / k
    return create_numpy_generator().random(k)


def _select_indices(individuals: Sequence[Any], indices: NDArray[np.integer]) -> list[Any]:
    return [individuals[index] for index in indices.tolist()]
