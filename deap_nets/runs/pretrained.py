"""Whether a module that is passed without the option `init` has been trained.

A trained module continues from its weights, with small steps. An untrained one is drawn again, so
that the seed alone determines the run. A module that `beats_random_weights` stays a candidate for
the result either way, so the run does not return a worse model.

A module counts as trained if it `has_learned_structure`, or if it `differs_from_initialization` and
`beats_random_weights`. The second test tells training from a custom initialisation.
"""

import numpy as np
import torch
from torch import Tensor, nn

from deap_nets.genomes.individual import Genes
from deap_nets.genomes.layout import Layout
from deap_nets.problems.base import Problem
from deap_nets.system.devices import seed_torch_temporarily

# Structure is tested on a corner of each matrix whose sides have at least the first length.
MIN_SIDE, MAX_SIDE, MAX_TESTED_MATRICES = 32, 128, 8
# For independent entries this ratio is 1, with a standard deviation of 0.04 at MIN_SIDE.
MIN_SINGULAR_VALUE_RATIO = 1.3
# An untrained module beats this many random ones with a probability of 1 in 129.
REFERENCE_COUNT = 128
# A score with a ceiling lets a few random modules tie with a trained one.
MAX_TIED_SHARE = 1 / 8
TEST_ROWS, MAX_BLOCK_GENES = 256, 2**24
# A value is unusual if it exceeds the largest of so many drawn values by this factor.
MIN_DRAWN_VALUES, MAX_DRAWN_GENES, RANGE_MARGIN = 64, 2**18, 1.2
# A parameter is nearly constant if its standard deviation is under this share of the drawn values'.
MIN_SPREAD = 0.01


def has_learned_structure(module: nn.Module, layout: Layout) -> bool:
    """Tell whether a weight matrix has a larger leading singular value than shuffled copies of it.

    Training correlates the entries and initialisation does not. This finds a pretrained model even
    if it is no better than chance at the new task.
    """
    generator = torch.Generator().manual_seed(0)
    parameters = (module.get_parameter(name).detach() for name in layout.shapes)
    matrices = [each.flatten(1) for each in parameters if each.ndim > 1]
    matrices = [each for each in matrices if min(each.shape) >= MIN_SIDE]
    for matrix in matrices[:: max(1, len(matrices) // MAX_TESTED_MATRICES)]:
        corner = matrix[:MAX_SIDE, :MAX_SIDE].float().cpu().nan_to_num()
        orders = (torch.randperm(corner.numel(), generator=generator) for _ in range(2))
        shuffled = [corner.flatten()[order].view_as(corner) for order in orders]
        norm, *reference_norms = torch.linalg.matrix_norm(torch.stack([corner, *shuffled]), ord=2)
        if norm > MIN_SINGULAR_VALUE_RATIO * max(reference_norms):
            return True
    return False


def beats_random_weights(problem: Problem, reference_count: int, seed: int) -> bool:
    """Tell whether the problem's module scores better than random weights of the same sizes.

    The first better reference ends the test, so an untrained module costs few evaluations.
    """
    weights, objectives = problem.layout.read(problem.codec.module), problem.objectives[:1]
    batch = problem.get_first_batch(TEST_ROWS if problem.is_stationary else 1, seed)
    generator, given = torch.Generator().manual_seed(seed), problem.codec.to_genes(weights.numpy())
    tested_count = tied_count = 0
    while tested_count < reference_count:
        count = min(1 + 2 * tested_count, reference_count - tested_count)
        count = min(count, max(1, MAX_BLOCK_GENES // len(given)))
        references = [_draw_reference(problem, weights, generator) for _ in range(count)]
        scores = problem.score_in_blocks([given, *references], batch, objectives)[:, 0]
        own, *others = np.nan_to_num(scores * problem.fitness_weights[0], nan=-np.inf)
        tested_count, tied_count = tested_count + count, tied_count + others.count(own)
        if max(others) > own or tied_count > MAX_TIED_SHARE * reference_count:
            return False
    return tested_count > 0


def differs_from_initialization(module: nn.Module, layout: Layout) -> bool:
    """Tell whether a parameter has values that its layer's own initialisation does not draw."""
    draw_count = int(np.clip(MAX_DRAWN_GENES // layout.size, 1, MIN_DRAWN_VALUES))
    with seed_torch_temporarily(0):
        all_drawn, all_given = layout.draw(module, draw_count), layout.read(module)
    for genes in layout.slices.values():
        drawn, given = all_drawn[:, genes], all_given[genes]
        is_too_large = given.abs().max() > RANGE_MARGIN * drawn.abs().max()
        is_constant = not given.any() or (len(given) > 2 and given.std() < MIN_SPREAD * drawn.std())
        if drawn.numel() >= MIN_DRAWN_VALUES and (is_too_large or (is_constant and drawn.any())):
            return True
    return False


def _draw_reference(problem: Problem, weights: Tensor, generator: torch.Generator) -> Genes:
    """Replace each parameter with normal noise of its own size, unless it is a constant."""
    reference = weights.clone()
    for values in problem.layout.unpack(reference).values():
        if values.numel() == 1 or values.min() < values.max():
            values.normal_(
                0, values.square().mean().sqrt().nan_to_num(0, 0).item(), generator=generator
            )
    return problem.codec.to_genes(reference.numpy())
