"""Particle swarm optimisation with constriction.

For each gene of each particle, with u1 and u2 drawn uniformly from 0 to 1:

    velocity  = INERTIA * velocity + ACCELERATION * (u1 * (own_best - x) + u2 * (swarm_best - x))
    x        += velocity

Source: the coefficients are those of Clerc and Kennedy (2002).
"""

import random
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from deap_nets.algorithms.base import OPERATOR_OPTIONS, Algorithm, Progress
from deap_nets.genomes import kernels
from deap_nets.genomes.candidates import ScoredPopulation
from deap_nets.genomes.individual import Genes, read_genes
from deap_nets.genomes.scores import Scores
from deap_nets.operators.selection import get_weighted_fitness

INERTIA, ACCELERATION = 0.7298, 1.49618


@dataclass(kw_only=True, eq=False)
class ParticleSwarm(Algorithm):
    """`individuals` holds the best position that each particle has had."""

    name: ClassVar[str] = "pso"
    defaults: ClassVar[dict[str, Any]] = {"generations": 200, "conditioning": True}
    unused_options: ClassVar[frozenset[str]] = OPERATOR_OPTIONS
    selects_survivors: ClassVar[bool] = True

    def initialize_state(self) -> None:
        self.positions = list(map(read_genes, self.individuals))
        self.velocities = list(map(np.zeros_like, self.positions))

    def ask(self, progress: Progress) -> list[Genes]:
        """Return the new positions. On a new batch, the best positions follow for rescoring."""
        swarm_best, own_bests = read_genes(self.champion()), list(map(read_genes, self.individuals))
        self._new_velocities = [
            kernels.swarm_velocity(
                *particle, swarm_best, random.getrandbits(62), INERTIA, ACCELERATION
            )
            for particle in zip(self.velocities, self.positions, own_bests, strict=True)
        ]
        moved = map(np.add, self.positions, self._new_velocities, strict=True)
        return [*moved, *(own_bests if self.current_batch else ())]

    def tell(self, candidates: list[Genes], scores: Scores, progress: Progress) -> None:
        evaluated = ScoredPopulation(candidates, scores)
        particles, rescored = evaluated[: self.population], evaluated[self.population :]
        pairs = zip(particles, rescored or self.individuals, strict=True)
        self.individuals = [max(pair, key=get_weighted_fitness) for pair in pairs]
        self.positions, self.velocities = candidates[: self.population], self._new_velocities
