"""The choice of the model that a run returns, by validation."""

from collections.abc import Mapping, Sequence
from math import inf, isclose, isfinite
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import nn

from deap_nets.algorithms.base import Algorithm
from deap_nets.genomes.individual import Array, Genes, Individual, clone, read_genes
from deap_nets.genomes.scores import INFEASIBLE
from deap_nets.genomes.serialization import Arrays, add_prefix, strip_prefix
from deap_nets.toolbox.evaluation import has_custom_evaluate


@runtime_checkable
class ViewsWeights(Protocol):
    """A problem whose models are too large to copy for each checkpoint."""

    def view_as_model(self, weights: Genes) -> nn.Module:
        """Return `to_model` without copying parameters that need no conversion."""


class ValidatedModel(NamedTuple):
    """Real weights, with their first objective on validation data, signed so higher is better."""

    weights: Genes
    generation: int = 0
    score: float = -inf
    buffers: Mapping[str, Array] = {}


class ModelSelector:
    """Keeps the best model so far.

    Where scores may drift, a model never wins on an old score: it is validated again first.

    Attributes:
        best: The best of the champions that were offered.
        incumbent: The model that the user passed in, or that was returned before resuming.
    """

    def __init__(self, algorithm: Algorithm) -> None:
        self.algorithm, self.problem = algorithm, algorithm.problem
        self.best = self.incumbent = ValidatedModel(np.empty(0, np.float32))

    @property
    def winner(self) -> ValidatedModel:
        """The model to return."""
        return self.incumbent if self.incumbent.score > self.best.score else self.best

    def create_model(self, is_read_only: bool = False) -> nn.Module:
        """Return a new module with the winner's weights, and the buffers that it won with.

        If it `is_read_only`, its parameters may share memory with the run.
        """
        if is_read_only and isinstance(self.problem, ViewsWeights):
            model = self.problem.view_as_model(self.winner.weights)
        else:
            model = self.problem.to_model(self.winner.weights)
        for name, values in self.winner.buffers.items():
            model.get_buffer(name).copy_(torch.tensor(values))
        return model

    def validate(self, individuals: Sequence[Individual]) -> list[list[float]]:
        """Return each individual's reported scores on validation data."""
        problem, toolbox = self.problem, self.algorithm.toolbox
        genomes = list(map(read_genes, individuals))
        scores = problem.score_in_blocks(genomes, "validation", problem.reported)
        if has_custom_evaluate(toolbox):  # it may add a penalty, which counts in this choice too
            evaluator, count_before = toolbox.evaluator, toolbox.evaluator.evaluation_count
            with evaluator.use_batch("validation"):
                custom = [toolbox.evaluate(clone(each)) for each in individuals]
            scores[:, : len(problem.objectives)], evaluator.evaluation_count = custom, count_before
        return scores.tolist()

    def offer(self, weights: Genes, validation_score: float, generation: int) -> None:
        """Keep real weights if their first objective is the best so far on validation data."""
        offered = self._to_validated_model(weights, generation, validation_score)
        # A failed validation is no reason to measure the best model again.
        has_failed = offered.score == -inf
        if not (self.problem.is_stationary or has_failed or self._beats_best(offered)):
            is_same = np.array_equal(weights, self.best.weights) and not self.problem.buffers
            previous_score = self.best.score
            self.best = (
                self.best._replace(score=offered.score) if is_same else self.revalidate(self.best)
            )
            self.problem.observe_repeat(previous_score, self.best.score)
        if self._beats_best(offered):
            self.best = offered

    def validate_weights(
        self, weights: Genes, generation: int, buffers: Mapping[str, Array]
    ) -> ValidatedModel:
        """Validate real weights, under the given buffers if there are any."""
        problem = self.problem
        individual = Individual.without_copy(
            problem.codec.to_genes(weights), problem.fitness_weights
        )
        with problem.use_buffers(buffers):
            (scores,) = self.validate([individual])
            return self._to_validated_model(weights, generation, scores[0])

    def revalidate(self, model: ValidatedModel) -> ValidatedModel:
        """Validate a model again, under the current conditions."""
        return self.validate_weights(model.weights, model.generation, model.buffers)

    def update_if_changed(self) -> bool:
        """Validate the best model again, and tell whether the objective has changed its score."""
        current = self.revalidate(self.best)
        if has_changed := not isclose(current.score, self.best.score, rel_tol=1e-4):
            self.best = current
        return has_changed

    def settle_incumbent(self) -> None:
        """At the end of a run, validate an incumbent that has no score or a winning one."""
        may_win = self.winner is self.incumbent or self.incumbent.score == -inf
        if len(self.incumbent.weights) and may_win and not self.problem.is_stationary:
            self.incumbent = self.revalidate(self.incumbent)

    def discard_loser(self) -> None:
        """After the final choice, free the weights of the model that is not returned."""
        self.best = self.incumbent = self.winner

    def state(self) -> Arrays:
        """Return everything that `restore` needs."""
        return {
            "best_genes": self.best.weights,
            "best": np.array([self.best.generation, self.best.score], dtype=float),
            **add_prefix("best_buffers", self.best.buffers),
        }

    def restore(self, saved: Arrays) -> None:
        """Continue from a `state()`."""
        (generation, score), buffers = saved["best"].tolist(), strip_prefix("best_buffers", saved)
        self.best = ValidatedModel(saved["best_genes"], int(generation), score, buffers)

    def _beats_best(self, offered: ValidatedModel) -> bool:
        # The option `patience` would never stop a run if a tie counted as an improvement.
        if self.problem.prefers_later_ties and not self.algorithm.config.patience:
            return offered.score >= self.best.score
        return offered.score > self.best.score or self.best.score == -inf

    def _to_validated_model(
        self, weights: Genes, generation: int, validation: float
    ) -> ValidatedModel:
        problem = self.problem
        score = problem.fitness_weights[0] * validation if isfinite(validation) else -inf
        share = 0 if has_custom_evaluate(self.algorithm.toolbox) else problem.training_share
        if share or problem.constraints:  # constraints are judged on all training rows
            (training,) = problem.evaluate([problem.codec.to_genes(weights)], None).fitness
            score = (1 - share) * score + share * training if training > -INFEASIBLE else training
        return ValidatedModel(weights, generation, score, problem.buffers)


class LatestChampionSelector(ModelSelector):
    """For scores that cannot be measured again: it compares only those of one generation."""

    def validate(self, individuals: Sequence[Individual]) -> list[list[float]]:
        return [list(individual.fitness.values) for individual in individuals]

    def _beats_best(self, offered: ValidatedModel) -> bool:
        is_same_generation = offered.generation == self.best.generation
        has_failed = offered.score == -inf
        is_later = not (is_same_generation or has_failed)
        return is_later or super()._beats_best(offered)

    def offer(self, weights: Genes, validation_score: float, generation: int) -> None:
        offered = self._to_validated_model(weights, generation, validation_score)
        self.best = offered if self._beats_best(offered) else self.best
