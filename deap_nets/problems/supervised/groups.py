"""Perturbation groups: the units of one layer, or the parameters that belong to no such layer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from deap_nets.forward.units import ForwardTrace, Layer, UnitNetwork

if TYPE_CHECKING:
    from deap_nets.problems.objectives import Objective
    from deap_nets.problems.supervised.samples import Samples
    from deap_nets.problems.supervised.scoring import DatasetScorer


class PerturbationGroup(Protocol):
    """Values that are perturbed together, on one block of rows."""

    def compute_scales(self) -> Tensor:
        """Return the typical variation of each value, which the noise is a multiple of."""

    def count_values_per_candidate(self) -> int:
        """Return the approximate size of the largest tensor that one candidate needs."""

    def compute_scores(self, noise: Tensor) -> Tensor:
        """Return the (candidates, rows) scores, or one column with their sums over the rows."""

    def accumulate_gradient(self, gradient: Tensor, value_gradient: Tensor) -> None:
        """Add to the genome's `gradient` what follows from the (rows, values) gradient."""


@dataclass
class UnitGroup:
    """A layer's outputs. Each row has its own score, and therefore its own gradient.

    With (rows, units) `row_signs`, each row gets the noise with signs of its own.
    """

    problem: DatasetScorer
    objective: Objective
    network: UnitNetwork
    layer: Layer
    trace: ForwardTrace
    samples: Samples
    row_signs: Tensor | None

    def compute_scales(self) -> Tensor:
        return compute_unit_scales(self.layer.get_activations(self.trace))

    def count_values_per_candidate(self) -> int:
        trace, first_call = self.trace, self.layer.find_first_replicated_call(self.trace)
        replicated = [trace.inputs, *trace.activations][first_call + 1 :]
        return max(map(Tensor.numel, [*replicated, trace.outputs]))

    def compute_scores(self, noise: Tensor) -> Tensor:
        noise = self._apply_row_signs(noise[:, None])
        outputs = self.network.compute_perturbed_outputs(self.trace, self.layer, noise)
        return compute_row_scores(self.problem, self.objective, outputs, self.samples)

    def accumulate_gradient(self, gradient: Tensor, value_gradient: Tensor) -> None:
        unit_gradient = self._apply_row_signs(value_gradient)
        self.network.accumulate_gradient(gradient, self.trace, self.layer, unit_gradient)

    def _apply_row_signs(self, values: Tensor) -> Tensor:
        return values if self.row_signs is None else values * self.row_signs


@dataclass
class SkippedGroup:
    """A layer that the module did not call on these rows. It contributes no gradient."""

    device: torch.device

    def compute_scales(self) -> Tensor:
        return torch.ones(1, device=self.device)

    def count_values_per_candidate(self) -> int:
        return 1

    def compute_scores(self, noise: Tensor) -> Tensor:
        """Return NaN, which marks candidates that were not scored."""
        return noise * torch.nan

    def accumulate_gradient(self, gradient: Tensor, value_gradient: Tensor) -> None:
        pass


@dataclass
class WeightGroup:
    """The parameters that no layer covers. They affect all rows, so only the sum is scored."""

    problem: DatasetScorer
    objective: Objective
    network: UnitNetwork
    samples: Samples

    def compute_scales(self) -> Tensor:
        return self.network.gene_scales[self.network.uncovered_indices]

    def count_values_per_candidate(self) -> int:
        return len(self.network.genes)

    def compute_scores(self, noise: Tensor) -> Tensor:
        genomes = self.network.genes.repeat(len(noise), 1)
        genomes.index_add_(1, self.network.uncovered_indices, noise)
        (mean_scores,) = self.problem.score_genes(genomes, self.samples, [self.objective])
        return mean_scores[:, None] * len(self.samples.y)

    def accumulate_gradient(self, gradient: Tensor, value_gradient: Tensor) -> None:
        gradient.index_add_(0, self.network.uncovered_indices, value_gradient[0])


def create_groups(
    problem: DatasetScorer,
    objective: Objective,
    network: UnitNetwork,
    trace: ForwardTrace,
    samples: Samples,
    row_signs: Mapping[Layer, Tensor],
) -> list[PerturbationGroup]:
    """Return the group of uncovered parameters, if there are any, then a group for each layer."""
    groups: list[PerturbationGroup] = [
        UnitGroup(problem, objective, network, layer, trace, samples, row_signs.get(layer))
        if layer.find_calls(trace)
        else SkippedGroup(problem.device)
        for layer in network.layers
    ]
    return (
        [WeightGroup(problem, objective, network, samples), *groups]
        if network.uncovered_names
        else groups
    )


def compute_unit_scales(activations: Tensor) -> Tensor:
    """Return each unit's standard deviation over the rows, but at least half of their mean."""
    deviations = (activations - activations.mean(dim=0)).square_().mean(dim=0).sqrt_()
    return deviations.clamp(min=deviations.mean() / 2)


def compute_row_scores(
    problem: DatasetScorer, objective: Objective, outputs: Tensor, samples: Samples
) -> Tensor:
    """Return the (candidates, rows) scores of the network's (candidates, rows, ...) outputs."""
    outputs = problem.rescale_outputs(outputs)
    return problem.objective_evaluator.compute_row_scores(objective, outputs, samples.y).to(
        outputs.device
    )
