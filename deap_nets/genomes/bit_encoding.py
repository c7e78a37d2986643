"""Binary and Gray codes for genes."""

from dataclasses import dataclass
from functools import cached_property
from math import isfinite

import numpy as np
from numpy.typing import NDArray

from deap_nets.errors import InputError
from deap_nets.genomes import kernels
from deap_nets.genomes.individual import Genes

Words = NDArray[np.int32]
MAX_BITS = 20


@dataclass(frozen=True, kw_only=True)
class BitEncoding:
    """Each gene as a word of `bits` bits, spread evenly from `low` to `up`.

    >>> BitEncoding(low=0, up=7, bits=3, gray=True).encode(np.float32([0, 1, 2, 3])).tolist()
    [0, 1, 3, 2]

    Args:
        low: The value of the lowest level.
        up: The value of the highest level.
        bits: The number of bits in a word, from 1 to 20.
        gray: Whether to use the Gray code, in which neighbouring levels differ in one bit.

    Raises:
        InputError: If the range is empty or infinite, or float32 cannot resolve its levels.
    """

    low: float = -1.0
    up: float = 1.0
    bits: int = 16
    gray: bool = False

    def __post_init__(self) -> None:
        if not (self.low < self.up and isfinite(self.up - self.low) and 1 <= self.bits <= MAX_BITS):
            raise InputError(f"An encoding needs finite low < up and 1 to {MAX_BITS} bits: {self}.")
        if self._step_size < 8 * np.spacing(np.float32(max(abs(self.low), abs(self.up)))):
            raise InputError(f"float32 cannot tell the levels of {self} apart. Use fewer bits.")

    @property
    def _step_size(self) -> float:
        return (self.up - self.low) / (2**self.bits - 1)

    @cached_property
    def _code(self) -> kernels.Code:
        return float(self.low), float(self.up), float(self._step_size), bool(self.gray)

    def encode(self, genes: Genes) -> Words:
        """Return the word of each gene's nearest level."""
        flat = np.asarray(genes, np.float32).ravel()
        return kernels.encode(flat, self._code).reshape(np.shape(genes))

    def decode(self, words: Words) -> Genes:
        """Return the gene that each word stands for."""
        flat = np.asarray(words, np.int32).ravel()
        return kernels.decode(flat, self._code).reshape(np.shape(words))

    def snap(self, genes: Genes) -> Genes:
        """Move each gene to its nearest level."""
        return self.decode(self.encode(genes))
