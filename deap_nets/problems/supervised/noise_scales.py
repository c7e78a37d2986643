"""The number of directions and the noise scale of each perturbation group.

Where the score is smooth, small noise gives a finite-difference gradient. Where it is nonsmooth
(discontinuous or piecewise constant), large antithetic noise gives the gradient of the score after
smoothing with that noise.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from deap_nets.forward.units import UnitNetwork
from deap_nets.genomes.directions import count_directions
from deap_nets.problems.per_sample import UnitPerturbations

# The noise scale of smooth groups, relative to a value's scale. It is well above float32 rounding.
FINITE_DIFFERENCE_SIGMA = 0.003
# The noise scale of nonsmooth groups, in standard deviations of a unit. If the objective itself is
# nonsmooth, noise also blurs the predictions, so the second, smaller value applies.
NONSMOOTH_SIGMA, NONSMOOTH_OBJECTIVE_SIGMA = 0.35, 0.15
# A nonsmooth objective makes a constant prediction a local optimum. So the run starts with an
# exploration phase, for this fraction of its budget: the outputs are centred on zero, their noise
# scale falls from this value to zero, and only the differences between rows are followed.
EXPLORATION_FRACTION, EXPLORATION_NOISE_SCALE = 0.2, 2.0
# A group's response rate is the fraction of its perturbations that change a score. Below this rate
# its minimum noise scale is multiplied by the factor, and otherwise divided, within the limits.
MIN_RESPONSE_RATE, ADAPTATION_FACTOR, NOISE_SCALE_LIMITS = 0.02, 1.2, (0.01, 100.0)
# A candidate with perturbed weights costs a full forward pass. Their number is `population_size`
# times the fraction of the genes that are uncovered, or times this fraction if that is larger.
MIN_WEIGHT_CANDIDATE_FRACTION = 1 / 8
# A candidate's cost grows with the steps or tokens that a layer is applied to. A smooth layer's
# number of candidates is divided by their number, or by this limit if that is smaller.
MAX_POSITION_DIVISOR = 8


class GroupNoise(NamedTuple):
    """The noise of one perturbation group in one generation."""

    direction_count: int
    is_nonsmooth: bool = False
    # For a nonsmooth group: the relative noise scale, and the lower limit of the absolute one.
    sigma: float = 0.0
    min_scale: Tensor | None = None
    # Whether the mean over the rows is subtracted from each direction's score differences.
    centres_rows: bool = False

    @property
    def candidate_count(self) -> int:
        """An antithetic pair for each direction, or one candidate for each and a baseline."""
        return 2 * self.direction_count if self.is_nonsmooth else self.direction_count + 1

    def create_coefficients(self, device: torch.device) -> Tensor:
        """Return the (candidates, directions) coefficients of each candidate's noise."""
        identity = torch.eye(self.direction_count, device=device)
        return torch.cat([identity, -identity if self.is_nonsmooth else identity[:1] * 0])

    def compute_noise_scales(self, value_scales: Tensor) -> Tensor:
        """Return the absolute noise scale of each value."""
        if self.is_nonsmooth:
            return (self.sigma * value_scales).clamp(min=self.min_scale)
        return FINITE_DIFFERENCE_SIGMA * value_scales


def has_nonsmooth_objective(network: UnitNetwork, candidates: UnitPerturbations) -> bool:
    """Return whether the score is nonsmooth in every group, the output layer included."""
    return bool(network.layers) and all(candidates.is_nonsmooth or [False])


def is_exploring(network: UnitNetwork, candidates: UnitPerturbations) -> bool:
    """Return whether `candidates` belong to the exploration phase of a nonsmooth objective."""
    is_early = candidates.training_progress < EXPLORATION_FRACTION
    return is_early and has_nonsmooth_objective(network, candidates)


def choose_group_noise(
    network: UnitNetwork, candidates: UnitPerturbations, is_nonsmooth: Sequence[bool]
) -> list[GroupNoise]:
    """Return the noise of each group, in the order of `create_groups`."""
    default_sigma = NONSMOOTH_OBJECTIVE_SIGMA if all(is_nonsmooth) else NONSMOOTH_SIGMA
    stored_scales, device = candidates.min_noise_scales, candidates.mean.device
    if stored_scales is None or len(stored_scales) != len(is_nonsmooth):
        stored_scales = torch.full([len(is_nonsmooth)], NOISE_SCALE_LIMITS[0], device=device)
    min_scales = list(stored_scales.to(device))
    if centres_rows := is_exploring(network, candidates):
        remaining = 1 - candidates.training_progress / EXPLORATION_FRACTION
        min_scales[-1] = min_scales[-1].clamp(min=EXPLORATION_NOISE_SCALE * remaining)
    counts = count_group_directions(network, candidates.population_size, is_nonsmooth)
    return [
        GroupNoise(count, flag, candidates.sigma or default_sigma, min_scale, centres_rows)
        for count, flag, min_scale in zip(counts, is_nonsmooth, min_scales, strict=True)
    ]


def adapt_min_scales(group_noise: Sequence[GroupNoise], response_rates: Tensor) -> Tensor:
    """Return each group's next minimum noise scale, which grows while its response rate is low.

    An unresponsive output layer hides the other layers' responses, so it is adjusted first.
    """
    should_grow = response_rates < MIN_RESPONSE_RATE
    should_grow[:-1] &= ~should_grow[-1]
    min_scales = torch.stack([noise.min_scale for noise in group_noise])  # type: ignore[misc]
    factors = torch.where(should_grow, ADAPTATION_FACTOR, 1 / ADAPTATION_FACTOR)
    return (min_scales * factors.to(min_scales)).clamp(*NOISE_SCALE_LIMITS)


def count_group_directions(
    network: UnitNetwork, population_size: int, is_nonsmooth: Sequence[bool]
) -> list[int]:
    """Return the number of directions of each group, in the order of `create_groups`."""
    budgets = []
    for layer, flag in zip(
        network.layers, is_nonsmooth[bool(network.uncovered_names) :], strict=True
    ):
        divisor = 1 if flag else min(layer.position_count, MAX_POSITION_DIVISOR)
        budgets.append((layer.unit_count, max(2, population_size // divisor)))
    if gene_count := len(network.uncovered_indices):
        fraction = max(MIN_WEIGHT_CANDIDATE_FRACTION, gene_count / network.layout.size)
        budgets.insert(0, (gene_count, max(2, round(fraction * population_size))))
    return [
        count_directions(dimensions, candidate_count // 2 if flag else candidate_count - 1)
        for (dimensions, candidate_count), flag in zip(budgets, is_nonsmooth, strict=True)
    ]
