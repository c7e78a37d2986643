"""Adjustments to the training fitness. Validation, testing and `play` use the plain return."""

from collections.abc import Mapping

import numpy as np

from deap_nets.genomes.individual import Array
from deap_nets.problems.control.rollouts import Rollouts

# A phase lasts at least this many generations.
MIN_PHASE_LENGTH = 10
# A phase continues while the best return of its second half beats the first by this fraction.
MIN_IMPROVEMENT = 0.1
# The subtraction also ends if less than this share of that gain comes from the other rewards.
MIN_OTHER_REWARD_SHARE = 0.05
# The largest exploration bonus. It is small enough to break ties only.
EXPLORATION_WEIGHT = 1e-6


class RewardShaper:
    """Turns returns into training fitness, guided by the returns of earlier generations.

    Survival bonus. A reward for not terminating makes standing still a local optimum, so Mania,
    Guy and Recht (arXiv 1803.07055) subtract it. Where surviving is the task, subtracting it
    rewards early termination instead. Training therefore alternates between phases with and
    without the subtraction, and stays in a phase for as long as the plain return improves. A gain
    that is nearly all bonus shows that surviving is the task, so it also ends the subtraction.

    Exploration. If all episodes of a generation have the lowest return seen so far, the returns
    carry no signal. With discrete observations, ties in the next generation are then broken in
    favor of episodes that visit observations with low visit counts.

    Args:
        survival_bonus: The reward per step to subtract, or 0.
    """

    def __init__(self, survival_bonus: float) -> None:
        self.survival_bonus, self.is_subtracting = survival_bonus, survival_bonus > 0
        # The mean plain return and episode length of each generation in the current phase.
        self.phase_means: list[list[float]] = []
        self.min_return, self.is_exploring = np.inf, False
        # How many episodes have visited each indicator of a discrete observation space.
        self.visit_counts = np.zeros(1)

    def compute_fitness(self, rollouts: Rollouts) -> Array:
        """Return each episode's fitness."""
        fitness = rollouts.returns - self.is_subtracting * self.survival_bonus * rollouts.lengths
        if self.is_exploring and rollouts.visited.size:
            novelty = rollouts.visited / (1 + self.visit_counts)
            fitness = fitness + EXPLORATION_WEIGHT * novelty.mean(axis=1)
        return fitness

    def update(self, rollouts: Rollouts) -> None:
        """Record one generation's training episodes."""
        self.visit_counts = self.visit_counts + rollouts.visited.sum(axis=0)
        if not (finite := rollouts.returns[np.isfinite(rollouts.returns)]).size:
            return
        self.min_return = min(self.min_return, finite.min())
        self.is_exploring = bool(finite.max() == self.min_return)
        if not self.survival_bonus:
            return
        self.phase_means.append([finite.mean(), rollouts.lengths.mean()])
        if len(self.phase_means) >= MIN_PHASE_LENGTH and not self._is_phase_useful():
            self.is_subtracting, self.phase_means = not self.is_subtracting, []

    def _is_phase_useful(self) -> bool:
        """Compare the best generation of the phase's second half with that of its first half."""
        middle = len(self.phase_means) // 2
        # A run's first entry is the initial policy without noise, which is not comparable.
        earlier_return, earlier_length = max(self.phase_means[1:middle])
        later_return, later_length = max(self.phase_means[middle:])
        gain = later_return - earlier_return
        other_gain = gain - self.survival_bonus * (later_length - earlier_length)
        if self.is_subtracting and other_gain < MIN_OTHER_REWARD_SHARE * gain:
            return False
        return gain > MIN_IMPROVEMENT * abs(earlier_return)

    def get_state(self) -> dict[str, Array]:
        """Return the arrays for a checkpoint."""
        names = ("is_subtracting", "phase_means", "min_return", "is_exploring", "visit_counts")
        return {name: np.array(getattr(self, name), float) for name in names}

    def set_state(self, saved: Mapping[str, Array]) -> None:
        """Continue from `get_state`. A checkpoint without these arrays starts a new phase."""
        if "phase_means" in saved:
            self.is_subtracting = bool(saved["is_subtracting"].item())
            self.phase_means = saved["phase_means"].tolist()
            self.min_return = saved["min_return"].item()
            self.is_exploring = bool(saved["is_exploring"].item())
            self.visit_counts = saved["visit_counts"]
