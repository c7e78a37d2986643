"""The running mean and variance that standardize a policy's observations."""

from collections.abc import Mapping
from itertools import product
from typing import NamedTuple

import numpy as np

from deap_nets.genomes.individual import Array
from deap_nets.problems.control.policy import OBSERVATION_CLIP
from deap_nets.problems.control.rollouts import SAMPLE_INTERVAL, Rollouts

# The observation count that is assigned to the statistics of a trained policy.
PRETRAINED_COUNT = 1e6
# Features are processed in chunks of this size, which limits the memory that images need.
COLUMN_CHUNK_SIZE = 1024


class RunningStatistics(NamedTuple):
    """The number of observations, and the mean and variance of each feature."""

    observation_count: Array
    mean: Array
    variance: Array

    @classmethod
    def from_observations(cls, observations: Array) -> RunningStatistics:
        """Compute the statistics of a batch, ignoring values that are not finite."""
        finite = np.ma.masked_invalid(observations)
        count = np.array(float(len(observations)))
        return cls(count, finite.mean(0).filled(0), finite.var(0).filled(0))

    def merge(self, other: RunningStatistics) -> RunningStatistics:
        """Return the statistics of both sets of observations together."""
        count = np.array(self.observation_count + other.observation_count)
        weight, shift = other.observation_count / count, other.mean - self.mean
        variance = (1 - weight) * (self.variance + weight * shift**2) + weight * other.variance
        return RunningStatistics(count, self.mean + weight * shift, variance)

    def compute_scale(self, is_shared: bool) -> Array:
        """Return each feature's own or the pooled standard deviation, or 1 where that is zero."""
        deviation = np.sqrt(self.variance.mean() if is_shared else self.variance)
        return np.where(_is_significant(deviation, self.mean), deviation, 1.0)


class ObservationNormalizer:
    """Computes a policy's "mean" and "scale" buffers from the observations of a run.

    One-hot features keep their first buffers, and are not centered: otherwise
    the weights of one state would change the action in every other state.

    Args:
        statistics: The initial statistics.
        one_hot_slices: The features of each one-hot subspace, from `find_one_hot_slices`.
        shares_scale: Whether all features get one scale.
    """

    def __init__(
        self, statistics: RunningStatistics, one_hot_slices: list[slice], shares_scale: bool
    ) -> None:
        self.statistics, self.one_hot_slices = statistics, one_hot_slices
        self.shares_scale, self.is_frozen = shares_scale, False

    def create_buffers(self) -> dict[str, Array]:
        """Return the buffers of a new policy. One-hot features get a root mean square of 1."""
        mean, scale = self.statistics.mean.copy(), self._compute_scale()
        for features in self.one_hot_slices:
            scale[features] = np.sqrt(mean[features].mean()) or 1.0
            mean[features] = 0
        return {"mean": mean, "scale": scale}

    def update(self, buffers: Mapping[str, Array], rollouts: Rollouts) -> Mapping[str, Array]:
        """Add episodes that were standardized with `buffers`, and return the new buffers."""
        sample_count = np.ceil(rollouts.lengths / SAMPLE_INTERVAL).sum()
        mean, mean_square = rollouts.observation_sums.sum(axis=0) / sample_count
        if self.is_frozen or not np.isfinite(mean).all():
            return buffers
        added = RunningStatistics(
            rollouts.lengths.sum(),
            buffers["mean"] + buffers["scale"] * mean,
            buffers["scale"] ** 2 * (mean_square - mean**2).clip(0),
        )
        self.statistics = self.statistics.merge(added)
        updated = {"mean": self.statistics.mean.copy(), "scale": self._compute_scale()}
        for name, features in product(updated, self.one_hot_slices):
            updated[name][features] = buffers[name][features]
        return updated

    def restore(self, statistics: RunningStatistics, scale: Array) -> None:
        """Continue from saved statistics, so that the saved weights keep their input `scale`."""
        # The two disagree in runs of version 0.3.0, which shared one scale among more features.
        agrees = statistics.compute_scale(self.shares_scale) == scale
        variance = np.where(agrees, statistics.variance, scale**2)
        self.statistics = statistics._replace(variance=variance)

    def _compute_scale(self) -> Array:
        return self.statistics.compute_scale(self.shares_scale)


def find_sentinels(observations: Array) -> Array:
    """Find placeholder values, such as -9999 for a failed sensor reading.

    A feature's minimum or maximum is a sentinel if fewer than half of the observations have it,
    and it lies more than `OBSERVATION_CLIP` standard deviations from the others. Leaving it out of
    the statistics loses no information, since it is a single value and stays distinct when clipped.

    Returns:
        The low and the high sentinel of each feature, stacked on axis 0. NaN stands for none.
    """
    finite = np.ma.masked_invalid(observations)
    extremes = np.ma.stack([finite.min(0), finite.max(0)]).filled(np.nan)
    for side, extreme in enumerate(extremes):
        is_extreme = observations == extreme
        _, mean, variance = RunningStatistics.from_observations(
            np.where(is_extreme, np.nan, observations)
        )
        deviation = np.sqrt(variance)
        is_sentinel = (
            (is_extreme.mean(0) < 0.5)
            & _is_significant(deviation, mean)
            & (np.abs(extreme - mean) > OBSERVATION_CLIP * deviation)
        )
        extremes[side] = np.where(is_sentinel, extreme, np.nan)
    return extremes


def estimate_statistics(observations: Array) -> tuple[RunningStatistics, Array]:
    """Return the statistics of observations without their sentinels, and those sentinels."""
    shape, columns = observations.shape[1:], observations.reshape(len(observations), -1)
    results = []
    for start in range(0, columns.shape[1], COLUMN_CHUNK_SIZE):
        chunk = columns[:, start : start + COLUMN_CHUNK_SIZE].astype(float)
        sentinels = find_sentinels(chunk)
        chunk[(chunk[:, None] == sentinels).any(axis=1)] = np.nan
        _, mean, variance = RunningStatistics.from_observations(chunk)
        results.append([mean, variance, *sentinels])
    rows = np.hstack(results).reshape(4, *shape)
    return RunningStatistics(np.array(float(len(observations))), rows[0], rows[1]), rows[2:]


def _is_significant(deviation: Array, mean: Array) -> Array:
    """Return where a standard deviation exceeds the rounding error of its mean."""
    return deviation > 1e-12 * (1 + np.abs(mean))
