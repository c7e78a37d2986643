"""MAP-Elites: the best candidate, or elite, in each cell of a grid over the measures.

A candidate x replaces the elite of the cell that its measures fall into if its score is better.
The first candidates are drawn as `init` specifies. After that, pyribs' emitters create them:

    CMA-ME      x ~ N(mean, sigma**2 * C). CMA-ES updates mean, sigma and C from the candidates that
                entered the archive: first those in a new cell, by score, and then the others, by
                their gain over the former elite. If none entered, it restarts from a random elite.
    iso-line    x = a + N(0, iso_sigma**2 * I) + N(0, line_sigma**2) * (b - a), for random elites

With the user's operators, x = mutate(crossover(a, b)) instead.

Sources: Mouret and Clune, arXiv 1504.04909; CMA-ME is from Fontaine et al., arXiv 1912.02400, and
the iso-line operator from Vassiliades and Mouret, arXiv 1804.03906.
"""

import random
import warnings
from dataclasses import dataclass
from itertools import batched
from math import prod
from typing import Annotated, Any, ClassVar

import numpy as np

from deap_nets.algorithms.archives import (
    ARCHIVE_PREFIX,
    ELITE_FIELDS,
    add_candidates,
    compute_archive_metrics,
    create_archive,
    restore_elites,
)
from deap_nets.algorithms.base import (
    OPERATOR_OPTIONS,
    Algorithm,
    Population,
    PopulationSize,
    Progress,
)
from deap_nets.algorithms.distribution import WARM_START_SIGMA_FACTOR, InitialSigma
from deap_nets.algorithms.emitters import EmitterGroup
from deap_nets.errors import InputError
from deap_nets.genomes.individual import Array, Individual, read_genes
from deap_nets.genomes.scores import Scores
from deap_nets.genomes.serialization import Arrays, add_prefix, pack, unpack
from deap_nets.options import Count, Finite
from deap_nets.problems.batches import Batch, BatchSpec
from deap_nets.system.memory import require_memory
from deap_nets.toolbox.building import GENOME_COPIES, require_population_memory

INITIAL_SIGMA = 1.0
# The default grid has about this many cells, and at most this many along one measure.
DEFAULT_CELL_COUNT, MAX_DEFAULT_CELLS_PER_MEASURE = 2500, 100
# Under noise, the final elites are evaluated on as many seeds as this share of the run's
# evaluations allows: at least one, and at most as many as validate a model.
REEVALUATION_SHARE = 0.25
_VARIATION_OPTIONS = OPERATOR_OPTIONS - {"mutation_size", "parents"}


