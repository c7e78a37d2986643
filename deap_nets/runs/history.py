"""The record of a run: a row for each logged generation, and snapshots of the first layer."""

from collections.abc import Mapping
from math import ceil

import numpy as np
from deap import tools

from deap_nets.genomes.candidates import get_population_fitness, materialize_genomes, to_candidates
from deap_nets.genomes.individual import Array, Genes, Individual, read_genes, snapshot_genes
from deap_nets.genomes.scores import INFEASIBLE
from deap_nets.genomes.serialization import Arrays
from deap_nets.runs.logbook import pack_logbook, unpack_logbook
from deap_nets.runs.selection import ModelSelector

MAX_FRAMES, FRAME_UNITS, MAX_UNIT_WEIGHTS = 128, 20, 4096
# The diversity is estimated from this many individuals and genes.
DIVERSITY_INDIVIDUALS, DIVERSITY_GENES = 6, 256
# Beyond this many genes, building those individuals would cost too much time and memory.
MAX_DIVERSITY_GENOME = 2**22
# A long run evaluates this many times more samples in training than in validation.
TRAINING_TO_VALIDATION_RATIO = 40


class History:
    """Validates the algorithm's champion at an interval, and offers it to the selector."""

    def __init__(self, selector: ModelSelector) -> None:
        self.selector, self.algorithm, self.problem = selector, selector.algorithm, selector.problem
        self.logbook = tools.Logbook()
        self.logbook.header = []
        self.frames: dict[int, Array] = {}
        # The latest champion's genes if its scores can be reused, and those scores.
        self._latest: tuple[Genes | None, list[float], list[float]] = (None, [], [])
        self._first_shape = next(iter(self.problem.layout.shapes.values()))
        algorithm, count_samples = self.algorithm, self.problem.count_samples
        training = count_samples(algorithm.get_batch(0)) * algorithm.passes_per_generation
        interval = ceil(TRAINING_TO_VALIDATION_RATIO * count_samples("validation") / training)
        self._affordable_interval = interval if algorithm.population > 1 else 1

    @property
    def last_generation(self) -> int:
        """The latest generation that has a row."""
        return self.logbook[-1]["generation"]

    def is_due(self, generation: int) -> bool:
        """Log every generation at first and then fewer, so the logbook grows logarithmically."""
        growing = min(generation // 10, max(self._affordable_interval, generation // 100))
        interval = self.algorithm.config.log_every or self.problem.validation_interval or growing
        return generation - self.last_generation >= interval

    def measure(self, champion: Individual, generation: int) -> dict[str, float | str]:
        """Validate the champion, offer it to the selector, and return the scores for a row."""
        algorithm, problem, genes = self.algorithm, self.problem, snapshot_genes(champion)
        is_full_batch = algorithm.current_batch is None
        is_reusable = is_full_batch and problem.is_stationary
        if not (is_reusable and genes is self._latest[0]):
            training, key = self._score_training(champion), genes if is_reusable else None
            self._latest = key, training, self.selector.validate([champion])[0]
        _, training, validation = self._latest
        columns: dict[str, float | str] = {}
        for objective, *scores in zip(problem.reported, training, validation, strict=True):
            names = f"train_{objective.name}", f"validation_{objective.name}"
            columns |= zip(names, scores, strict=True)
        columns[f"mean_{problem.objectives[0].name}"] = self._compute_mean_score()
        columns |= {"diversity": self._estimate_diversity(), **algorithm.figures()}
        columns |= problem.get_history_columns()
        if is_full_batch and np.isfinite(training[0]):
            problem.observe_repeat(training[0], validation[0])
        weights = problem.codec.to_weights(genes)
        self._add_frame(generation, weights)
        self.selector.offer(weights, validation[0], generation)
        return columns

    def add_row(self, row: Mapping[str, float | str]) -> None:
        """Append a row to the logbook."""
        self.logbook.header = list(dict.fromkeys([*self.logbook.header, *row]))
        self.logbook.record(**row)

    def get_figure_arrays(self) -> Arrays:
        """Return the first layer's weights over time and in the winner, if they were kept."""
        if not self.frames:
            return {}
        return self._pack_frames() | {
            "weights": self._get_first_layer(self.selector.winner.weights)
        }

    def state(self) -> Arrays:
        """Return everything that `restore` needs."""
        return pack_logbook(self.logbook) | self._pack_frames()

    def restore(self, saved: Arrays) -> None:
        """Continue from a `state()`."""
        self.logbook = unpack_logbook(saved)
        self.frames = dict(zip(saved["frame_generations"].tolist(), saved["frames"], strict=True))

    def _score_training(self, champion: Individual) -> list[float]:
        """Return the reported scores on the current batch: the fitness, then any others."""
        # The fitness of an individual that breaks a constraint is not its score.
        known = [] if self.problem.constraints else list(champion.fitness.values)
        if not (missing := self.problem.reported[len(known) :]):
            return known
        batch = self.algorithm.current_batch
        return known + self.problem.score([read_genes(champion)], batch, missing)[0].tolist()

    def _compute_mean_score(self) -> float:
        fitness = get_population_fitness(self.algorithm.individuals)
        valid = fitness[fitness > -INFEASIBLE] if self.problem.constraints else fitness
        valid = valid[np.isfinite(valid)] * self.problem.fitness_weights[0]
        return float(valid.mean()) if valid.size else np.nan

    def _estimate_diversity(self) -> float:
        """Estimate the weights' mean standard deviation from an even sample of the population."""
        individuals, gene_count = self.algorithm.individuals, self.problem.layout.size
        if individuals[0] is individuals[-1]:
            return 0.0
        if gene_count > MAX_DIVERSITY_GENOME:
            return np.nan
        sample = to_candidates(individuals[:: ceil(len(individuals) / DIVERSITY_INDIVIDUALS)])
        weights = self.problem.codec.to_weights(np.array(materialize_genomes(sample)))
        return float(weights[:, :: ceil(gene_count / DIVERSITY_GENES)].std(0, dtype=float).mean())

    def _add_frame(self, generation: int, weights: Genes) -> None:
        """Keep the first layer's weights, and drop every other frame when there are too many."""
        if len(self._first_shape) < 2 or self._first_shape[1:].numel() > MAX_UNIT_WEIGHTS:
            return
        if len(self.frames) >= MAX_FRAMES:
            self.frames = dict(list(self.frames.items())[::2])
        self.frames[generation] = self._get_first_layer(weights)

    def _get_first_layer(self, weights: Genes) -> Array:
        return weights[: self._first_shape.numel()].reshape(self._first_shape)[:FRAME_UNITS].copy()

    def _pack_frames(self) -> Arrays:
        return {
            "frame_generations": np.array(list(self.frames), dtype=np.int64),
            "frames": np.array(list(self.frames.values()), dtype=np.float32),
        }
