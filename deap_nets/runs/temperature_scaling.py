"""Temperature scaling (Guo et al., arXiv 1706.04599) for the model that a front returns.

Against the sum of squares, accuracy favours weights so small that all classes seem equally likely.
"""

import numpy as np

from deap_nets.genomes.individual import Genes
from deap_nets.problems.objectives import ACCURACY, LOSS
from deap_nets.runs.selection import ModelSelector

FACTORS = 2 ** np.arange(0, 24, 0.25, dtype=np.float32)
# If every row is classified correctly, the loss falls without end. So the smallest factor is taken
# whose loss is within this of the lowest.
LOSS_TOLERANCE = 0.01


def apply_temperature_scaling(selector: ModelSelector) -> None:
    """Scale up the winner's last layer, if that lowers its validation loss and keeps its score."""
    problem, winner = selector.problem, selector.winner
    if not selector.algorithm.shrinks_weights or ACCURACY not in problem.reported:
        return
    layers = [name.rpartition(".")[0] for name in problem.layout.shapes]
    is_last = problem.layout.expand_per_gene(layer == layers[-1] for layer in layers).numpy() > 0

    def scale_weights(factor: float) -> Genes:
        return problem.codec.repair_genes(
            np.where(is_last, winner.weights * factor, winner.weights)
        )

    losses: list[float] = []
    for factor in FACTORS.tolist():
        genes = problem.codec.to_genes(scale_weights(factor))
        loss = problem.score_in_blocks([genes], "validation", [LOSS]).item()
        if losses and not loss <= losses[-1] + 1e-6:
            break
        losses.append(loss)
    factor = FACTORS[np.argmax(np.array(losses) <= losses[-1] + LOSS_TOLERANCE)]
    scaled = selector.validate_weights(scale_weights(factor), winner.generation, winner.buffers)
    if factor > 1 and scaled.score >= winner.score:
        selector.best = scaled
