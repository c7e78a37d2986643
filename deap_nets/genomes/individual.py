"""An individual that works with DEAP's stock tools and costs almost nothing to clone."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from math import inf, isfinite
from operator import mul
from typing import Any

import numpy as np
from deap import base
from numpy.typing import ArrayLike, NDArray

from deap_nets.system.pickles import set_public_module

Array = NDArray[Any]
Genes = NDArray[np.float32]
# A function that makes an individual's genes. It is called when they are first read.
Deferred = Callable[[], Genes]
MINIMIZE = (-1.0,)


class FitnessValues(tuple[float, ...]):
    """What `evaluate` returns: the scores, with the direction of each objective in `weights`."""

    weights: tuple[float, ...]


@set_public_module
class Fitness(base.Fitness):
    """DEAP's fitness with its weights on the instance. A NaN or infinite score ranks last.

    Without weights it takes those of the toolbox that scores it, and until then it minimises.
    """

    wvalues: tuple[float, ...]
    has_direction = True

    def __init__(self, weights: tuple[float, ...] | None = None) -> None:
        self.weights, self.wvalues = weights or MINIMIZE, ()
        self.has_direction = weights is not None

    def adopt_weights(self, weights: tuple[float, ...]) -> None:
        """Use these weights, unless the fitness was created with its own."""
        if not self.has_direction:
            self.weights, self.wvalues, self.has_direction = weights, (), True

    def setValues(self, values: Sequence[float]) -> None:  # noqa: N802 (DEAP's name)
        if type(values) is FitnessValues:
            self.adopt_weights(values.weights)
        if len(values) != len(self.weights):
            raise ValueError(f"Expected {len(self.weights)} fitness values, got {len(values)}.")
        weighted = tuple(map(mul, values, self.weights))  # noqa: B912 (a keyword doubles its time)
        self.wvalues = weighted if isfinite(sum(weighted)) else (-inf,) * len(weighted)

    values = property(base.Fitness.getValues, setValues, base.Fitness.delValues)

    def __deepcopy__(self, memo: object) -> Fitness:
        duplicate = object.__new__(Fitness)
        duplicate.weights, duplicate.wvalues = self.weights, self.wvalues
        duplicate.has_direction = self.has_direction
        return duplicate


@set_public_module
class Individual:
    """A model's trainable weights as one float32 vector, with a DEAP fitness.

    It behaves as a mutable sequence whose slices are copies. Clones share their genes until one
    of them is written to, and a child's genes are computed when first read, so the clones and
    second children that DEAP's loops throw away cost nothing.
    """

    __slots__ = ("__dict__", "_genes", "_is_writable", "fitness")

    def __init__(self, genes: ArrayLike, weights: tuple[float, ...] | None = None) -> None:
        self._genes: Genes | Deferred = np.asarray(genes, dtype=np.float32).flatten()
        # True once the caller may hold the array and write to it, so that it cannot be shared.
        self._is_writable = False
        self.fitness = Fitness(weights)

    @classmethod
    def without_copy(cls, genes: Genes | Deferred, weights: tuple[float, ...]) -> Individual:
        """Return a new individual that takes over `genes`, as in `write_genes`."""
        individual = object.__new__(cls)
        individual._genes, individual._is_writable = genes, False
        individual.fitness = Fitness(weights)
        return individual

    @property
    def genes(self) -> Genes:
        """The weights, in `parameters()` order. Writing to them changes this individual alone."""
        if not self._is_writable:
            self._genes, self._is_writable = copy_genes(self), True
        return read_genes(self)

    @genes.setter
    def genes(self, genes: ArrayLike) -> None:
        write_genes(self, np.array(genes, dtype=np.float32).reshape(-1))

    def __len__(self) -> int:
        return len(read_genes(self))

    def __iter__(self) -> Iterator[float]:
        return iter(read_genes(self).tolist())

    def __getitem__(self, index: Any) -> Any:
        selected = read_genes(self)[index]
        return selected.copy() if selected.ndim else float(selected)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.genes[index] = value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.genes, dtype=dtype, copy=copy)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Individual):
            return NotImplemented
        return self is other or np.array_equal(read_genes(self), read_genes(other))

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Individual:
        duplicate = object.__new__(type(self))
        duplicate._genes = copy_genes(self) if self._is_writable else self._genes
        duplicate._is_writable = False
        duplicate.fitness = self.fitness.__deepcopy__(memo)
        if self.__dict__:
            duplicate.__dict__ = deepcopy(self.__dict__, memo)
        return duplicate

    __copy__ = __deepcopy__

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (read_genes(self),), (self.__dict__, {"fitness": self.fitness})

    def __repr__(self) -> str:
        return f"Individual({len(self)} genes, fitness={self.fitness})"


# The functions below also take the lists and arrays of `deap.creator`.


def clone(individual: Any) -> Any:
    """Return an independent copy, with its fitness."""
    return individual.__deepcopy__() if type(individual) is Individual else deepcopy(individual)


def read_genes(individual: Any) -> Genes:
    """Return the genes without a copy. Others may share the array: never write to it."""
    if not isinstance(individual, Individual):
        return np.ascontiguousarray(individual, dtype=np.float32)
    genes = individual._genes
    if callable(genes):
        genes = individual._genes = genes()
    return genes


def copy_genes(individual: Any) -> Genes:
    """Return the genes in a new array."""
    if not isinstance(individual, Individual):
        return np.array(individual, dtype=np.float32)
    genes = individual._genes
    return genes() if callable(genes) else genes.copy()


def snapshot_genes(individual: Any) -> Genes:
    """Return the genes as they are now, safe from later writes to the individual."""
    shared = isinstance(individual, Individual) and not individual._is_writable
    return read_genes(individual) if shared else copy_genes(individual)


def write_genes(individual: Any, genes: Genes | Deferred) -> None:
    """Assign an array that is never modified afterwards, or a function that builds one."""
    if isinstance(individual, Individual):
        individual._genes, individual._is_writable = genes, False
    else:
        values = genes() if callable(genes) else genes
        typecode = getattr(individual, "typecode", None)
        individual[:] = array(typecode, values) if typecode else values.tolist()


def get_deferred_genes(individual: Any) -> Deferred | None:
    """Return the function that will make the genes, if they have not been read yet."""
    genes = getattr(individual, "_genes", None)
    return genes if callable(genes) else None


def edit_genes(individual: Any, edit: Callable[..., None], *arguments: Any) -> None:
    """Apply a kernel that works in place, to this individual alone."""
    edit(genes := copy_genes(individual), *arguments)
    write_genes(individual, genes)


def get_primary_scores(individuals: Sequence[Any]) -> NDArray[np.float64]:
    """Return each individual's first objective, signed so that higher is better."""
    return np.array([individual.fitness.wvalues[0] for individual in individuals])


def has_failed(individual: Any) -> bool:
    """Tell whether the individual scored NaN or infinity."""
    return not isfinite(sum(individual.fitness.wvalues))
