"""Crossovers. Each child is computed when its genes are first read.

All change the individuals `ind1` and `ind2` in place and return them. They raise `InputError` if
the two differ in length.
"""

import random
from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

import numpy as np

from deap_nets.errors import InputError
from deap_nets.genomes import kernels
from deap_nets.genomes.bounds import Bound, validate_bounds
from deap_nets.genomes.individual import Genes, snapshot_genes, write_genes


def get_parent_genes(ind1: Any, ind2: Any) -> tuple[Genes, Genes]:
    """Return both parents' genes, which the kernels need to be of one length."""
    a, b = snapshot_genes(ind1), snapshot_genes(ind2)
    if len(a) != len(b):
        raise InputError(f"Cannot cross individuals of {len(a)} and {len(b)} genes.")
    return a, b


def cx_uniform(ind1: Any, ind2: Any, indpb: float = 0.5) -> tuple[Any, Any]:
    """Swap each gene between the two individuals with probability `indpb`."""
    a, b = get_parent_genes(ind1, ind2)
    seed = random.getrandbits(62)
    write_genes(ind1, partial(_build_child, kernels.cross_uniform, a, b, seed, float(indpb)))
    write_genes(ind2, partial(_build_child, kernels.cross_uniform, b, a, seed, float(indpb)))
    return ind1, ind2


def cx_sbx(
    ind1: Any, ind2: Any, eta: float = 20.0, low: Bound = -inf, up: Bound = inf
) -> tuple[Any, Any]:
    """Simulated binary crossover (Deb and Agrawal, 1995), as `cxSimulatedBinaryBounded` draws it.

    A larger `eta` keeps children nearer their parents. Genes outside the bounds are clamped first.
    """
    a, b = get_parent_genes(ind1, ind2)
    seed, shape = random.getrandbits(62), (float(eta), *validate_bounds(low, up, a))
    write_genes(ind1, partial(_build_child, kernels.cross_sbx, a, b, seed, False, *shape))
    write_genes(ind2, partial(_build_child, kernels.cross_sbx, b, a, seed, True, *shape))
    return ind1, ind2


def _build_child(kernel: Callable[..., None], own: Genes, *arguments: Any) -> Genes:
    # NumPy allocates an array faster than numba returns one.
    kernel(child := np.empty(own.size, np.float32), own, *arguments)
    return child
