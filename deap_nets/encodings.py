"""Binary and Gray codes for genes.

Genes stay real weights, on the grid that the code can express. The bit operators encode them,
work on the bits and decode, so scoring and refinement need not know about the code.
"""

import random
from functools import partial
from typing import Any

from deap_nets.genomes import kernels
from deap_nets.genomes.bit_encoding import BitEncoding
from deap_nets.genomes.individual import edit_genes, write_genes
from deap_nets.operators.crossover import get_parent_genes

__all__ = ["BitEncoding", "cx_bits", "mut_flip_bits"]


def cx_bits(ind1: Any, ind2: Any, encoding: BitEncoding) -> tuple[Any, Any]:
    """Swap each bit between the two individuals with probability one half."""
    a, b = get_parent_genes(ind1, ind2)
    seed = random.getrandbits(62)
    write_genes(ind1, partial(kernels.mixed_bits, a, b, seed, encoding._code))
    write_genes(ind2, partial(kernels.mixed_bits, b, a, seed, encoding._code))
    return ind1, ind2


def mut_flip_bits(individual: Any, encoding: BitEncoding, indpb: float) -> tuple[Any]:
    """Flip each bit with probability `indpb`."""
    seed = random.getrandbits(62)
    edit_genes(individual, kernels.flip_bits, seed, float(indpb), encoding.bits, encoding._code)
    return (individual,)