@dataclass(kw_only=True, eq=False)
class MapElites(Algorithm):
    """An archive keeps the best candidate for each combination of measures.

    Attributes:
        candidate_count: How many candidates have been told.
        outside_counts: For each measure, how many candidates were outside its range.
        lowest_objective: The lowest signed score that an elite has had, or 0 if that is lower.
    """

    name: ClassVar[str] = "map-elites"
    defaults: ClassVar[dict[str, Any]] = {"generations": 300}
    unused_options: ClassVar[frozenset[str]] = frozenset({"parents"})

    population: PopulationSize = 150
    mutation_size: InitialSigma = None
    archive_shape: Annotated[
        list[Count] | None, "The cells along each measure. Default: about 2,500 cells in total."
    ] = None
    qd_score_offset: Annotated[
        Finite | None, "The score at which an elite adds nothing to the QD score."
    ] = None

    def prepare(self) -> None:
        problem, layout = self.problem, self.problem.layout
        if not problem.measures:
            raise InputError(
                "map-elites needs measures. Pass measure_ranges to a BlackBox, an Environment or "
                "an Optimizer."
            )
        if len(problem.objectives) > 1:
            raise InputError(f"map-elites needs one objective, got {len(problem.objectives)}.")
        self._shape = self._resolve_archive_shape()
        require_population_memory(self.population, 2 * layout.size)
        require_memory(
            prod(self._shape) * GENOME_COPIES * 4 * layout.size,
            f"An archive of {prod(self._shape):,} cells with {layout.size:,} genes each",
            "Use a smaller archive_shape or model, or evolve fewer parameters.",
        )
        # The archive's solutions are the genes divided by these scales, so that one sigma suits all
        # layers. They are powers of two, which makes the division exact.
        scales = layout.expand_per_gene(layout.compute_scales().values()).numpy()
        self._scales = np.ldexp(np.float32(1), np.log2(scales).round().astype(int))
        # The archive and the emitters share it. `ask` seeds it, so no checkpoint has to hold it.
        self._generator = np.random.default_rng(0)
        self._archive = self._create_archive()
        self._emitters: EmitterGroup | None = None
        self._warned_topics: set[str] = set()

    def create_initial_population(self) -> Population:
        return self.draw_individuals(1)

    def initialize_state(self) -> None:
        self.candidate_count, self.lowest_objective = 0, 0.0
        self.outside_counts = np.zeros(len(self._shape), np.int64)

    def ask(self, progress: Progress) -> Any:
        self._generator.bit_generator.state = np.random.PCG64(random.getrandbits(62)).state
        self._reserve_reevaluations()
        if self._archive.empty:
            return np.stack(list(map(read_genes, self.draw_individuals(self.population))))
        if self._emitters:
            return self._emitters.ask() * self._scales
        genomes = self._archive.sample_elites(2 * self.population)["solution"] * self._scales
        parents = (Individual(genes, self.problem.fitness_weights) for genes in genomes)
        children = (self.toolbox.mate(*pair)[0] for pair in batched(parents, 2, strict=True))
        return np.stack([read_genes(self.toolbox.mutate(child)[0]) for child in children])

    def tell(self, candidates: Array, scores: Scores, progress: Progress) -> None:
        self._check_measures(scores)
        solutions = candidates / self._scales
        add_info = add_candidates(self._archive, solutions, scores)
        self._update_lowest_objective()
        if self._emitters:
            self._emitters.tell(solutions, add_info)
        else:
            self._emitters = self._create_emitters()

    def champion(self) -> Individual:
        if self._archive.empty:
            return super().champion()
        objectives, measures = self._archive.data(("objective", "measures"), "tuple")
        _, elite = self._archive.retrieve_single(measures[objectives.argmax()])
        champion = Individual(elite["solution"] * self._scales, self.problem.fitness_weights)
        champion.fitness.wvalues = (float(elite["objective"]),)
        return champion

    def figures(self) -> dict[str, float]:
        objectives, (direction,) = self._archive.data("objective"), self.problem.fitness_weights
        return compute_archive_metrics(objectives, prod(self._shape), self._get_offset(), direction)

    def get_final_arrays(self, may_evaluate: bool) -> Arrays:
        archive, batch = self._archive, self.current_batch
        if may_evaluate and batch and not archive.empty:
            affordable = REEVALUATION_SHARE * self.candidate_count * batch.size / len(archive)
            seed_count = int(np.clip(affordable, 1, self.problem.count_samples("validation")))
            # No generation has used the batch with the number -1.
            archive = self._reevaluate_elites(Batch(seed_count, batch.seed, -1))
        arrays = archive.data((*ELITE_FIELDS, "index"))
        arrays |= {
            "solution": arrays["solution"] * self._scales,
            "shape": np.array(self._shape),
            "ranges": np.array(self.problem.measure_ranges, float),
            "direction": np.array(self.problem.fitness_weights),
            "qd_score_offset": np.array([self._get_offset(arrays["objective"].min(initial=0))]),
        }
        return add_prefix(ARCHIVE_PREFIX, arrays)

    def refresh_fitness(self) -> None:
        super().refresh_fitness()
        if not self._archive.empty:
            elites = self._reevaluate_elites(self.current_batch).data(ELITE_FIELDS)
            self._archive.clear()
            restore_elites(self._archive, elites)
            self._update_lowest_objective()
            self._emitters = self._create_emitters()

    def state(self) -> Arrays:
        emitter_state = self._emitters and self._emitters.get_state()
        elites = self._archive.data(ELITE_FIELDS)
        return super().state() | pack({"_elites": elites, "_emitter_state": emitter_state})

    def restore(self, saved: Arrays) -> None:
        attributes = unpack(saved)
        restore_elites(self._archive, attributes.pop("_elites"))
        emitter_state, self._emitters = attributes.pop("_emitter_state"), self._create_emitters()
        if self._emitters:
            self._emitters.set_state(emitter_state)
        vars(self).update(attributes)

    def _resolve_archive_shape(self) -> list[int]:
        measure_count = len(self.problem.measures)
        side = round(DEFAULT_CELL_COUNT ** (1 / measure_count))
        default = [min(max(2, side), MAX_DEFAULT_CELLS_PER_MEASURE)] * measure_count
        shape = default if self.archive_shape is None else list(self.archive_shape)
        if len(shape) != measure_count:
            raise InputError(
                f"archive_shape needs {measure_count} entries, one for each of measure_ranges, "
                f"got {tuple(shape)}."
            )
        return shape

    def _create_archive(self) -> Any:
        ranges = self.problem.measure_ranges
        return create_archive(self._shape, ranges, len(self._scales), seed=self._generator)

    def _create_emitters(self) -> EmitterGroup | None:
        """Return None while there are no elites, or if the user's operators create candidates."""
        if self._archive.empty or self.config.toolbox or _VARIATION_OPTIONS & self.options.keys():
            return None
        factor = WARM_START_SIGMA_FACTOR if self.config.is_warm_start else 1.0
        sigma = self.mutation_size or INITIAL_SIGMA * factor
        return EmitterGroup(self._archive, self.population, sigma, self._generator)

    def _update_lowest_objective(self) -> None:
        objectives = self._archive.data("objective")
        self.lowest_objective = float(objectives.min(initial=self.lowest_objective))

    def _get_offset(self, objective: float = 0.0) -> float:
        """Return the signed `qd_score_offset`. The default is also at most `objective`."""
        if self.qd_score_offset is None:
            return float(min(self.lowest_objective, objective))
        return self.qd_score_offset * self.problem.fitness_weights[0]

    def _reserve_reevaluations(self) -> None:
        """Reserve what `get_final_arrays` needs at most, if the next generation is the last."""
        if batch := self.current_batch:
            elite_count = min(len(self._archive) + self.population, prod(self._shape))
            share = REEVALUATION_SHARE * (self.candidate_count + self.population) * batch.size
            limit = elite_count * self.problem.count_samples("validation")
            self.problem.reserved_sample_count = int(np.clip(share, elite_count, limit))

    def _reevaluate_elites(self, batch: BatchSpec) -> Any:
        """Return a new archive of the elites, with their scores and measures on `batch`."""
        archive, solutions = self._create_archive(), self._archive.data("solution")
        add_candidates(archive, solutions, self.evaluate(solutions * self._scales, batch))
        return archive

    def _check_measures(self, scores: Scores) -> None:
        """Report measures that are missing, are not finite, or are mostly outside their ranges."""
        if scores.measures is None:
            raise InputError(
                "map-elites cannot use a replaced toolbox.evaluate or toolbox.map, since they "
                "return no measures. Change the score in the function of the BlackBox instead."
            )
        measures = scores.measures[np.isfinite(scores.fitness)]
        is_finite = np.isfinite(measures).all(axis=1)
        if not is_finite.all():
            example = measures[~is_finite][0].tolist()
            if self._archive.empty and not is_finite.any():
                raise InputError(f"Every candidate has a NaN or infinite measure, as in {example}.")
            self._warn_once(
                "finite",
                f"A candidate has the measures {example}. Candidates with a NaN or infinite "
                "measure are not added to the archive.",
            )
        measures, ranges = measures[is_finite], np.array(self.problem.measure_ranges, float)
        is_outside = (measures < ranges[:, 0]) | (measures > ranges[:, 1])
        self.candidate_count += len(scores)
        self.outside_counts = self.outside_counts + is_outside.sum(axis=0)
        shares = self.outside_counts / self.candidate_count
        for index in np.flatnonzero((shares > 0.5) & is_outside.any(axis=0)):
            self._warn_once(
                f"range {index}",
                f"{shares[index]:.0%} of the candidates are outside measure_ranges[{index}]="
                f"{tuple(ranges[index].tolist())}, so they compete for the cells at its ends. The "
                f"latest values run from {measures[:, index].min():.3g} to "
                f"{measures[:, index].max():.3g}.",
            )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned_topics:
            self._warned_topics.add(topic)
            warnings.warn(message, stacklevel=2)
