"""A block of candidates, in the form that a problem evaluates and that is sent to a worker."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, overload

import numpy as np

from deap_nets.errors import InputError
from deap_nets.genomes.individual import Array, Genes, Individual, get_deferred_genes, read_genes
from deap_nets.genomes.scores import Scores

if TYPE_CHECKING:
    from torch import Tensor


class Move(NamedTuple):
    """The update from one mean to the next: `retention * mean + sum(steps * noise(seeds))`."""

    seeds: Array
    steps: Array
    retention: float


class NoiseSource(Protocol):
    """Turns seeds into perturbations. `genomes.noise.Noise` implements it."""

    def build_genome_array(self, batch: PerturbationBatch, /) -> Genes:
        """Return the genes of each candidate of the batch as a row."""


@dataclass(frozen=True, eq=False)
class PerturbationBatch:
    """The candidates `mean + steps[i] * noise(seeds[i])`, whose genes are built only on demand.

    Two neighbours with the same seed and opposite steps are an antithetic pair.
    """

    noise: NoiseSource
    mean: Tensor
    seeds: Array
    steps: Array
    # Whether a candidate is compared only with its antithetic partner, so that a simulator may
    # give each pair episodes of its own.
    compares_only_pairs: bool = False

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, indices: slice | list[int]) -> PerturbationBatch:
        return replace(self, seeds=self.seeds[indices], steps=self.steps[indices])


@dataclass(slots=True, eq=False)
class DeferredPerturbation:
    """The genes of one candidate of a `PerturbationBatch`, as a function that builds them."""

    batch: PerturbationBatch
    index: int

    def __call__(self) -> Genes:
        return materialize_genomes(self.batch[[self.index]])[0]


# A list of genomes, a matrix with a genome in each row, or perturbations of a mean.
Candidates = Sequence[Genes] | Array | PerturbationBatch


def to_candidates(individuals: Sequence[Any]) -> Candidates:
    """Return individuals as one `PerturbationBatch` if they all belong to it, else as genomes."""
    first = get_deferred_genes(individuals[0])
    if type(first) is DeferredPerturbation:
        deferred: list[Any] = list(map(get_deferred_genes, individuals))
        if all(
            type(each) is DeferredPerturbation and each.batch is first.batch for each in deferred
        ):
            return first.batch[[each.index for each in deferred]]
    return list(map(read_genes, individuals))


def materialize_genomes(candidates: Candidates) -> Sequence[Genes]:
    """Return each candidate's genes."""
    if isinstance(candidates, PerturbationBatch):
        return list(candidates.noise.build_genome_array(candidates))
    return list(candidates)


def select_candidates(candidates: Candidates, indices: list[int]) -> Candidates:
    """Return the candidates at these indices, without copying their genes."""
    if isinstance(candidates, PerturbationBatch):
        return candidates[indices]
    return [candidates[index] for index in indices]


def require_genome_size(genomes: Sequence[Genes] | Array, gene_count: int) -> None:
    """Raise `InputError` if a genome does not have `gene_count` genes."""
    if wrong_sizes := set(map(len, genomes)) - {gene_count}:
        raise InputError(
            f"The model has {gene_count:,} genes and an individual {wrong_sizes.pop():,}."
        )


def create_individual(candidates: Candidates, index: int, weights: tuple[float, ...]) -> Individual:
    """Return one candidate as an individual without a fitness. A perturbation stays unbuilt."""
    if isinstance(candidates, PerturbationBatch):
        return Individual.without_copy(DeferredPerturbation(candidates, index), weights)
    return Individual.without_copy(read_genes(candidates[index]), weights)


class ScoredPopulation(Sequence[Individual]):
    """Candidates and their scores as a sequence of individuals, each created when it is read."""

    def __init__(self, candidates: Candidates, scores: Scores) -> None:
        self.candidates, self.scores = candidates, scores
        self._weighted_values = scores.to_weighted_values()

    def __len__(self) -> int:
        return len(self.scores)

    @overload
    def __getitem__(self, index: int) -> Individual: ...
    @overload
    def __getitem__(self, index: slice) -> list[Individual]: ...
    def __getitem__(self, index: int | slice) -> Individual | list[Individual]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        index = range(len(self))[index]
        individual = create_individual(self.candidates, index, self.scores.weights)
        individual.fitness.wvalues = tuple(self._weighted_values[index].tolist())
        return individual


def get_population_fitness(individuals: Sequence[Individual]) -> Array:
    """Return each individual's first objective, signed so that higher is better."""
    if isinstance(individuals, ScoredPopulation):
        return individuals.scores.fitness
    return np.array([individual.fitness.wvalues[0] for individual in individuals])
