"""Mutations. Each changes a gene with probability `indpb` and keeps it within the bounds.

All take the `individual`, change it in place and return it in a tuple. `low` and `up` are one
number for all genes, or a sequence with one for each. Invalid values raise `InputError`.
"""

import random
from math import inf
from typing import Any

import numpy as np

from deap_nets.errors import InputError
from deap_nets.genomes import kernels
from deap_nets.genomes.bounds import Bound, validate_bounds
from deap_nets.genomes.individual import Genes, copy_genes, edit_genes, write_genes
from deap_nets.operators.selection import create_numpy_generator


def mut_masked(
    individual: Any, size: float = 0.001, indpb: float = 0.01, low: Bound = -inf, up: Bound = inf
) -> tuple[Any]:
    """Add noise that is uniform in ±`size`: the gene-masked mutation of Kai Fischer's blog.

    Each gene mutates with the probability `indpb`, and is then clamped between `low` and `up`.
    """
    return _mutate(individual, kernels.MASKED, size, indpb, low, up)


def mut_gaussian(
    individual: Any, sigma: float = 0.05, indpb: float = 0.01, low: Bound = -inf, up: Bound = inf
) -> tuple[Any]:
    """Add normal noise with standard deviation `sigma`.

    Each gene mutates with the probability `indpb`, and is then clamped between `low` and `up`.
    """
    return _mutate(individual, kernels.GAUSSIAN, sigma, indpb, low, up)


def mut_polynomial(
    individual: Any, eta: float = 20.0, low: Bound = -1.0, up: Bound = 1.0, indpb: float = 0.01
) -> tuple[Any]:
    """Polynomial mutation (Deb), as `mutPolynomialBounded` draws it. `eta` shrinks the steps.

    Each gene mutates with the probability `indpb`. `low` and `up` must be finite.
    """
    return _mutate(individual, kernels.POLYNOMIAL, eta, indpb, low, up)


def mut_prune(individual: Any, trained: Genes, indpb: float = 0.01) -> tuple[Any]:
    """With the probability `indpb`, set a weight to zero, or a zero to its `trained` value."""
    genes = copy_genes(individual)
    flips = create_numpy_generator().random(len(genes), np.float32) < indpb
    genes[flips] = np.where(genes[flips] == 0, trained[flips], 0)
    write_genes(individual, genes)
    return (individual,)


def _mutate(
    individual: Any, kind: int, size: float, indpb: float, low: Bound, up: Bound
) -> tuple[Any]:
    if not 0 <= indpb <= 1:
        raise InputError(f"Mutation needs 0 <= indpb <= 1, got {indpb}.")
    bounds = validate_bounds(low, up, individual, finite=kind == kernels.POLYNOMIAL)
    seed = random.getrandbits(62)
    edit_genes(individual, kernels.mutate, seed, float(indpb), kind, float(size), *bounds)
    return (individual,)
