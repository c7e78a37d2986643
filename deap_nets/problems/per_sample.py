"""The interface of problems that score each sample separately, which node perturbation needs."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, runtime_checkable

if TYPE_CHECKING:
    from torch import Tensor

    from deap_nets.executors.base import Executor
    from deap_nets.problems.batches import BatchSpec


@dataclass(frozen=True)
class UnitPerturbations:
    """The candidates of one generation: `mean`, and copies of it with noise on their units.

    A perturbation group is a set of values that are perturbed together: the outputs of one layer,
    or all parameters that belong to no such layer.

    Attributes:
        mean: The genome that is perturbed.
        seed: The seed of the noise.
        population_size: The maximum number of candidates for each group.
        sigma: The noise scale of nonsmooth groups, in standard deviations of a unit, or None for
            the default.
        training_progress: The fraction of the budget that is spent; 1 for a pretrained model.
        is_nonsmooth: For each group, whether the score is nonsmooth. None requests a new test.
        min_noise_scales: For each group, the lower limit of its noise scale, or None at the start.
    """

    mean: Tensor
    seed: int
    population_size: int
    sigma: float | None
    training_progress: float
    is_nonsmooth: list[bool] | None
    min_noise_scales: Tensor | None


@dataclass(frozen=True)
class GradientEstimate:
    """The result of evaluating `UnitPerturbations` on a batch. Tensors stay on the device.

    Attributes:
        gradient: The estimated gradient of the sum of the samples' scores, for each gene.
        scores: The objective's value for each candidate's genes. Noise on units does not change
            the genes, so all are equal to the mean's.
        is_fine_tuning: Whether the mean counts as trained, so that the learning rate is reduced.
        is_nonsmooth: The value for the next generation's `UnitPerturbations`.
        min_noise_scales: The value for the next generation's `UnitPerturbations`.
    """

    gradient: Tensor
    scores: Tensor
    is_fine_tuning: bool
    is_nonsmooth: list[bool]
    min_noise_scales: Tensor


class GradientEstimator(Protocol):
    """Estimates the gradient of a problem's objective from forward passes only."""

    def get_gene_scales(self) -> Tensor:
        """Return the unit of each gene's learning rate."""

    def estimate_gradient(
        self, candidates: UnitPerturbations, batch: BatchSpec, executor: Executor
    ) -> GradientEstimate:
        """Score `candidates` on each sample of `batch`, and derive the gradient at their mean."""

    def correct_output_bias(
        self, genes: Tensor, candidates: UnitPerturbations, batch: BatchSpec
    ) -> Tensor:
        """Return `genes`, the updated mean of `candidates`, with the output bias corrected.

        This prevents a collapse to a constant prediction when the objective is piecewise constant.
        """


@runtime_checkable
class PerSampleScores(Protocol):
    """A problem that can score each sample of a batch separately."""

    def create_gradient_estimator(self) -> GradientEstimator:
        """Return an estimator for the gradient of the problem's first objective."""
