"""Adam with decoupled weight decay (AdamW) on a genome, in units of each gene's scale."""

import numpy as np
import torch
from torch import Tensor

from deap_nets.genomes.codecs import Codec
from deap_nets.genomes.conditioning import compute_column_relevance

# The decay rates of the moving averages of the gradient and of its square.
BETA_1, BETA_2 = 0.9, 0.99
# Weighting input columns by their relevance helps from this many columns on, and overfits below.
MIN_COLUMNS_FOR_RELEVANCE = 100
# The moving average of the gradient, and the square root of that of its square.
AdamMoments = tuple[Tensor, Tensor]


class ScaledAdam:
    """Computes Adam steps without modifying its arguments.

    Args:
        codec: Gives the genes' layout and bounds.
        scales: The unit of each gene's step, on the device of the genes.
        sign: 1 to maximise the objective, -1 to minimise it.
        weight_decay: The decay of parameters with two or more axes, per unit of learning rate.
    """

    def __init__(self, codec: Codec, scales: Tensor, sign: float, weight_decay: float) -> None:
        self.layout = layout = codec.layout
        device = scales.device
        self.relevance_weighted_names = [
            name
            for name in codec.whitened_weight_names
            if layout.shapes[name][1] >= MIN_COLUMNS_FOR_RELEVANCE
        ]
        self.scales = scales * sign
        is_matrix = (len(shape) > 1 for shape in layout.shapes.values())
        self.decay_rates = (layout.expand_per_gene(is_matrix) * weight_decay).to(device)
        self.limits: list[Tensor] = []
        if codec.repair:  # repairing infinite genes gives each gene's lower and upper limit
            extremes = (np.full(layout.size, side, np.float32) for side in (-np.inf, np.inf))
            self.limits = [torch.tensor(codec.repair(genes), device=device) for genes in extremes]

    def apply_adam_step(
        self,
        genes: Tensor,
        moments: AdamMoments,
        gradient: Tensor,
        step_number: int,
        learning_rate: float,
    ) -> tuple[Tensor, AdamMoments]:
        """Return the new genes and moments. `step_number` starts at 1."""
        first_moment = moments[0].to(gradient).lerp(gradient, 1 - BETA_1)
        # hypot cannot overflow, whatever the objective's unit is.
        gradient_rms = torch.hypot(
            moments[1].to(gradient) * BETA_2**0.5, gradient * (1 - BETA_2) ** 0.5
        )
        steps = (first_moment / gradient_rms).nan_to_num_(0, 0, 0).mul_(self.scales)
        decay = genes * self.decay_rates
        unpack = self.layout.unpack
        for name in self.relevance_weighted_names:
            relevance = compute_column_relevance(unpack(genes)[name])
            unpack(steps)[name].mul_(relevance.sqrt())
            unpack(decay)[name].div_(relevance)
        bias_correction = (1 - BETA_2**step_number) ** 0.5 / (1 - BETA_1**step_number)
        genes = genes.add(decay, alpha=-learning_rate)
        genes.add_(steps, alpha=learning_rate * bias_correction)
        return genes, (first_moment, gradient_rms)

    def clip(self, genes: Tensor) -> Tensor:
        """Return `genes` within the codec's bounds, without leaving the device."""
        return genes.clamp(*self.limits) if self.limits else genes
