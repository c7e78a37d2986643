"""NSGA-II's default variation for the mask encoding.

A mutation removes the smallest weights, or restores the largest removed ones, within one layer,
unit or input. Selection determines which parts of the model tolerate that.
"""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from deap_nets.genomes.individual import Array, Genes, Individual, read_genes, write_genes
from deap_nets.operators.selection import create_numpy_generator
from deap_nets.problems.base import Problem
from deap_nets.problems.batches import Batch
from deap_nets.problems.differentiable import require_differentiable
from deap_nets.toolbox.lamarckian import LamarckianMap
from deap_nets.toolbox.tuning import LogNormalMutation

# The share of the weights that the sparsest individual of the first population keeps.
MIN_DENSITY = 0.01
# The second parent is the closest in size among this many random parents.
MATE_SAMPLE_SIZE = 8
# A mutation ranks weights by their magnitude times a random factor between 1 and this.
MAGNITUDE_NOISE = 1.9
# In a group of at least this many weights, a mutation changes at most this share of the kept ones.
LARGE_GROUP_SIZE, MAX_CHANGED_SHARE = 1000, 0.2
LR_MUTATION = LogNormalMutation(low=0.004, up=0.4, sigma=0.4)
# The elite's first learning rate, as a multiple of the refiner's.
ELITE_LR_FACTOR = 0.6
# The probability that a child is pruned from the elite.
ELITE_PARENT_PROBABILITY = 0.2
# The weight decay times the number of training rows.
WEIGHT_DECAY = 3.0


class PruningVariation:
    """The crossover and mutation of a run. Call `begin_generation` before each generation.

    Args:
        problem: A problem with the mask encoding.
        refiner: The map that refines each child with Adam, if there is one.
    """

    only_grows = False

    def __init__(self, problem: Problem, refiner: LamarckianMap | None) -> None:
        self.problem, self.refiner = problem, refiner
        self.trained: Genes = problem.codec.trained  # type: ignore[attr-defined]
        indices, layout = np.arange(problem.layout.size), problem.layout
        # Each parameter's indices in the genome, with a row for each unit.
        self.layer_indices = [
            indices[layout.slices[name]].reshape(shape[0] if len(shape) > 1 else 1, -1)
            for name, shape in layout.shapes.items()
        ]
        self.elite: Genes | None = None
        if refiner:
            refiner.decay = WEIGHT_DECAY * min(layout.compute_scales().values()) ** 2

    def initialize_population(self, drawn: list[Individual]) -> list[Individual]:
        """Prune the initial genomes by magnitude to geometrically spaced sizes, and return them."""
        founders, size = self.problem.codec.get_initial_genomes(), self.problem.layout.size
        counts = np.geomspace(size, MIN_DENSITY * size, len(drawn))
        for index in range(len(founders), len(drawn)):
            write_genes(drawn[index], _keep_largest(founders[index % len(founders)], counts[index]))
        return drawn

    def begin_generation(
        self, parents: Sequence[Individual], progress: float, batch: Batch | None
    ) -> None:
        """Store the parents. With a refiner, prune one and train it as the local-search elite."""
        self.parents = parents
        self.parent_sizes = np.array([_count_nonzeros(read_genes(each)) for each in parents])
        if not (refiner := self.refiner):
            return
        kept_count = self.problem.layout.size * MIN_DENSITY ** random.random()
        parent = self._find_closest_parent(kept_count * random.uniform(1, 2), len(parents))
        genes = _keep_largest(read_genes(parent), kept_count)
        row_count, step_count = self.problem.count_samples(None), len(parents) // 2 * refiner.steps
        batch = Batch(min(row_count, refiner.batch_size or row_count), random.getrandbits(62))
        rates = np.linspace(ELITE_LR_FACTOR * refiner.lr, 0, step_count, endpoint=False).tolist()
        schedule = [(batch.advance(step), rate) for step, rate in enumerate(rates)]
        objective = refiner.get_objective(self.problem)
        refined, _ = require_differentiable(self.problem).run_adam(
            [genes], objective, schedule, None, refiner.decay
        )
        self.elite = refined[0]

    def mate(self, first: Individual, second: Individual) -> tuple[Individual, Individual]:
        """Cross `first` in place with a parent of similar size, which replaces `second`.

        With a refiner, the weights that both keep are averaged. Otherwise some units are copied.
        """
        genes = read_genes(first).copy()
        other = read_genes(self._find_closest_parent(_count_nonzeros(genes), MATE_SAMPLE_SIZE))
        if self.refiner:
            genes += (other - genes) / 2 * ((genes != 0) & (other != 0))
        else:
            share, generator = random.uniform(0, 0.5), create_numpy_generator()
            for layer in self.layer_indices:
                copied = layer[generator.random(len(layer)) < share]
                genes[copied] = other[copied]
        write_genes(first, genes)
        return first, second

    def mutate(self, child: Any) -> tuple[Individual]:
        """Remove or restore weights in place, and with a refiner mutate the learning rate."""
        if self.refiner:
            child.lr_factor = LR_MUTATION.mutate(getattr(child, "lr_factor", LR_MUTATION.up / 10))
        if self.elite is not None and random.random() < ELITE_PARENT_PROBABILITY:
            kept_share = min(1, random.uniform(0.8, 1.05))
            genes = _keep_largest(self.elite, _count_nonzeros(self.elite) * kept_share)
        else:
            genes = read_genes(child).copy()
            for _ in range(random.randint(1, 3)):
                self._toggle_weights(genes, self._sample_group())
        write_genes(child, genes)
        return (child,)

    def _sample_group(self) -> Array:
        """Return the gene indices of a random layer, or of one of its units or inputs."""
        layer = random.choice(self.layer_indices)
        groups = random.choice([layer.reshape(1, -1), layer, layer.T])
        return groups[random.randrange(len(groups))]

    def _toggle_weights(self, genes: Genes, indices: Array) -> None:
        """Remove some of the smallest weights at `indices`, or restore some of the largest."""
        is_kept, removes = genes[indices] != 0, random.random() < 0.5
        max_share = 1 if len(indices) < LARGE_GROUP_SIZE else MAX_CHANGED_SHARE
        max_count = max(1, is_kept.sum() * max_share)
        indices = indices[is_kept == removes]
        if count := min(len(indices), round(max_count ** random.random())):
            keys = np.abs((genes if removes else self.trained)[indices])
            keys *= create_numpy_generator().uniform(1, MAGNITUDE_NOISE, len(keys))
            chosen = indices[np.argpartition(keys if removes else -keys, count - 1)[:count]]
            genes[chosen] = 0 if removes else self.trained[chosen]

    def _find_closest_parent(self, size: float, sample_size: int) -> Individual:
        indices = random.sample(range(len(self.parents)), min(sample_size, len(self.parents)))
        return self.parents[indices[np.abs(np.log(self.parent_sizes[indices] / size)).argmin()]]


def _keep_largest(genes: Genes, count: float) -> Genes:
    """Return a copy in which all but the `count` genes of the largest magnitude are zero."""
    kept_count, genes = max(1, int(count)), genes.copy()
    genes[np.argpartition(np.abs(genes), -kept_count)[:-kept_count]] = 0
    return genes


def _count_nonzeros(genes: Genes) -> int:
    """Return the number of kept weights, at least 1 so that it has a logarithm."""
    return int(np.count_nonzero(genes != 0)) or 1
