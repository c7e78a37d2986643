"""Rank-based tests and effect sizes, computed by SciPy."""

from collections.abc import Sequence
from itertools import count
from math import comb, inf

import numpy as np
from scipy import stats

SIGNIFICANCE_LEVEL = 0.05
# Up to 8 seeds for each method, all permutations are enumerated, which is exact despite ties.
MAX_PERMUTATIONS = comb(16, 8)


def compute_mann_whitney_p(first: np.ndarray, second: np.ndarray) -> float:
    """Return the two-sided p-value of the Mann-Whitney U test, or NaN if a score is NaN."""
    pooled = np.concatenate([first, second])
    if np.isnan(pooled).any():
        return np.nan
    if min(len(first), len(second)) < 2 or (pooled == pooled[0]).all():
        return 1.0
    is_small = comb(len(pooled), len(first)) <= MAX_PERMUTATIONS
    method = stats.PermutationMethod(n_resamples=inf) if is_small else "asymptotic"
    return float(stats.mannwhitneyu(first, second, method=method).pvalue)


def compute_a12(first: np.ndarray, second: np.ndarray) -> float:
    """Return Vargha and Delaney's A12: P(first > second) + P(first == second) / 2."""
    return float(stats.mannwhitneyu(first, second).statistic) / (len(first) * len(second))


def compute_sign_test_p(win_count: int, loss_count: int) -> float:
    """Return the two-sided p-value of the sign test. Ties count as neither wins nor losses."""
    total = win_count + loss_count
    return float(stats.binomtest(win_count, total).pvalue) if total else 1.0


def apply_holm_correction(p_values: Sequence[float]) -> np.ndarray:
    """Return the p-values adjusted by Holm's step-down method, in their original order."""
    adjusted, order = np.array(p_values, dtype=float), np.argsort(p_values)
    adjusted[order] = np.maximum.accumulate(adjusted[order] * np.arange(len(adjusted), 0, -1))
    return np.minimum(adjusted, 1)


def count_required_seeds(comparison_count: int) -> int:
    """Return the fewest seeds with which a corrected Mann-Whitney test can be significant."""
    return next(
        size
        for size in count(2)
        if compute_mann_whitney_p(np.arange(size), np.arange(size) + size)
        < SIGNIFICANCE_LEVEL / comparison_count
    )


def count_required_problems(comparison_count: int) -> int:
    """Return the fewest problems with which a corrected sign test can be significant."""
    return next(
        size
        for size in count(1)
        if compute_sign_test_p(size, 0) < SIGNIFICANCE_LEVEL / comparison_count
    )
