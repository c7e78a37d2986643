"""Adam (Kingma and Ba, 2015) on a matrix of genomes, each with its own rate and weight decay.

For the gradient g at step t, with the L2 penalty added to g:

    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g**2
    genes -= lr * (m / (1 - beta1**t)) / (sqrt(v / (1 - beta2**t)) + eps)
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from deap_nets.genomes.conditioning import compute_column_relevance
from deap_nets.genomes.individual import Array, Genes
from deap_nets.problems.batches import Batch
from deap_nets.problems.objectives import Objective
from deap_nets.problems.supervised.gradients import GradientFunction
from deap_nets.problems.supervised.scoring import DatasetScorer

ADAM_OPTIONS: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": 1e-8,
    "weight_decay": 0,
    "amsgrad": False,
    "maximize": False,
    "fused": True,
}


@torch.inference_mode(False)
def run_adam(
    scorer: DatasetScorer,
    genomes: Sequence[Genes],
    objective: Objective,
    steps: Sequence[tuple[Batch | None, float | Array]],
    moments: dict[str, Array] | None = None,
    decay: float | Array = 0.0,
    damping: float = 0.0,
) -> tuple[Array, dict[str, Array]]:
    """Take Adam steps on copies of the genomes.

    Args:
        scorer: The problem.
        genomes: The starting points.
        objective: A differentiable objective.
        steps: Each step's batch and learning rate. The rate may have a value for each genome.
        moments: Adam's state from an earlier call.
        decay: The L2 penalty, in units of a layer's fan-in divided by the training row count.
            It may have a value for each genome.
        damping: If not zero, `eps` as a multiple of the gradient's root mean square.

    Returns:
        The repaired genomes, and Adam's state. A genome that overflowed is returned unchanged.
    """
    genes = scorer.stack_genomes(genomes)
    state = {name: torch.zeros_like(genes) for name in ("exp_avg", "exp_avg_sq")}
    state["step"] = genes.new_zeros(())
    for name, value in (moments or {}).items():
        state[name].copy_(torch.from_numpy(value))
    state_lists: Any = [state["exp_avg"]], [state["exp_avg_sq"]], [], [state["step"]]
    penalties = _compute_penalties(scorer, genes, decay) if np.any(decay) else None
    nonzero_mask = genes.bool().to(genes) if scorer.codec.keeps_zeros else None
    options: dict[str, Any] = ADAM_OPTIONS | ({"eps": damping} if damping else {})
    compute_gradient = GradientFunction(scorer, genes, objective)
    for batch, learning_rate in steps:
        with torch.enable_grad(), scorer.network.use_exact_kernels():
            gradient = compute_gradient(scorer.get_samples(batch))
        if penalties is not None:
            gradient.addcmul_(genes, penalties)
        if nonzero_mask is not None:
            gradient.mul_(nonzero_mask)
        if damping:
            gradient.div_(gradient.square().mean(dim=1, keepdim=True).sqrt_().add_(1e-30))
        # Use the functional form: `torch.optim.Adam` takes a second to import torch's compiler.
        if isinstance(learning_rate, np.ndarray):  # `adam` takes one rate, so scale a unit step
            unit_step = torch.zeros_like(genes)
            adam([unit_step], [gradient], *state_lists, lr=1.0, **options)
            genes.addcmul_(unit_step, _to_column(learning_rate, genes))
        else:
            adam([genes], [gradient], *state_lists, lr=learning_rate, **options)
    refined = genes.numpy(force=True)
    for index in np.flatnonzero(~np.isfinite(refined).all(axis=1)).tolist():
        refined[index] = genomes[index]
    return scorer.codec.repair_genes(refined), {k: v.numpy(force=True) for k, v in state.items()}


def _to_column(values: float | Array, like: Tensor) -> Tensor:
    return torch.tensor(values, dtype=like.dtype, device=like.device).reshape(-1, 1)


def _compute_penalties(scorer: DatasetScorer, genes: Tensor, decay: float | Array) -> Tensor:
    """Return each gene's L2 coefficient, as for a normal prior with a variance of 1 / fan-in."""
    layout, row_count = scorer.layout, scorer.count_samples(None)
    penalties = layout.expand_per_gene(
        scale**-2 / row_count for scale in layout.compute_scales().values()
    )
    penalties = penalties.to(genes).repeat(len(genes), 1)
    for name in scorer.codec.whitened_weight_names:
        layout.unpack(penalties)[name].div_(compute_column_relevance(layout.unpack(genes)[name]))
    return penalties.mul_(_to_column(decay, genes))
